"""Decides how many bytes a workspace gives each cycle."""

import math
import operator

ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return (nbytes + ALIGNMENT - 1) & -ALIGNMENT


def as_count(name: str, value: int, least: int = 0) -> int:
    if operator.index(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


class Sizing:
    def __init__(
        self,
        nbytes: int,
        learn_cycles: int | None,
        overallocate: float,
        min_bytes: int,
        max_bytes: int | None,
        overflow: str,
    ) -> None:
        nbytes, self._least = as_count("nbytes", nbytes), as_count("min_bytes", min_bytes)
        self._most = None if max_bytes is None else as_count("max_bytes", max_bytes)
        if self._most is not None and max(nbytes, self._least) > self._most:
            raise ValueError(f"max_bytes is {max_bytes:,}, which is less than nbytes or min_bytes")
        if not 0 <= overallocate < math.inf:
            raise ValueError(f"overallocate must be a fraction of 0 or more, not {overallocate!r}")
        if overflow not in ("spill", "regrow", "fail"):
            raise ValueError(f'overflow must be "spill", "regrow" or "fail", not {overflow!r}')
        self._overallocate = overallocate
        self._overflow = overflow
        self._to_learn = int(not nbytes) if learn_cycles is None else as_count("learn_cycles", learn_cycles)
        self.nbytes = self._bounded(nbytes)
        self.last = self.peak = self._whole_peak = 0

    @property
    def learning(self) -> bool:
        return self._to_learn > 0

    @property
    def may_spill(self) -> bool:
        return self.learning or self._overflow != "fail"

    @property
    def may_change(self) -> bool:
        return self.learning or self._overflow == "regrow"

    def _bounded(self, nbytes: int) -> int:
        nbytes = aligned(max(nbytes, self._least))
        return nbytes if self._most is None else min(nbytes, self._most)

    def after_cycle(self, demand: int, whole: bool) -> None:
        """Set the size for the next cycle. One that failed or took nothing shows too little to learn from."""
        self.last, self.peak = demand, max(self.peak, demand)
        if not (whole and demand):
            return
        self._whole_peak = max(self._whole_peak, demand)
        if self.learning:
            self._to_learn -= 1
            due = not self.learning
        else:
            due = self._overflow == "regrow" and demand > self.nbytes
        if due:
            self.nbytes = self._bounded(math.ceil(self._whole_peak * (1 + self._overallocate)))

    def give_up_headroom(self) -> bool:
        """Settle for the peak itself, and say whether that is less."""
        if not self._whole_peak or (bare := self._bounded(self._whole_peak)) >= self.nbytes:
            return False
        self.nbytes = bare
        return True
