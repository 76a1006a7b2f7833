"""Where in a backward pass each group of gradients is complete."""

from collections.abc import Mapping, Sequence

from cudabind.core import Event, Stream

Marks = Mapping[int, Event]


class Readiness:
    """Marks are no collectives, so each rank may capture or skip passes as its own batches need."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.group_of: dict[str, int] = {}
        self.marks: Marks = {}  # of the step's last pass, if nothing that a group needs has come since
        self._missing: list[set[str]] = []
        self._groups: Sequence[Sequence[str]] = ()
        self._made: dict[int, Event] = {}

    def watch(self, groups: Sequence[Sequence[str]]) -> None:
        self._groups = groups
        self.group_of = {name: number for number, names in enumerate(groups) for name in names}

    def begin(self) -> Marks:
        """Returns the marks that the pass is going to make."""
        self._missing, self._made = list(map(set, self._groups)), {}
        return self._made

    def note(self, names: Sequence[str]) -> None:
        """A gradient that is reported again moves its group's mark, for which nothing waits yet."""
        groups = {self.group_of[name] for name in names if name in self.group_of}
        for group in groups:
            self._missing[group].difference_update(names)
        if complete := [group for group in groups if not self._missing[group]]:
            self._made.update(dict.fromkeys(complete, self._stream.mark()))
