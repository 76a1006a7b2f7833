# Hands buffers to other frameworks, in order behind the work that is pending on them.

cdef int NO_ORDERING = -1  # as a consumer's stream


cdef union Managed:
    DLLegacy legacy
    DLVersioned versioned


cdef tuple dlpack_device(Buffer buffer):
    if not (buffer.home.is_gpu and buffer.open().addressable):
        return DL_CPU, 0
    return DL_CUDA_PINNED if buffer.pinned else DL_CUDA, 0 if buffer.pinned else buffer.home.index


cdef export(Buffer buffer, stream, max_version, dl_device, copy):
    cdef Storage storage = storage_in_place(buffer)
    cdef tuple place = dlpack_device(buffer)
    cdef bint versioned = max_version is not None and max_version[0] >= 1
    buffer.home.refuse_forked()
    if copy:
        raise BufferError("cudabind exports without copying: use stream.copy to make a copy")
    if dl_device is not None and tuple(dl_device) != place:
        if not (buffer.pinned and tuple(dl_device) == (DL_CPU, 0)):
            raise BufferError(f"{buffer} cannot be exported to DLPack device {dl_device} without a copy")
        place = DL_CPU, 0
    elif place[0] == DL_CUDA_PINNED and versioned and dl_device is None and stream is None:
        # torch asks so, and takes no capsule of pinned memory: it labels its own as the CPU's too.
        # cuda.core names a stream and JAX no version, so for those it stays addressable by the GPU.
        place = DL_CPU, 0
    if not (storage.writable or versioned):
        raise BufferError(f"{buffer} is read-only, which a consumer from before DLPack 1.0 cannot be told")
    if stream is not None and stream != NO_ORDERING and stream <= 0:
        raise ValueError(f"DLPack forbids stream {stream}: the legacy default stream is 1")
    capsule = write_capsule(buffer, (storage, storage.owner, buffer.loan), place, versioned)
    if stream == NO_ORDERING:
        return capsule
    cdef uintptr_t named = stream or (LEGACY_STREAM if place[0] == DL_CUDA else 0)
    if place[0] == DL_CUDA:
        if observed:
            strict.check_export(buffer, buffer.home, named)
        order(buffer, named, None)
    else:
        order_host(buffer)
    if named and place[0] != DL_CPU:
        declare_consumer(buffer, named)
    return capsule


cdef order_host(Buffer buffer, timeout=None, bint declared=False):
    left = waits.countdown(timeout)
    order(buffer, 0, timeout, declared)
    if buffer.pinned:  # another `register` or `wrap` of the same memory has a storage of its own
        wait_for_writes(None, buffer.address + buffer.layout.low, buffer.address + buffer.layout.high, left())
    if observed:
        observers.after_users(buffer, None)


cdef declare_consumer(Buffer buffer, uintptr_t handle):
    # The legacy stream waits for every thread's default stream, and so stands in for those.
    cdef uintptr_t own = LEGACY_STREAM if handle == PER_THREAD_STREAM else handle
    cdef Stream known = find_stream(buffer.home, own) or policy.foreign_stream(buffer.home, own)
    if known is not None:
        declare(buffer.open(), known)
        if observed and own == handle:
            observers.after_users(buffer, known.state)


cdef declare(Storage storage, Stream stream):
    storage.declared_streams().setdefault(stream.state, stream)


cdef order(Buffer buffer, uintptr_t consumer, timeout, bint declared=False):
    """Put the consumer's stream, or with 0 the host, behind every stream that is using the buffer."""
    cdef DeviceState home = buffer.home
    cdef StreamState state
    cdef Fence fence
    # Every device has a stream 1.
    users = buffer.open().users(declared)
    users = [state for state in users if state.handle != consumer or state.owner is not home]
    # Submitted work has its place in the order already, and a graph cannot wait for outside work.
    if not users or home.backend.inside_stream() or (consumer and home.is_capturing(consumer)):
        return
    left = waits.countdown(timeout)
    for state in users:
        if not consumer:
            state.drain(left())
            raise_reported(state.reports)
        elif (fence := state.fence()) is not None:
            home.wait(consumer, fence.event)


# A consumer may call these on any thread, with or without the GIL, and after the interpreter has gone.

cdef void release_export(void* managed, void* owner) noexcept nogil:
    free(managed)
    if Py_IsInitialized():
        release_owner(owner)


cdef void release_owner(void* owner) noexcept with gil:
    release_reference(<PyObject*>owner)


cdef void delete_legacy(DLLegacy* managed) noexcept nogil:
    release_export(managed, managed.owner)


cdef void delete_versioned(DLVersioned* managed) noexcept nogil:
    release_export(managed, managed.owner)


cdef void delete_unconsumed(object capsule) noexcept:
    """A consumer renames the capsule, and takes over the duty to call the deleter."""
    if PyCapsule_IsValid(capsule, LEGACY_CAPSULE):
        delete_legacy(<DLLegacy*>PyCapsule_GetPointer(capsule, LEGACY_CAPSULE))
    elif PyCapsule_IsValid(capsule, VERSIONED_CAPSULE):
        delete_versioned(<DLVersioned*>PyCapsule_GetPointer(capsule, VERSIONED_CAPSULE))


cdef write_capsule(Buffer buffer, owner, tuple place, bint versioned):
    cdef Layout layout = buffer.layout
    if layout.element.dlpack_code < 0:
        raise BufferError(f"dtype {layout.dtype} cannot be exported through DLPack")
    for extent, step in zip(layout.shape, layout.gaps or ()):
        # DLPack counts strides in elements, and torch ends the process on a negative one.
        if extent > 1 and (step < 0 or step % layout.element.itemsize):
            raise BufferError(f"strides {layout.gaps} cannot be exported through DLPack: export a copy")
    cdef int ndim = len(layout.shape), kind = place[0], index = place[1], axis
    cdef Managed* managed = <Managed*>malloc(sizeof(Managed) + 2 * ndim * sizeof(int64_t))
    if managed == NULL:
        raise MemoryError
    cdef int64_t* shape = <int64_t*>(managed + 1)
    cdef int64_t stride = 1
    for axis in range(ndim - 1, -1, -1):
        shape[axis], shape[ndim + axis] = layout.shape[axis], stride
        stride *= shape[axis]
        if layout.gaps is not None and shape[axis] > 1:
            shape[ndim + axis] = layout.gaps[axis] // layout.element.itemsize
    cdef DLTensor tensor = DLTensor(
        <void*>buffer.address, kind, index, ndim, layout.element.dlpack_code, 8 * layout.element.itemsize, 1,
        shape, shape + ndim, 0,
    )
    if versioned:
        flags = 0 if buffer.storage.writable else DL_READ_ONLY
        managed.versioned = DLVersioned(1, 3, <void*>owner, delete_versioned, flags, tensor)
    else:
        managed.legacy = DLLegacy(tensor, <void*>owner, delete_legacy)
    Py_INCREF(owner)
    return PyCapsule_New(managed, VERSIONED_CAPSULE if versioned else LEGACY_CAPSULE, delete_unconsumed)


cdef dict cuda_array_interface(Buffer buffer):
    cdef Storage storage = storage_in_place(buffer)
    if not (buffer.home.is_gpu and storage.addressable):
        raise AttributeError(f"{buffer} has no __cuda_array_interface__, since no GPU can address it")
    buffer.home.refuse_forked()
    if observed:
        strict.check_interface(buffer, buffer.home)
    buffer.exported = storage.anchor(), buffer.loan  # consumers keep the Buffer, which its holder may close
    interface = {
        "version": 3,
        "shape": buffer.shape,
        "typestr": buffer.dtype.str,
        "data": (buffer.address if buffer.layout.nbytes else 0, not storage.writable),
        "strides": buffer.layout.gaps,
        "stream": one_stream_behind(buffer.home, storage),
    }
    if buffer.dtype.names:
        interface["descr"] = buffer.dtype.descr
    return interface


cdef one_stream_behind(DeviceState home, Storage storage):
    """The protocol has room for one stream, which must live as long as the array."""
    cdef StreamState state
    cdef Fence fence
    users, me = storage.users(), threading.get_ident()
    if not users or any([state.capture is not None and state.capture.thread == me for state in all_streams]):
        return None  # in a capture, the consumer's wait would break it
    declared, state = storage.declared_streams(), users[0]
    if len(users) == 1 and state.capture is None and (only := state.another_handle()) is not None:
        return declared.setdefault(state, only).handle
    joining = declared.get("joining") or declared.setdefault("joining", home.device.stream())
    for state in users:
        if (fence := state.fence()) is not None:
            follow(joining, state, fence)
    return joining.handle
