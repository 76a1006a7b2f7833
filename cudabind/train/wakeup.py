import threading


class WakeupEvent:
    """Wakes one thread, which then looks for itself.

    Ctrl-C can leave a Condition locked, and a signal can make a SimpleQueue wait past its timeout for ever.
    """

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        try:
            if self._unset.locked():
                self._unset.release()
        except RuntimeError:  # another thread has just set it
            pass

    def wait(self, seconds: float | None) -> None:
        self._unset.acquire(timeout=-1 if seconds is None else max(seconds, 0))
