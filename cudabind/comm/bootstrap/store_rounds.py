"""Passes the unique id through one of torch's stores, which outlives joins and workers.

So that none takes a stale id, rank 0 opens a new round for each join, and each other rank registers once.
A round is over once it has an id, which is empty if a rank has objected.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from cudabind._engine import waits
from cudabind.comm.bootstrap.applicants import TELLING_SECONDS, Applicant
from cudabind.comm.ranks import name_ranks
from cudabind.errors import Aborted, Timeout

_MOST_SOUGHT = 64  # missing ranks, each of which costs round trips


class Rounds:
    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        applicant: Applicant,
        pause: Callable[[Callable[[], str]], None],
    ) -> None:
        """`pause(delay)` sleeps, or raises a `Timeout` that quotes `delay()`."""
        self._store, self._rank, self._others, self._pause = store, rank, range(1, size), pause
        self._applicant = applicant
        self._latest = f"cudabind/{size}"  # without the restart count, which differs between machines
        self._round: str | None = None

    def open_and_wait(self) -> None:
        self._round = f"{self._latest}/{os.urandom(8).hex()}"
        self._store.set(f"{self._round}/devices", self._applicant.devices)
        self._object(self._round)
        self._store.set(self._latest, self._round)
        while not (self._all_marked("here", self._others) or self._objection()):
            self._pause(self._delay)
        if objection := self._objection():
            left = waits.countdown(TELLING_SECONDS)
            with suppress(Timeout):
                while left() and not self._all_marked("told", self._others):
                    self._pause(self._delay)
            self.publish(b"")
            raise Aborted(objection)

    def publish(self, unique_id: bytes) -> None:
        self._store.set(f"{self._round}/id", unique_id)

    def register_and_take_id(self) -> bytes:
        try:
            while not (self._has_id(self._round) or self._objection()):
                self._register_in_latest()
                self._pause(self._delay)
        except Timeout:
            if self._round:  # so that rank 0 waits for this rank's next try
                self._store.delete_key(f"{self._round}/here/{self._rank}")
            raise
        if objection := self._objection():
            self._store.set(f"{self._round}/told/{self._rank}", "")
            raise Aborted(objection)
        return bytes(self._store.get(f"{self._round}/id"))

    def _register_in_latest(self) -> None:
        store = self._store
        if store.check([self._latest]) and (offered := store.get(self._latest).decode()) != self._round:
            self._round, here = None, f"{offered}/here/{self._rank}"
            if not (self._has_id(offered) or store.check([here])):
                self._object(offered)  # first, since rank 0 makes the id once all are here
                if store.add(here, 1) == 1:
                    self._round = offered
                    store.set(f"{offered}/came/{self._rank}", "")

    def _object(self, round_: str) -> None:
        first = Applicant(self._store.get(f"{round_}/devices").decode())
        if objection := self._applicant.objection(self._rank, first):
            self._store.set(f"{round_}/objection", objection)

    def _objection(self) -> str:
        key = f"{self._round}/objection"
        return str(self._store.get(key).decode()) if self._round and self._store.check([key]) else ""

    def _has_id(self, round_: str | None) -> bool:
        return bool(round_ and self._store.check([f"{round_}/id"]))

    def _all_marked(self, mark: str, ranks: Sequence[int]) -> bool:
        return bool(self._store.check([f"{self._round}/{mark}/{rank}" for rank in ranks]))

    def _unmarked(self, mark: str, ranks: Sequence[int]) -> Iterator[int]:
        """By halves, since every rank of a large job asks at once."""
        if self._all_marked(mark, ranks):
            return
        if half := len(ranks) // 2:
            yield from self._unmarked(mark, ranks[:half])
            yield from self._unmarked(mark, ranks[half:])
        else:
            yield from ranks

    def _name_unmarked(self, mark: str) -> str | None:
        found = [*islice(self._unmarked(mark, self._others), _MOST_SOUGHT + 1)] if self._round else []
        return (
            name_ranks(found[:_MOST_SOUGHT]) + " and others" * (len(found) > _MOST_SOUGHT) if found else None
        )

    def _delay(self) -> str:
        """Those that never came, if any, since the others may have given up on them."""
        if absent := self._name_unmarked("came"):
            return f"{absent} did not arrive"
        if left := self._name_unmarked("here"):
            return f"{left} gave up" + ", or rank 0 is gone" * bool(self._rank)
        return "rank 0 did not arrive" if self._rank else "the last rank arrived too late"
