"""Trains an MLP on digits with each exchange, and prints its accuracy, its time and the bytes that it sent.

Run it as it is for threads, or under torchrun, mpirun or srun for a process a GPU.
"""

import math
import sys
import time
from collections.abc import Sequence

import cudabind as cb
from command_line import choose_devices, data_and_epochs, digits_parser
from cudabind import train
from digit_data import Split
from train_digits import MLP, accuracy

EXCHANGES: dict[str, train.Exchange] = {
    "gradients": train.AverageGradients(),
    "bfloat16": train.AverageGradients(dtype="bfloat16"),
    "averaging": train.AverageParameters(every=8),
    "encoded": train.EncodedUpdates(),
    "sharded": train.ShardedUpdate(),
}


class Stopwatch(train.Callback):
    """Leaves out joining and compiling."""

    def on_attach(self, solver: train.Solver) -> None:
        self.began = time.perf_counter()

    def on_finish(self, solver: train.Solver) -> None:
        self.seconds = time.perf_counter() - self.began


def measure(
    exchange: train.Exchange, devices: list[cb.Device], size: int, data: tuple[Split, Split], epochs: int
) -> tuple[float, float, int]:
    """The test accuracy, the seconds, and the bytes that this rank sent."""
    (training, test), rows, watch = data, math.ceil(128 / size), Stopwatch()
    widths = [training.images.shape[1], 512, 512, int(max(training.labels.max(), test.labels.max())) + 1]
    steps = epochs * math.ceil(len(training.labels) / (rows * size))
    with train.fit(
        lambda worker: MLP(worker.stream, widths, rows),
        training,
        train.SGD(train.schedules.Poly(0.05, power=1, max_iter=steps), momentum=0.9),
        devices,
        exchange=exchange,
        batch_size=rows * size,
        epochs=epochs,
        callbacks=lambda worker: [Stopwatch() if worker.rank else watch],
    ) as fitted:
        if fitted.rank:
            return math.nan, math.nan, fitted.bytes_sent
        return accuracy(fitted.model, fitted.stream, test, rows), watch.seconds, fitted.bytes_sent


def main(argv: Sequence[str] | None = None) -> None:
    parser = digits_parser(__doc__, workers=2)
    parser.add_argument(
        "--exchange", choices=EXCHANGES, action="append", help="may be repeated (default: all)"
    )
    args = parser.parse_args(argv)
    try:
        rank, size, _ = (
            launched if (launched := cb.Comm.launched()) and launched[1] > 1 else (0, args.workers, 0)
        )
        devices = choose_devices(args.device, size)
        data, epochs = data_and_epochs(args)
        if not rank:
            print(
                f"{size} workers, {len(data[0].labels)} images\nexchange   accuracy  seconds  MB sent by each"
            )
        for name in args.exchange or EXCHANGES:
            score, seconds, sent = measure(EXCHANGES[name], devices, size, data, epochs)
            if not rank:
                print(f"{name:10} {score:8.4f} {seconds:8.2f} {sent / 1e6:16.1f}", flush=True)
    except (cb.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
