"""Makes a solver repeat its steady steps in a row, as it does only while the host sets the pace."""

from cudabind.train.data.prefetch.statistics import Stopwatch
from cudabind.train.solver.steady import SteadySteps


def counting_repeats(monkeypatch):
    """Gives a list of their iterations. No batch but the first is timed, since that would end them."""
    iterations, repeat = [], SteadySteps.repeat_again

    def counted(steady):
        iteration = steady._results.enqueued
        iterations.extend([iteration] * (repeated := repeat(steady)))
        return repeated

    monkeypatch.setattr(SteadySteps, "repeat_again", counted)
    monkeypatch.setattr(Stopwatch, "stop", lambda it, stream: vars(it).update(due=10**9, running=False))
    return iterations


def let_uploads_arrive(batches):
    """For a schedule, which comes ahead of each step."""
    batches.stream.synchronize()
    for slot in batches._feeds[0].ring:
        slot.stream.synchronize()
