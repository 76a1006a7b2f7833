cdef Element BYTE = element_of(np.uint8)


@cython.final
cdef class Buffer(Closeable):
    """An array in device or pinned memory. Get one from `Device`, `Stream` or `Workspace`.

    The memory is freed once no buffer, view, exported array, graph or pending operation refers to it. Other
    frameworks take a buffer through DLPack or `__cuda_array_interface__`. Indexing gives a view, by NumPy's
    rules for integers, slices, None and `...`. Making a view never waits.

    Examples:
        >>> buffer = stream.upload(np.arange(6, dtype="int32").reshape(2, 3))
        >>> columns = buffer[:, ::2]
        >>> columns.shape, columns.strides, columns.contiguous
        ((2, 2), (12, 8), False)
        >>> stream.download(columns).tolist()
        [[0, 2], [3, 5]]
    """

    cdef readonly bint pinned
    cdef DeviceState home
    cdef Storage storage
    cdef Layout layout
    cdef uintptr_t address
    cdef object exported
    cdef object loan  # what `view` was asked to keep
    cdef object __weakref__

    def __init__(self, *args, **named):
        raise TypeError("get a Buffer from a Device, a Stream or a Workspace")

    cdef inline Storage open(self):
        if self.storage.fault is not None:
            self.refuse()
        return self.storage

    cdef refuse(self):
        raise Closed(f"{self} {self.storage.fault}")

    cdef inline Buffer part(self, uintptr_t address, Layout layout):
        cdef Buffer view = new_buffer(self.home, self.open(), address, layout, self.pinned)
        view.loan = self.loan
        return view

    cdef inline Buffer over(self, Storage storage):
        return new_buffer(self.home, storage, self.address, self.layout, self.pinned)

    @property
    def device(self):
        """The device that holds the memory, or for which it is pinned."""
        return self.home.device

    @property
    def shape(self):
        """The number of elements along each axis."""
        return self.layout.shape

    @property
    def dtype(self):
        """The type of the elements. It is NumPy's, even if a torch dtype was given."""
        return self.layout.element.dtype

    @property
    def size(self):
        """The number of elements."""
        return self.layout.size

    @property
    def nbytes(self):
        """The bytes of all elements, without the gaps of a strided view."""
        return self.layout.nbytes

    @property
    def strides(self):
        """The bytes from one element to the next along each axis."""
        return self.layout.strides

    @property
    def contiguous(self):
        """Whether the elements lie end to end in C order, as in every new buffer. A view's may not."""
        return self.layout.gaps is None

    @property
    def readonly(self):
        """Whether the memory was wrapped or registered from an array that must not be written."""
        return not self.open().writable

    @property
    def ptr(self):
        """The address of the first element. The integer keeps nothing alive."""
        self.open()
        return self.address

    def __len__(self):
        if not self.layout.shape:
            raise TypeError("a 0-d buffer has no length")
        return self.layout.shape[0]

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))

    def __bool__(self):
        return True

    def __getitem__(self, index):
        """A view, by NumPy's rules for integers, slices, None and `...`."""
        if self.layout.gaps is not None or not self.layout.shape or type(index) not in (int, slice):
            return sliced(self, index)
        cdef Py_ssize_t rows = len(self), first, stop, step, count = 1, row_size = 1
        cdef tuple shape = self.layout.shape[1:]
        for extent in shape:
            row_size *= <Py_ssize_t>extent
        if type(index) is slice:
            PySlice_GetIndicesEx(index, rows, &first, &stop, &step, &count)
            if step != 1:
                return sliced(self, index)
            shape = (count,) + shape
        elif -rows <= index < rows:
            first = index % rows
        else:
            raise IndexError(f"row {index} is outside {self}")
        cdef Element element = self.layout.element
        first *= row_size * element.itemsize
        return self.part(self.address + first, new_layout(shape, count * row_size, element))

    def transpose(self, *axes):
        """Return a view with the axes in another order, as in NumPy.

        Args:
            *axes: The new order. By default the axes are reversed.

        Raises:
            ValueError: `axes` is not a permutation of the buffer's axes.
        """
        return outlined(self, outline(self).transpose(*axes))

    @property
    def T(self):
        """The view with its axes reversed."""
        return self.transpose()

    def view(self, shape=None, dtype=None, *, keep=None):
        """Return the same bytes under another shape or dtype.

        Args:
            shape: The new shape, in which one extent may be -1. By default the buffer's.
            dtype: The new dtype. By default the buffer's.
            keep: An object that the view keeps alive, as do its own views and exports. Pending work and
                graphs do not, so code that lends out memory can tell by it when the borrower has let go.

        Raises:
            ValueError: The number of bytes differs, or the address is not aligned for `dtype`. A buffer that
                is not contiguous takes only another dtype of the same size.

        Examples:
            >>> device.empty((2, 4), "float32").view(-1, "uint8").shape
            (32,)
        """
        cdef Buffer view
        if keep is not None:
            view = self.view(shape, dtype)
            view.loan = keep if self.loan is None else (keep, self.loan)
            return view
        if shape is None and dtype is None:
            return self.part(self.address, self.layout)
        cdef Element element = self.layout.element if dtype is None else element_of(dtype)
        if self.layout.gaps is not None:
            if shape is not None or element.itemsize != self.layout.element.itemsize:
                require_contiguous(self, "a buffer that takes another shape or element size", "")
            view = self.part(self.address, strided_layout(self.layout.shape, self.layout.gaps, element))
            require_aligned(view.address, view.layout, self)
            return view
        if shape is None:
            shape = self.layout.shape
        elif not is_of_ints(shape):
            shape = values.as_extents(shape)
        cdef tuple extents = shape if type(shape) is tuple else (shape,)
        if -1 in extents and extents.count(-1) == 1 and 0 not in extents:
            inferred = self.layout.nbytes // element.itemsize // -product(extents)
            extents = tuple([inferred if extent == -1 else extent for extent in extents])
        if (nbytes := product(extents) * element.itemsize) != self.layout.nbytes:
            wanted = f"shape {values.as_shape(extents)} of {element.dtype} needs {nbytes}"
            raise ValueError(f"size mismatch: {self} has {self.nbytes} bytes, but {wanted}")
        view = self.part(self.address, layout_with(extents, element))
        require_aligned(view.address, view.layout, self)
        return view

    def numpy(self):
        """Return a NumPy array over pinned or file-backed memory, which keeps it alive. Never waits.

        Synchronize before you read what a stream writes, or use `np.asarray(buffer)`, which gives the same
        memory after waiting for the buffer's pending work.

        Raises:
            TypeError: The buffer is in device memory. Use `Stream.download`.
            RaceError: The race checker is on, and work on the memory is not known to have finished.

        Examples:
            >>> pinned = device.pinned(2, "int32")
            >>> stream.fill(pinned, 3)
            >>> stream.synchronize()
            >>> pinned.numpy().tolist()
            [3, 3]
        """
        cdef Storage storage = storage_in_place(self)
        if storage.addressable and not self.pinned:
            raise TypeError(f"{self} is in device memory: use stream.download(buffer)")
        self.home.refuse_forked()
        array = array_at(self.address, self.shape, self.dtype, self.layout.gaps, storage.anchor())
        if observed:
            observers.on_host(self)
        if not storage.writable:
            array.flags.writeable = False
        return array

    cdef finished_array(self):
        """As `numpy`, but behind the pending work, as a DLPack export to the host is."""
        if self.pinned or not self.open().addressable:
            self.home.refuse_forked()
            order_host(self)
        return self.numpy()

    def __getbuffer__(self, Py_buffer* view, int flags):
        array = self.finished_array()
        placeholder = view.obj  # which Cython has put there
        PyObject_GetBuffer(array, view, flags)
        release_reference(<PyObject*>placeholder)

    def __array__(self, dtype=None, copy=None):
        # Without this, NumPy would take device memory for a sequence and walk it element by element.
        return np.array(self.finished_array(), dtype, copy=copy)

    def used_on(self, stream):
        """Declare that another framework uses this memory on a stream. Never waits.

        Once nothing else refers to the memory, it is kept until that stream has done its work so far.

        Args:
            stream: Anything that `Device.wrap_stream` takes. It raises as that does.
        """
        declare(self.open(), policy.as_stream(self.home, stream))

    def share(self, *, timeout=None):
        """A handle that pickles, for `Device.open_shared` in the same user's other processes.

        It waits for the work that streams have pending on this buffer. Keep a buffer from
        `device.empty(..., shareable=True)` until the handle has been opened. Its memory then lasts until all
        processes have let go. For another framework's GPU array (`cuIpcGetMemHandle`), keep the handle until
        then, and keep this process alive for as long as the readers use the memory.

        Args:
            timeout: Seconds to wait for the pending work.

        Raises:
            ValueError: The memory is of neither kind.
        """
        storage_in_place(self)
        self.home.refuse_forked()
        handle = policy.share_buffer(self)
        order_host(self, timeout, True)  # other frameworks' streams too
        return handle

    def __reduce__(self):
        raise TypeError(f"{self} cannot be pickled or copied: use its share method, or stream.download")

    def __dlpack_device__(self):
        return dlpack_device(self)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """Export without a copy, ordered after the work that streams have pending on this memory.

        A GPU consumer's stream waits on the device. For pinned memory and host devices this call waits.
        The consumer's stream is declared as by `used_on`, if cudabind, torch or CuPy knows it.
        """
        return export(self, stream, max_version, dl_device, copy)

    @property
    def __cuda_array_interface__(self):
        """Version 3, with a stream that is behind all pending work on this memory. Never waits."""
        return cuda_array_interface(self)

    def close(self):
        """Give up this buffer's share of the memory. Views and pending work keep theirs. Never waits."""
        self.storage, self.loan = CLOSED, None
        self.home.resources.collect()

    def __repr__(self):
        mapped = not self.storage.addressable and self.storage.fault is None
        place = "pinned for" if self.pinned else "mapped for" if mapped else "on"
        return f"Buffer({self.shape}, {self.dtype}, {place} {self.home.device})"


cdef inline Buffer new_buffer(
    DeviceState home, Storage storage, uintptr_t address, Layout layout, bint pinned
):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.home, buffer.storage, buffer.layout = home, storage, layout
    buffer.address, buffer.pinned = address, pinned
    return buffer


def buffer_in(Storage storage not None, uintptr_t address, Layout layout not None, bint pinned):
    """Nothing checks that it lies inside the storage."""
    return new_buffer(storage.home, storage, address, layout, pinned)


def storage_of(Buffer buffer not None):
    """Raises if the buffer can no longer be used."""
    return buffer.open()


cpdef Buffer byte_view(Buffer buffer, Py_ssize_t start, Py_ssize_t nbytes):
    """Nothing checks the bounds."""
    layout = new_layout((nbytes,), nbytes, BYTE)
    return new_buffer(buffer.home, buffer.storage, buffer.address + start, layout, buffer.pinned)


cpdef int require_writable(Buffer buffer) except -1:
    if not buffer.open().writable:
        raise ValueError(f"{buffer} is read-only")
    return 0


cdef int require_alike(Layout first, Layout second) except -1:
    if not are_alike(first.element, second.element):
        raise TypeError(
            f"dtype mismatch: {first.dtype} and {second.dtype}. Nothing is converted: cast one side first."
        )
    if first.size != second.size:
        raise ValueError(
            f"size mismatch: shape {first.shape} has {first.size} elements, "
            f"and shape {second.shape} has {second.size}"
        )
    return 0


cdef inline int require_aligned(uintptr_t address, Layout layout, what) except -1:
    if layout.gaps is not None:
        for extent, stride in zip(layout.shape, layout.gaps):
            address |= abs(stride) if extent > 1 else 0
    if address % layout.element.alignment:
        raise ValueError(f"{what} is not aligned for dtype {layout.element.dtype}")
    return 0
