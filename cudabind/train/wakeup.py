import threading
from contextlib import suppress


class Bell:
    """Wakes one thread, which then looks for itself.

    Ctrl-C can leave a Condition locked, and a signal can make a SimpleQueue wait past its timeout for ever.
    """

    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def ring(self) -> None:
        if self._silence.locked():
            with suppress(RuntimeError):  # another thread has just rung
                self._silence.release()

    def wait(self, seconds: float | None) -> None:
        self._silence.acquire(timeout=-1 if seconds is None else max(seconds, 0))
