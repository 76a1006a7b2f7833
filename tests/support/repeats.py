"""Makes a solver repeat its steady steps in a row, as it does only while the host sets the pace."""

from contextlib import contextmanager
from unittest import mock

from cudabind import train
from cudabind.train.data.prefetch.statistics import Stopwatch
from cudabind.train.solver.steady import SteadySteps


@contextmanager
def counting_repeats():
    """Gives a list of their iterations. No batch but the first is timed, since that would end them."""
    iterations, repeat = [], SteadySteps.repeat_again

    def counted(steady):
        iteration = steady._results.enqueued
        iterations.extend([iteration] * (repeated := repeat(steady)))
        return repeated

    with (
        mock.patch.object(SteadySteps, "repeat_again", counted),
        mock.patch.object(Stopwatch, "stop", lambda it, stream: vars(it).update(due=10**9, running=False)),
    ):
        yield iterations


def with_repeats(work, devices):
    """As `run_workers`, and the repeats, in whichever process has the threads."""
    with counting_repeats() as repeats:
        return train.run_workers(devices, work), repeats


def let_uploads_arrive(batches):
    """For a schedule, which comes ahead of each step."""
    batches.stream.synchronize()
    for slot in batches._feeds[0].ring:
        slot.stream.synchronize()
