# Packs collectives as _native/nccl.c takes them, and enqueues those that are in no group.

cdef extern from "nccl_batch.h":
    ctypedef struct cb_key:
        void* context
        void* handle

    ctypedef struct cb_nccl_step:
        cb_key stream
        void* src
        void* dst
        void* scale
        void** comm
        uint64_t count
        char factor[8]
        int32_t kind, dtype, op, rank, scaled

    ctypedef struct cb_nccl_batch:
        const void* functions
        int32_t* threaded
        uint64_t count


cdef int NCCL_BYTE = 1  # ncclUint8, as which every dtype is moved

ctypedef int (*IsSound)(const void*, uintptr_t) noexcept
cdef IsSound nccl_is_sound = <IsSound>address_in(ffi.addressof(lib, "cb_nccl_is_sound"))


cdef class NcclCalls:
    """One communicator's. A subclass has `transfers(call)`, the steps of a call that is of no kind."""

    cdef readonly object lock
    cdef public object make  # cb_nccl_issue
    cdef cb_nccl_batch head
    cdef uintptr_t cell
    cdef dict kinds

    def __init__(self, uintptr_t functions, uintptr_t threaded, cell, dict kinds):
        """The first three are addresses, as _native/nccl_batch.h has them. `kinds` has its codes."""
        self.head.functions, self.head.threaded, self.cell = <void*>functions, <int32_t*>threaded, cell
        self.kinds, self.lock, self.make = kinds, threading.RLock(), lib.cb_nccl_issue

    cdef bint is_sound(self) except -1:
        if not self.lock.acquire(False):
            return False
        try:
            return nccl_is_sound(self.head.functions, self.cell)
        finally:
            self.lock.release()

    cdef bytes step(
        self, Collective call, Buffer src, Buffer dst, int kind, uint64_t count, int dtype, int op, int rank
    ):
        cdef uintptr_t context = call.state.owner.context if call.state.owner.is_gpu else 0
        cdef uintptr_t scale = 0 if call.scale is None else call.scale.address
        cdef cb_nccl_step step
        step.stream.context, step.stream.handle = <void*>context, <void*>call.state.handle
        step.src, step.dst, step.scale = <void*>src.address, <void*>dst.address, <void*>scale
        step.comm, step.count = <void**>self.cell, count
        step.kind, step.dtype, step.op, step.rank = kind, dtype, op, rank
        step.scaled = call.scale is not None or call.factor is not None
        if call.factor is not None:
            memcpy(step.factor, <char*>call.factor, len(call.factor))
        return (<char*>&step)[: sizeof(step)]

    def transfer(self, Collective call not None, int kind, Buffer piece not None, int peer):
        """The step that sends or receives a piece."""
        return self.step(call, piece, piece, kind, piece.layout.nbytes, NCCL_BYTE, 0, peer)

    cpdef list steps(self, Collective call):
        """The caller holds the lock."""
        if call.transport.failure is not None:  # the communicator may be gone
            call.transport.admit()
        if call.state.capture is not None:
            call.transport.note_capture(call.state.capture)
        if not call.count:
            return []
        if (kind := self.kinds.get(call.name)) is None:
            return self.transfers(call)
        # NCCL ignores the side that a rank lacks.
        cdef Buffer src = call.dst if call.src is None else call.src
        cdef Buffer dst = src if call.dst is None else call.dst
        cdef int root = call.root or 0
        if call.op is None:
            nbytes = call.count * src.layout.element.itemsize
            return [self.step(call, src, dst, kind, nbytes, NCCL_BYTE, 0, root)]
        dtype = src.layout.element.nccl_code
        return [self.step(call, src, dst, kind, call.count, dtype, OP_CODES[call.op], root)]

    cpdef int issue(self, list steps) except? -1:
        """The steps may be of other communicators of this library too. Returns an `ncclResult_t`."""
        if not steps:
            return 0
        cdef cb_nccl_batch head = self.head
        head.count = len(steps)
        return self.make((<char*>&head)[: sizeof(head)] + b"".join(steps))

    cpdef enqueue(self, Collective call):
        """Its transport has `finish` for a call that NCCL has not launched at once, and `cut_short`."""
        cdef tuple both = (self, call)
        operands, issuers = (call.src, call.scale, call.dst), {call.transport: call.label}
        enqueue(call.stream, issue_nccl, <void*>both, operands, 2, None, None, issuers)


cdef int issue_nccl(StreamState state, void* arguments) except -1:
    cdef NcclCalls calls
    cdef Collective call
    cdef int code
    calls, call = <tuple>arguments
    try:
        calls.lock.acquire()
        try:
            code = NcclCalls.issue(calls, NcclCalls.steps(calls, call))
        finally:
            calls.lock.release()
        if code:
            call.transport.finish(call.label, code)
    except BaseException as error:
        call.transport.cut_short((call,), error)
        raise
    return 0
