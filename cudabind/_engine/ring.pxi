# A stream's pinned memory for copies to and from pageable memory.

cdef Py_ssize_t SMALLEST_SLOT = 1 << 20  # small copies share one


@cython.final
cdef class Ring:
    """Slots go round through the pinned cache, and the stream keeps them alive like any operand.

    So this only bounds how much is in flight, and a race between threads in here cannot spoil data.
    """

    cdef Buffer shared
    cdef Py_ssize_t used, fenced_bytes, unfenced_bytes
    cdef list fenced  # fences, each with the bytes before it

    def __cinit__(self):
        self.fenced = []

    cpdef Buffer take_shared(self, Py_ssize_t nbytes):
        """Room in the slot that small copies share, if it has that much left."""
        if self.shared is None:
            return None
        # A slot that only the ring holds is free again from its start, which is also still warm.
        cdef Py_ssize_t start = 0 if reference_count(<PyObject*>self.shared.storage) == 1 else self.used
        cdef Buffer slot = self.shared
        if start + nbytes > slot.layout.nbytes:
            return None
        held = slot.storage  # at once, since making a view may let another thread in
        self.used = (start + nbytes + 255) & -256
        slot, held = byte_view(slot, start, nbytes), None
        return slot

    def take(self, StreamState state not None, nbytes, largest, most, left):
        """Room for one copy. Waits while that would make `most` bytes. Small ones share up to `largest`."""
        if (room := self.take_shared(nbytes)) is not None:
            return room
        size = max(1 << (nbytes - 1).bit_length(), min(SMALLEST_SLOT, largest))
        self.wait_for_room(state, most - size, left)
        slot = state.owner.pinned(size, BYTE.dtype, left)
        room = byte_view(slot, 0, nbytes)
        self.unfenced_bytes += size
        if 2 * nbytes <= size:
            self.used, self.shared = (nbytes + 255) & -256, slot
        return room

    cpdef Fence fence(self, StreamState state):
        """The point behind the copies so far."""
        fence = state.fence()
        nbytes, self.unfenced_bytes = self.unfenced_bytes, 0
        self.fenced_bytes += nbytes
        self.fenced.append((fence, nbytes))
        return fence

    cdef wait_for_room(self, StreamState state, Py_ssize_t allowed, left):
        if not state.held:
            self.clear()
        elif self.unfenced_bytes:
            self.fence(state)
        while self.fenced:
            fence, nbytes = oldest = self.fenced[0]
            if fence is not None:
                if self.fenced_bytes > allowed:
                    state.wait_for(fence, left())
                elif not state.passed(fence):
                    break
            if self.fenced and self.fenced[0] is oldest:  # or another thread was quicker
                self.fenced_bytes -= nbytes
                del self.fenced[0]

    cdef clear(self):
        self.fenced_bytes = self.unfenced_bytes = 0
        self.fenced = []

    cpdef rest(self, StreamState state):
        """Hold nothing, if the stream has finished its work."""
        if not state.held:
            self.shared = None
            self.clear()
