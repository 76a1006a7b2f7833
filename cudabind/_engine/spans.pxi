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
    """Name a `with` block in the timeline of `trace`. Never waits.

    A thread's spans must nest, so a span cannot hold an `await` while other tasks use spans.

    Args:
        name: The slice's name, on this thread's track.
        stream: A stream whose track also gets a slice, for what the block enqueues there.

    Returns:
        A context manager. Outside a trace it does nothing, and is false.
    """
    if not observed:
        return UNTRACED
    if not isinstance(name, str):
        raise TypeError(f"a span's name must be a string, not {type(name).__name__}")
    timing = observers.timed(name, "span", [] if stream is None else [stream_state(stream)])
    return UNTRACED if timing is observers.NOTHING else timing
