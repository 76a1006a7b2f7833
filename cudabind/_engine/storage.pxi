# What a buffer and its views share: the memory's owner, and who may use it.

cdef set leases = set()  # weak references


@cython.final
cdef class Storage:
    """Streams and graphs hold this. The memory lives as long as `owner`."""

    cdef readonly object owner
    cdef readonly str fault  # why the memory can no longer be used
    cdef readonly bint addressable  # by a device's work. If not, only the host can use it.
    cdef readonly bint foreign  # whether it is another library's
    cdef readonly object array  # a weak reference. The race checker remembers uses while that one lives.
    cdef bint writable, enqueued
    cdef uint64_t held_by  # has the bit of each stream that may hold it
    cdef object resizable  # a tensor's storage, which torch may give other memory
    cdef DeviceState home
    cdef Resource declared
    cdef object __weakref__

    def __init__(self, DeviceState home not None, owner):
        """Of pageable memory."""
        self.home, self.owner, self.writable = home, owner, True

    cpdef Storage another(self):
        """Of the same memory, which keeps it whatever becomes of this one, and can be revoked by itself."""
        cdef Storage other = new_storage(self.owner, self.home, self.writable)
        other.addressable, other.resizable, other.foreign = self.addressable, self.resizable, self.foreign
        other.enqueued = True
        return other

    cpdef object anchor(self):
        """For arrays that leave cudabind, which cannot be revoked."""
        return self, self.owner

    cpdef dict declared_streams(self):
        """Those with work that cudabind cannot see. They take over the owner when this storage dies."""
        if self.declared is None:
            made = self.home.resources.own((self.owner, {}), hand_over)
            self.declared = self.declared or made  # another thread may have been quicker
        return self.declared.value[1]

    cpdef list users(self, bint declared=False):
        """The streams with pending work on this memory and, if asked, those that were declared for it."""
        cdef StreamState state
        cdef Stream stream
        cdef list users = []
        cdef uint64_t held_by = 0
        if self.held_by:
            for state in all_streams:
                if state.bit & self.held_by and state.uses(self):
                    held_by |= state.bit
                    users.append(state)
            self.held_by = held_by
        if declared and self.declared is not None:
            users += [stream.state for stream in list(self.declared.value[1].values())]
        return users

    def revoke(self, str fault, list users):
        """Make every buffer over this storage unusable. Its `users` keep the memory for their work."""
        cdef StreamState state
        self.fault = fault
        for state in users:
            state.hold((self.owner,))
        self.owner = self.declared = None


cpdef Storage storage_in_place(Buffer buffer):
    """As `storage_of`, and raises if `resize_` has freed the memory, as it does whoever holds it."""
    cdef Storage storage = buffer.open()
    cdef uintptr_t start, nbytes
    if storage.resizable is not None and buffer.layout.nbytes:
        start, nbytes = storage.resizable.data_ptr(), storage.resizable.nbytes()
        if buffer.address + buffer.layout.low < start or buffer.address + buffer.layout.high > start + nbytes:
            raise Closed(f"{buffer} is of a tensor whose memory torch has since freed, as `resize_` does")
    return storage


cdef wait_for_writes(Stream stream, uintptr_t start, uintptr_t end, timeout):
    """Before the host reads memory, for a stream or for None: wait for the streams that are to write it."""
    cdef StreamState state
    cdef list writers = [state for state in all_streams if state.may_write(start, end)]
    if not writers:
        return
    left = waits.countdown(timeout)
    for state in writers:
        if (stream is None or state is not stream.state) and not state.owner.backend.inside_stream():
            state.drain(left())
    if stream is not None:
        stream.synchronize(left())  # from which the race checker learns whether the program has ordered them


cdef inline Storage new_storage(owner, DeviceState home, bint writable):
    cdef Storage storage = Storage.__new__(Storage)
    storage.owner, storage.home, storage.writable, storage.addressable = owner, home, writable, True
    return storage


def hand_over(tuple declared):
    cdef Stream stream
    owner, streams = declared
    for stream in streams.values():
        stream.state.hold((owner,))
    for stream in streams.values():  # apart, so that Ctrl-C in one leaves no stream out
        stream.state.reclaim()


cdef Storage CLOSED = new_storage(None, None, False)
CLOSED.fault = "is closed"


@cython.final
cdef class Lease:
    """Memory that is lent out for a time, and so must know of every storage that comes to lie over it.

    A buffer that is exported and then wrapped again has a storage of its own.
    """

    cdef readonly list storages
    cdef readonly uintptr_t start, end
    cdef object __weakref__

    def __init__(self, Storage storage not None, start, end):
        self.storages, self.start, self.end = [storage], start, end
        leases.add(weakref.ref(self, leases.discard))


cdef join_leases(Storage storage, uintptr_t start, uintptr_t end):
    cdef Lease lease
    for reference in leases.copy():
        lease = reference()
        if lease is not None and lease.start < end and start < lease.end:
            lease.storages.append(storage)
