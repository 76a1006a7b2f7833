"""The clock of every deadline, which stands still while the process is suspended."""

import time

# Every wait reads the clock several times in this span. So in a longer gap, no waiting thread could run.
# A handler for SIGCONT would be exact, but would replace the program's own, and miss a frozen cgroup.
_LONGEST_GAP = 0.25

_read_at, _seconds = time.monotonic(), 0.0


def running_time() -> float:
    """Return the seconds on the clock of cudabind's deadlines. Never waits.

    The clock stands still while the process is suspended, as by Ctrl-Z, a debugger or `scontrol suspend`.
    It takes any gap in which no thread has read it for a suspension, and counts at most 0.25 s of that. So a
    wait of your own can use it only if it reads the clock at least ten times a second.
    """
    global _read_at, _seconds
    # No call follows this one, so the GIL makes the update atomic.
    if (gap := (now := time.monotonic()) - _read_at) > 0:
        _read_at = now
        _seconds += gap if gap < _LONGEST_GAP else _LONGEST_GAP
    return _seconds
