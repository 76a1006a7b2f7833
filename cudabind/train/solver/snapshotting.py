"""Takes snapshots as a solver runs, and keeps their folder."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Final

from cudabind.core import wait_until
from cudabind.errors import SnapshotError
from cudabind.train.checks import at_least
from cudabind.train.data.sources.paths import expanded
from cudabind.train.snapshots.file import require_storable
from cudabind.train.snapshots.folder import Folder, Lock
from cudabind.train.solver.hooks import Callback
from cudabind.train.worker_group import unhurried

if TYPE_CHECKING:
    from cudabind.train.solver.solver import Solver


class Snapshots(Callback):
    """A callback that writes snapshots during training, at the end of `solve`, and on a stop.

    Every rank needs one. A step waits only while the state is copied, as by `save_tensors`, and for an
    earlier snapshot's write. Another thread writes `<prefix>_<iteration>.safetensors`.

    Building the solver raises `SnapshotError` if the folder cannot be written, if another live run uses the
    same folder and prefix, or if the state cannot be stored or resumed. The first step raises it if the
    folder has a sound snapshot that is ahead of the run, and would be lost. A failed write is raised at the
    end of a later step.

    Args:
        folder: It is created if it is missing. Other files in it are left alone.
        every: The steps between two snapshots. With None there are none in between.
        keep: How many of the latest stay after each write. None keeps all. A snapshot with non-finite weights
            displaces no sound one.
        resume: Whether building the solver restores the folder's latest sound snapshot, if it has one.
        seek: As for `Solver.restore`.
        prefix: The start of the files' names.

    Raises:
        ValueError: `prefix` is empty or has a slash.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every: int | None = None,
        *,
        keep: int | None = 3,
        resume: bool = False,
        seek: bool = True,
        prefix: str = "snapshot",
    ) -> None:
        if not prefix or os.sep in prefix:
            raise ValueError(f"prefix must be the start of a file's name, not {prefix!r}")
        self.folder: Final[Path] = expanded(folder).absolute()
        self._every = None if every is None else at_least(1, "every", every)
        self._files = Folder(self.folder, prefix, None if keep is None else at_least(1, "keep", keep))
        self._resume, self._seek = resume, seek
        self._solver: Callable[[], Solver | None] = lambda: None  # the latest that it was attached to
        self._lock: Lock | None = None
        self._own: set[int] = set()  # the iterations of the files that this run's last `solve` left
        self._writing: Future[None] | None = None
        self._taken_at: int | None = None
        self._requested = self._checked = self._shared = False

    @property
    def paths(self) -> list[Path]:
        """The folder's snapshots with this prefix, oldest first."""
        return list(self._files.by_iteration().values())

    def request(self) -> None:
        """Ask for a snapshot after the current step, or with several ranks at most nine steps later.

        It never waits, and is safe from any thread and from a signal handler, as for Caffe's SIGHUP.
        """
        self._requested = True

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the write that is under way, as the end of `solve` and `close` do.

        Raises:
            SnapshotError: The write failed.
            Timeout: It took more than `timeout` seconds.
        """
        if (writing := self._writing) is not None:
            wait_until(
                lambda seconds: wait([writing], seconds).done, timeout, what=f"the writer of {self.folder}"
            )
            self._writing = None
            if writing.exception() is not None and not self._shared:  # a retry needs every rank
                self._taken_at = None
            writing.result()

    def _common_settings(self) -> tuple[object, ...]:
        return (f"Snapshots(every={self._every}, resume={self._resume})",)

    def _is_quiet(self, solver: Solver, iteration: int) -> bool:
        if self._solver() is not solver or (self._writing is not None and self._writing.done()):
            return False
        return not self._is_due(solver, iteration)

    def _is_due(self, solver: Solver, iteration: int) -> bool:
        if self._every and not iteration % self._every:
            return True
        control = solver._intake.control
        return self._requested if control is None else control.is_granted(self._field, iteration)

    def on_attach(self, solver: Solver) -> None:
        control = solver._intake.control  # which takes a request to the other ranks
        self._field = 0 if control is None else control.add_request_field(lambda: self._requested)
        self._taken_at, self._checked, self._shared = None, False, control is not None
        for part in ("frozen", "buffers"):
            require_storable(getattr(solver.model, part, {}))
        extras = solver._state.extras
        extras.when_attached(extras.require_storable)
        self._let_write_end()
        self._release()
        self._solver, self._own = weakref.ref(solver), set()
        peers = solver._peers
        with peers.telling_of(SnapshotError):
            self._claim(solver)
            # Rank 0's, so that a rank which cannot see the folder fails, rather than start afresh.
            latest = self._files.to_resume() if self._resume and not solver.rank else None
        ranks = peers.unless_refused({"latest": latest, "stateful": extras.has_callback_state}, "{cause}")
        if any(each["stateful"] for each in ranks):  # or a later callback's state would be a step behind
            solver._hooks.call_last("on_step_end", self)
        if (latest := ranks[0]["latest"]) is not None:
            path = self._files.by_iteration().get(latest, self._files.path_of(latest))
            solver.restore(path, seek=self._seek)
            self._taken_at = solver.iteration

    def _claim(self, solver: Solver) -> None:
        if self._lock is None and not solver.rank:
            self._lock = self._files.claim(solver)

    def _release(self) -> None:
        lock, self._lock, self._checked = self._lock, None, False
        if lock is not None:
            lock.release()

    def on_step_start(self, solver: Solver) -> None:
        if self._solver() is not solver:
            raise SnapshotError(f"this solver's Snapshots has passed to a later one, and {self.folder} too")
        # Not at attaching, since a call to `restore` may follow that.
        if not self._checked and not solver.rank:
            self._claim(solver)
            files = self._files.sound()
            if later := [at for at in files.keys() - self._own if at > solver.iteration]:
                self._release()
                raise SnapshotError(
                    f"{files[max(later)]} is ahead of this run, which is at iteration {solver.iteration}, "
                    "and would be lost. Resume from it, move it, or take another folder."
                )
            self._checked = True

    def on_step_end(self, solver: Solver) -> None:
        self._taken_at = None
        if self._is_due(solver, solver.iteration):
            self._take(solver)
        elif self._writing is not None and self._writing.done() and not solver._steady.has_promised:
            self.wait()

    def on_settle(self, solver: Solver) -> None:
        self._taken_at = None

    def on_finish(self, solver: Solver) -> None:
        self.on_step_start(solver)
        if self._taken_at != solver.iteration:
            self._take(solver)
        self._let_write_end()
        self._own = set(self._files.by_iteration())
        self._release()  # a solver that has finished often stays open. A further step claims the folder anew.
        with unhurried(together=True):  # a launcher ends all processes once one has gone
            solver._peers.barrier(ends_a_stop=solver.stopped)
        self.wait()

    def on_close(self, solver: Solver) -> None:
        if self._solver() in (solver, None):
            self._let_write_end()
            self._release()
            self.wait()

    def _let_write_end(self) -> None:
        if self._writing is not None:
            with unhurried():
                wait([self._writing])

    def _take(self, solver: Solver) -> None:
        self._requested, earlier = False, self._writing
        if solver._intake.control is not None:
            solver._intake.control.withdraw(self._field)
        self._let_write_end()  # so that one copy at most is in memory
        files, iteration = self._files, solver.iteration
        saving = solver._start_saving(files.path_of(iteration), partial(files.allow_unsound, iteration))
        self._taken_at = iteration
        if saving is not None:
            writer = ThreadPoolExecutor(1, "cudabind snapshot")  # which the interpreter waits for at exit
            self._writing = writer.submit(files.add, iteration, saving)
            writer.shutdown(wait=False)
        if earlier is not None:
            earlier.result()  # its failure must not cost this snapshot too
