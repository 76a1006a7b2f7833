# Names blocks of a program in its trace. It is here so that a span in a hot loop costs no Python.

@cython.final
cdef class Untraced:
    def __bool__(self):
        return False

    def __enter__(self):
        pass

    def __exit__(self, *exception):
        pass


cdef Untraced UNTRACED = Untraced()


def span(name, stream=None):
    """Name a block in the trace: on this thread's track, and on `stream`'s for what the block enqueues there.

    Outside `trace` it does nothing, and is false. Never waits.
    """
    if not observed:
        return UNTRACED
    if not isinstance(name, str):
        raise TypeError(f"a span's name must be a string, not {type(name).__name__}")
    timing = observers.timed(name, "span", [] if stream is None else [stream_state(stream)])
    return UNTRACED if timing is observers.NOTHING else timing
