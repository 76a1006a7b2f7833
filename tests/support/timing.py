"""Times contenders side by side, and keeps the score against the targets."""

import statistics
import timeit


def race(statements, names, calls, rounds, settle):
    """Median seconds a call. The contenders take turns, so that drift hits them alike."""
    timers = {
        name: timeit.Timer(statement, "import gc; gc.enable()", globals=names)
        for name, statement in statements.items()
    }
    times = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name, timer in timers.items():
            settle()
            times[name].append(timer.timeit(calls) / calls)
    settle()
    return {name: statistics.median(each[1:]) for name, each in times.items()}


class Scoreboard:
    def __init__(self):
        self.figures, self.verdicts, self.missed = [], [], []

    def show(self, work, figures, unit):
        listed = ", ".join(f"{name} {value:.{1 if value < 100 else 0}f}" for name, value in figures.items())
        self.figures.append(f"{work} ({unit}): {listed}")

    def hold(self, what, ratio, *, at_most=None, at_least=None):
        """Without a bound, the ratio is only reported."""
        target = f"at most {at_most}" if at_most else f"at least {at_least}" if at_least else ""
        missed = ratio > at_most if at_most else ratio < (at_least or 0)
        verdict = "MISSED" if missed else ""
        self.verdicts.append(f"{what:62}{ratio:7.2f} x  {target:15}{verdict}".rstrip())
        if missed:
            self.missed.append(self.verdicts[-1])

    def require_all_met(self):
        missed, self.missed = self.missed, []
        assert not missed
