"""Trains on a host device, alone with threads or as one rank of a job, and prints its weights and iteration.

Usage: process_per_rank.py EXCHANGE FOLDER [PAUSE]. At iteration PAUSE, rank 0 says so and reads a line.
"""

import os
import sys

import cudabind as cb
from cudabind import train
from support.rules import samples
from support.sharing import ADAM, EXCHANGES, At, Layered


def trained(exchange, folder, pause=-1):
    callbacks = [
        train.Snapshots(folder, 4, resume=True),
        At(int(pause), lambda: print("paused") or sys.stdin.readline()),
    ]
    settings = {"batch_size": 9, "max_iter": 14, "exchange": EXCHANGES[exchange], "callbacks": callbacks}
    devices = cb.devices("host", 3)
    with train.fit(lambda it: Layered(it.stream), samples(50), ADAM, devices, timeout=30, **settings) as it:
        return f"{it.model.weights(it.stream).tobytes().hex()} {it.iteration}"


if __name__ == "__main__":
    os.write(1, f"{trained(*sys.argv[1:])}\n".encode())
