"""Takes snapshots as a solver runs, and keeps their folder."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import warnings
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Final

from cudabind.errors import SnapshotError, Timeout
from cudabind.train.checks import at_least
from cudabind.train.hooks import Callback
from cudabind.train.peers import Peers
from cudabind.train.snapshots.ballot import Ballot
from cudabind.train.snapshots.file import PARTIAL, Snapshot, first_with_nan, require_storable
from cudabind.train.workers.crew import unhurried

if TYPE_CHECKING:
    from cudabind.train.solver import Solver


class Snapshots(Callback):
    """Snapshots `every` so many steps, at the end of `solve` and on a stop. Every rank needs one.

    The training thread copies the state to the host. Another writes `<prefix>_<iteration>.safetensors`, and
    then deletes all but the last `keep`; None keeps all. A failure is raised at the end of a later step.
    With `resume`, the solver starts from the folder's latest snapshot, if it has one. `seek` is as for
    `Solver.restore`.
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
        self.folder: Final = Path(folder).expanduser().absolute()
        self._every = None if every is None else at_least(1, "every", every)
        self._keep = None if keep is None else at_least(1, "keep", keep)
        self._resume, self._seek, self._prefix = resume, seek, prefix
        self._name = rf"{re.escape(prefix)}_([0-9]+)\.safetensors"
        self._writing: Future[None] | None = None
        self._taken_at: int | None = None
        self._requested = self._checked = self._shared = False

    def _by_iteration(self) -> dict[int, Path]:
        paths = self.folder.iterdir() if self.folder.is_dir() else ()
        return dict(
            sorted((int(it[1]), path) for path in paths if (it := re.fullmatch(self._name, path.name)))
        )

    @property
    def paths(self) -> list[Path]:
        """The folder's snapshots with this prefix, oldest first."""
        return list(self._by_iteration().values())

    def request(self) -> None:
        """Ask for a snapshot after the current step. Safe from any thread, and from a signal handler."""
        self._requested = True

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the write that is under way, and raise its failure."""
        if (writing := self._writing) is not None:
            if not wait([writing], timeout).done:
                raise Timeout(f"a snapshot was still being written to {self.folder} after {timeout:g} s")
            self._writing = None
            if writing.exception() is not None and not self._shared:  # a retry needs every rank
                self._taken_at = None
            writing.result()

    def _terms(self) -> tuple[object, ...]:
        return (f"Snapshots(every={self._every}, resume={self._resume})",)

    def on_attach(self, solver: Solver) -> None:
        self._ballot = Ballot(solver.comm, solver.stream, solver.timeout)
        self._taken_at, self._checked, self._shared = None, False, self._ballot.shared
        for part in ("frozen", "buffers"):
            require_storable({name: each.dtype for name, each in getattr(solver.model, part, {}).items()})
        solver._state.extras.when_attached(solver._state.extras.require_storable)
        if not solver.rank:
            self._prepare_folder()
        if self._resume and (latest := self._latest_of_rank_0(solver)) >= 0:
            solver.restore(self._by_iteration().get(latest, self._path(latest)), seek=self._seek)
            self._taken_at = solver.iteration

    def _path(self, iteration: int) -> Path:
        return self.folder / f"{self._prefix}_{iteration:08}.safetensors"

    def _latest_of_rank_0(self, solver: Solver) -> int:
        """So that a rank which cannot see the folder fails, rather than start afresh."""
        peers = Peers(solver.comm, solver.stream, solver.timeout)
        return int(peers.from_every_rank(max(self._by_iteration(), default=-1))[0])

    def _prepare_folder(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder, buffering=0) as probe:
                probe.write(b"0")
        except OSError as error:
            raise SnapshotError(f"snapshots cannot be written to {self.folder}: {error}") from error
        for path in self.folder.iterdir():
            if re.fullmatch(rf"{self._name}\.[0-9a-f]{{8}}{PARTIAL}", path.name):
                shutil.rmtree(path, ignore_errors=True)
                message = f"an earlier run was killed while it wrote {path}, which has been removed"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def on_step_start(self, solver: Solver) -> None:
        # Not at attaching, since a call to `restore` may follow that.
        if not self._checked and not solver.rank:
            if later := [path for at, path in self._by_iteration().items() if at > solver.iteration]:
                raise SnapshotError(
                    f"{later[-1]} is ahead of this run, which is at iteration {solver.iteration}, and would "
                    "be lost. Resume from it, move it, or take another folder."
                )
            self._checked = True

    def on_step_end(self, solver: Solver) -> None:
        self._taken_at = None
        # The vote comes before anything that raises on one rank alone.
        wanted = self._ballot.carried(solver.iteration, self._requested)
        if wanted or (self._every and not solver.iteration % self._every):
            self._take(solver)
        elif self._writing is not None and self._writing.done():
            self.wait()

    def on_settle(self, solver: Solver) -> None:
        self._taken_at = None

    def on_finish(self, solver: Solver) -> None:
        self.on_step_start(solver)
        if self._taken_at != solver.iteration:
            self._take(solver)
        self._let_write_end()
        peers = Peers(solver.comm, solver.stream, solver.timeout)
        with unhurried(together=True):  # a launcher ends all processes once one has gone
            if solver.stopped:
                peers.part()
            else:
                peers.meet()
        self.wait()

    def on_close(self, solver: Solver) -> None:
        vars(self).pop("_ballot", None)
        self._let_write_end()
        self.wait()

    def _let_write_end(self) -> None:
        if self._writing is not None:
            with unhurried():
                wait([self._writing])

    def _take(self, solver: Solver) -> None:
        self._requested, earlier = False, self._writing
        self._let_write_end()  # so that one copy at most is in memory
        snapshot, self._taken_at = solver.snapshot(), solver.iteration
        if snapshot is not None:
            writer = ThreadPoolExecutor(1, "cudabind snapshot")  # which the interpreter waits for at exit
            self._writing = writer.submit(self._write, snapshot)
            writer.shutdown(wait=False)
        if earlier is not None:
            earlier.result()  # its failure must not cost this snapshot too

    def _write(self, snapshot: Snapshot) -> None:
        snapshot.write(self._path(snapshot.iteration))
        if any(first_with_nan(own.buffers) for own in snapshot.ranks):
            return  # the earlier ones may be the only sound ones
        paths = [path for at, path in self._by_iteration().items() if at <= snapshot.iteration]
        for path in paths[: -self._keep] if self._keep else ():
            path.unlink(missing_ok=True)
