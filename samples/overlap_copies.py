"""Streams batches through a kernel, first one step at a time and then with copies overlapping compute."""

import argparse
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import cudabind as cb


def logistic(y: NDArray[np.float32], x: NDArray[np.float32], count: int, rounds: int) -> None:
    y[:] = x
    for _ in range(rounds):
        y *= 2.5 * (1 - y)


LOGISTIC = cb.Kernel(
    """
    __global__ void logistic(float* y, const float* x, int count, int rounds) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= count) return;
        float value = x[i];
        for (int round = 0; round < rounds; round++) value *= 2.5f * (1 - value);
        y[i] = value;
    }
    """,
    twin=logistic,
)

# Enqueues the work that turns one batch on the device into another.
Step = Callable[[cb.Buffer, cb.Buffer], None]


def in_turn(compute: cb.Stream, step: Step, inputs: cb.Buffer, outputs: cb.Buffer) -> None:
    x, y = (compute.device.empty(inputs.shape[1:], inputs.dtype) for _ in range(2))
    for batch in range(len(inputs)):
        compute.copy(x, inputs[batch])
        step(y, x)
        compute.copy(outputs[batch], y)
    compute.synchronize()


def overlapped(compute: cb.Stream, step: Step, inputs: cb.Buffer, outputs: cb.Buffer) -> None:
    """Two slots take turns, so that one batch goes up and another comes down while a third is computed."""
    device = compute.device
    xs, ys = (device.empty((2, *inputs.shape[1:]), inputs.dtype) for _ in range(2))
    # An event that was never recorded counts as done, which suits the first round.
    computed, downloaded = [device.event(), device.event()], [device.event(), device.event()]
    with cb.Transferer(compute) as transferer:
        for batch in range(len(inputs)):
            slot = batch % 2
            transferer.upload_after_compute(computed[slot])  # the slot's last input has been read
            transferer.upload(xs[slot], inputs[batch])

            transferer.compute_after_upload()
            compute.wait(downloaded[slot])  # the slot's last output has left
            step(ys[slot], xs[slot])
            computed[slot] = transferer.record_compute()

            transferer.download_after_compute()
            downloaded[slot] = transferer.download(outputs[batch], ys[slot])
        transferer.wait_for_download()  # the host's only wait


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help='such as "cuda:0" or "host:0"; by default a GPU if there is one')
    parser.add_argument("--trace", metavar="FILE", help="then run six batches each way, and write a timeline")
    options = parser.parse_args()
    device = cb.Device(options.device) if options.device else (cb.devices() or cb.devices("host"))[0]
    count, rounds = (4 << 20, 800) if device.kind == "cuda" else (1 << 16, 8)

    compute = device.stream(name="compute")
    inputs = device.pinned((32, count), "float32")
    np.random.default_rng(0).random(dtype=np.float32, out=inputs.numpy())

    def step(y: cb.Buffer, x: cb.Buffer) -> None:
        compute.launch(LOGISTIC, count // 256, 256, y, x, count, rounds)

    results = []
    for run in (in_turn, overlapped):
        outputs = device.pinned(inputs.shape, "float32")
        run(compute, step, inputs[:2], outputs[:2])  # loads the kernel, and fills the memory pool
        start = time.perf_counter()
        run(compute, step, inputs, outputs)
        print(f"{run.__name__:10} {(time.perf_counter() - start) * 1e3:7.1f} ms on {device}")
        results.append(outputs.numpy())
    print("same results:", np.array_equal(results[0], results[1]))

    if options.trace:
        with cb.trace(options.trace):
            for run in (in_turn, overlapped):
                with cb.span(run.__name__):
                    run(compute, step, inputs[:6], outputs[:6])


if __name__ == "__main__":
    main()
