"""Trains with snapshots until it is terminated, killed in a write, or out of room."""

import os
import resource
import signal
import sys

import cudabind as cb
from cudabind import train
from support.rules import Regression, samples

device, folder, fate = sys.argv[1:]
stream, save = cb.Device(device).stream(), os.pwrite


def die_half_way(*args):
    save(*args)
    os.kill(os.getpid(), signal.SIGKILL)


def rate(iteration):
    if iteration == 5:
        print("stepping")
    return 0.01


with train.Prefetcher(train.ArraySource(samples(29), 8), stream) as batches:
    snapshots = train.Snapshots(folder, None if fate == "runs" else 5, keep=1)
    solver = train.Solver(Regression(stream), batches, train.SGD(rate), stream=stream, callbacks=[snapshots])
    solver.step(5)
    snapshots.wait()
    if fate == "killed":
        os.pwrite = die_half_way
    elif fate == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    try:
        solver.solve()
    finally:
        print(solver.iteration)
