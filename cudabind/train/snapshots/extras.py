"""The state that is no buffer of the solver's: the model's and the optimizer's extra, and the callbacks'."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import safetensors.numpy

from cudabind.core import Buffer, Stream
from cudabind.errors import SnapshotError
from cudabind.train.distributed.peers import Arrays, Peers
from cudabind.train.snapshots.packing import pack, require_packable, unpack
from cudabind.train.user_code import warn

MODEL, OPTIMIZER, CALLBACK = "model", "optimizer", "callback "

States = dict[str, Arrays]


class _Holder(NamedTuple):
    path: str
    get: Callable[[], object]
    set: Callable[[Any], object]


class Extras:
    """States go by name. A rank stores one only if it differs from rank 0's, which otherwise stands in."""

    def __init__(self, model: object, update: object, peers: Peers) -> None:
        self._owners, self._peers = {MODEL: model, OPTIMIZER: update}, peers
        self._download = partial(peers.stream.download, timeout=peers.timeout)
        self.callbacks: list[Any] = []
        self._after_attaching: list[Callable[[], object]] | None = []

    def _holders(self) -> dict[str, _Holder]:
        holders = {
            name: _Holder(
                f"the {name}'s extra_state",
                partial(getattr, owner, "extra_state"),
                partial(setattr, owner, "extra_state"),
            )
            for name, owner in self._owners.items()
            if "extra_state" in dir(owner)  # hasattr would run a property
        }
        return holders | _of_callbacks(self.callbacks)

    @property
    def has_callback_state(self) -> bool:
        return bool(_of_callbacks(self.callbacks))

    def when_attached(self, call: Callable[[], object]) -> None:
        """Once every callback's `on_attach` has run, which is where many make their state."""
        if self._after_attaching is None:
            call()
        else:
            self._after_attaching.append(call)

    def attached(self) -> None:
        calls, self._after_attaching = self._after_attaching, None
        for call in calls or ():
            call()

    def require_storable(self) -> None:
        for holder in self._holders().values():
            state = None
            with suppress(AttributeError):  # it may be made in the first step
                state = holder.get()
            require_packable(state, holder.path)

    def take(self, in_place: Stream | None) -> States:
        """This rank's. With an idle stream, the optimizer's and the callbacks' stay on its device."""
        states = {}
        for name, holder in self._holders().items():
            if name == OPTIMIZER and self._peers.rank:
                continue
            if (state := holder.get()) is not None or name.startswith(CALLBACK):
                states[name] = pack(state, holder.path, self._download, None if name == MODEL else in_place)
        return states

    def gather(self, own: States, on_device: bool) -> list[States]:
        """Collective. Rank 0 gets each rank's. States that several have are compared on the host."""
        peers = self._peers
        shared = {name for names in peers.from_every_rank(list(own))[1:] for name in names}
        for name in own.keys() & shared if on_device else own.keys() - {OPTIMIZER}:
            own[name] |= {key: self._download(it) for key, it in own[name].items() if isinstance(it, Buffer)}
        if not shared:
            return [own, *({} for _ in range(1, peers.size))]
        digests = {name: _digest(own[name]) for name in shared & own.keys()}
        first = peers.from_every_rank(digests)[0]
        differing = {name: own[name] for name in digests if digests[name] != first.get(name)}
        parts = peers.gather_bytes(safetensors.numpy.save(flattened(differing)) if peers.rank else b"")
        return [own, *(nested(safetensors.numpy.load(part)) for part in parts[1:])]

    def restore(self, source: object, ranks: list[States], weights_only: bool, undo: ExitStack) -> None:
        """Whatever is assigned here, `undo` takes back."""
        rank = self._peers.rank
        own = ranks[0 if weights_only else rank % len(ranks)]
        states, holders = ranks[0] | own, self._holders()
        if not weights_only and rank < len(ranks):
            for name in sorted(own.keys() - holders.keys()):
                warn(f"{source} has state for the {name}, which this solver lacks: new snapshots omit it")
        for name, holder in holders.items():
            if weights_only and name != MODEL:
                continue
            if name not in states:
                if name.startswith(CALLBACK):
                    warn(f"{source} has no state for the {name}, which keeps the state that it has now")
            elif name.startswith(CALLBACK) and self._after_attaching is not None:
                self.when_attached(partial(_assign, source, holder, states[name]))
            else:
                # A copy, since a getter may give the very tensors that the setter writes to.
                with suppress(AttributeError):  # there is no state yet
                    before = pack(holder.get(), holder.path, self._download)
                    undo.callback(_assign, "the earlier state", holder, before)
                _assign(source, holder, states[name])


def _of_callbacks(callbacks: Iterable[Any]) -> dict[str, _Holder]:
    """By class and, from the second of a class on, by number. So other callbacks may come and go."""
    holders, seen = {}, Counter[str]()
    for each in callbacks:
        each = each._unwrapped()
        if hasattr(each, "state_dict") and hasattr(each, "load_state_dict"):
            kind = type(each).__name__
            seen[kind] += 1
            name = CALLBACK + kind + f" {seen[kind]}" * (seen[kind] > 1)
            holders[name] = _Holder(f"{kind}.state_dict()", each.state_dict, each.load_state_dict)
    return holders


def _assign(source: object, holder: _Holder, packed: Arrays) -> None:
    try:
        holder.set(unpack(packed))
    except Exception as error:
        raise SnapshotError(
            f"{source} does not match this solver in {holder.path}: {type(error).__name__}: {error}"
        ) from error


def _digest(packed: Arrays) -> str:
    digest = hashlib.sha256()
    for array in packed.values():
        digest.update(array.reshape(-1).view("u1").data)
    return digest.hexdigest()


def flattened(states: States) -> Arrays:
    return {f"{name}/{key}": array for name, packed in states.items() for key, array in packed.items()}


def nested(arrays: Arrays) -> States:
    states: States = {}
    for path, array in arrays.items():
        name, _, key = path.rpartition("/")
        states.setdefault(name, {})[key] = array
    return states
