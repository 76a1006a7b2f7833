"""The public way into the timeline."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from cudabind._engine import observers, waits


@contextmanager
def trace(path: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> Iterator[None]:
    """Record what all threads and streams do in a `with` block, into a file that Perfetto opens.

    The same calls are marked as NVTX ranges, for Nsight. The block's end waits for the traced work, except
    after an exception. The file is written either way, and slices that had not ended are marked `unfinished`.

    Args:
        path: The JSON file to write. Without one, only the NVTX ranges are made, and no events are recorded.
        timeout: The most seconds to wait at the block's end.

    Raises:
        ValueError: A trace is running already.
        OSError: The file cannot be written. That is found before the block runs.
        Timeout: The deadline passed.
    """
    from cudabind._debug.timeline import file, recording  # NVTX is loaded only for those who trace

    waits.seconds_allowed(timeout)
    if path is None:
        with observers.recording(recording.NvtxRanges()):
            yield
        return
    timeline, process, path = recording.Timeline(), os.getpid(), os.path.expanduser(path)
    # Opened first, so that a bad path is refused before the run. An earlier trace stays until the end.
    with open(path, "a", encoding="utf-8"):
        pass
    path, started = os.path.abspath(path), False
    try:
        with observers.recording(timeline):
            started = True
            yield
        if os.getpid() == process:
            timeline.wait(waits.countdown(timeout))
    finally:
        if started and os.getpid() == process:
            with open(path, "w", encoding="utf-8") as out:
                file.write(out, timeline.finish(), timeline.began)
