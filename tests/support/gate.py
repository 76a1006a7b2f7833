"""Stalls streams until the test lets them go."""

import threading

import cudabind as cb

_SECONDS = 10  # after which a gate gives way, so that a broken test cannot hang a GPU

SPIN = cb.Kernel(
    """
    __global__ void spin(volatile int* flags, long long nanoseconds) {
        long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        while (!flags[0]) {
            asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
            if (now - start > nanoseconds) {
                flags[1] = 1;
                return;
            }
        }
    }
    """
)


class Gate:
    """Loading a kernel waits for a stalled GPU, so load whatever the test needs before `stall`."""

    def __init__(self, device):
        self._opened = threading.Event()
        self._buffer = device.pinned(2, "int32")
        self._flags = self._buffer.numpy()  # opened, gave way
        self._flags[:] = 0
        self._device = device
        if device.kind == "cuda":
            SPIN.load(device)

    def stall(self, stream):
        if stream.device.kind == "cuda":
            with cb.unchecked():  # streams share the flags
                stream.launch(SPIN, 1, 1, self._buffer, _SECONDS * 10**9)
        else:
            stream.submit(self._wait, self._flags)

    def _wait(self, flags):
        if not self._opened.wait(_SECONDS):
            flags[1] = 1

    def open(self):
        self._flags[0] = 1
        self._opened.set()

    def shut(self):
        """Again, for a graph that holds a stall. Its stream must be idle."""
        self._flags[0] = 0
        self._opened.clear()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.open()
        gave_way, self._flags = self._flags[1], None
        self._buffer.close()
        assert not gave_way, "something waited for the stalled stream"
