"""Keeps a module's tensors in the memory that the solver and its graphs know."""

import gc
import operator
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from cudabind.core import Device
from cudabind.torch.weights.layouts import Named, address, memory_order, usual_order
from cudabind.torch.weights.masters import HALVES, Masters
from cudabind.train import Parameters
from cudabind.train.optim.parameters import UNTOUCHED

_SINGLE = (torch.float32, *HALVES)  # which all have float32 masters

# Where a module keeps a tensor and by what name, the tensor, and an alias that stays if `data` is replaced.
Place = tuple[dict[str, torch.Tensor], str, torch.Tensor, torch.Tensor]


class Bound(NamedTuple):
    """A trained parameter, and its views of the flat buffers. It gets aliases, which `to` may re-point."""

    name: str
    parameter: torch.Tensor
    weight: torch.Tensor
    grad: torch.Tensor
    start: int  # in the flat buffers


identity = object.__hash__  # as `id`, which would call every audit hook, such as filelock's
_owners: weakref.WeakValueDictionary[int, "Binding"] = weakref.WeakValueDictionary()  # by `identity`
_values_of = operator.methodcaller("values")  # a scripted module's registries are no dicts
_address_of, _grad_of, _version_of = torch.Tensor.data_ptr, *map(operator.attrgetter, ("grad", "_version"))


class Binding:
    """`modules` are by the prefix of their names. Construction leaves work on torch's current stream."""

    def __init__(
        self,
        modules: Mapping[str, torch.nn.Module],
        device: Device,
        place: torch.device,
        lr_mult: Mapping[str, float] | None,
        decay_mult: Mapping[str, float] | None,
    ) -> None:
        self._modules, self._home = modules, (device, threading.get_ident())
        trained = _checked(self._named_parameters())
        shapes = {name: each.permute(memory_order(each)).shape for name, each in trained.items()}
        self.dtypes = {name: each.dtype for name, each in trained.items()}
        dtype = np.float64 if torch.float64 in self.dtypes.values() else np.float32
        self.parameters = Parameters(device, shapes, dtype=dtype, lr_mult=lr_mult, decay_mult=decay_mult)
        self.masters = Masters(self.parameters, self.dtypes)
        self._axes = {name: usual_order(each) for name, each in trained.items()}
        for module in modules.values():
            module.to(place)
        named = self._named_parameters()
        self.bound = [self._bind(name, named[name]) for name in trained]
        # The same as flat lists, which each step's checks go through without a loop in Python.
        self.tensors, self._grads = [it.parameter for it in self.bound], [it.grad for it in self.bound]
        self._aliases = list(map(_grad_of, self.tensors))
        self._addresses, self._grad_addresses = (
            list(map(_address_of, it)) for it in (self.tensors, self._grads)
        )
        self.trained = set(map(identity, self.tensors))
        _owners.update(dict.fromkeys(self.trained, self))
        self.gradients_count = False  # whether what the user adds to them does, as in on_gradients_ready
        self._grad_versions = 0
        self._mastered = [
            (it, torch.from_dlpack(self.parameters.weight(it.name)).permute(self._axes[it.name]))
            for it in self.bound
            if it.weight.dtype in HALVES
        ]
        self._look_through()

    def _named_parameters(self) -> Named:
        return _once_each(
            [pair for prefix, module in self._modules.items() for pair in module.named_parameters(prefix)]
        )

    def _bind(self, name: str, parameter: torch.Tensor) -> Bound:
        views = self.masters.weight(name), self.parameters.grad(name)
        weight, grad = (torch.from_dlpack(view).permute(self._axes[name]) for view in views)
        weight.copy_(parameter.detach())
        # A change of type makes autograd forget the stream of earlier passes, which would break a capture.
        parameter.grad, parameter.data = None, torch.empty(0, dtype=torch.complex64)
        parameter.data = weight
        if weight.dtype in HALVES:  # whose gradient is added up in float32
            parameter.grad_dtype = None
        parameter.grad = grad.detach()
        return Bound(name, parameter, weight, grad, self.parameters.span(name).start)

    @contextmanager
    def as_masters(self) -> Iterator[None]:
        """For an optimizer of torch's, which then takes the parameters for float32 ones."""
        try:
            for each, master in self._mastered:
                each.parameter.data = master
            yield
        finally:
            for each, master in self._mastered:
                if each.parameter.data_ptr() != master.data_ptr():  # the optimizer has assigned to it
                    master.copy_(each.parameter.detach())
                each.parameter.data = each.weight

    @contextmanager
    def hiding_wide_gradients(self) -> Iterator[None]:
        """`torch.compile`'s tracer refuses a parameter whose gradient has another dtype."""
        try:
            for each, _ in self._mastered:
                each.parameter.grad = None
            yield
        finally:
            if self._mastered:
                self.show_gradients()

    def aliases(self) -> dict[str, str]:
        """The further names of tied tensors, each with the first."""
        first: dict[int, str] = {}
        pairs = [
            pair
            for prefix, module in self._modules.items()
            for named in (module.named_parameters, module.named_buffers)
            for pair in named(prefix, remove_duplicate=False)
        ]
        return {name: known for name, each in pairs if (known := first.setdefault(id(each), name)) != name}

    def with_extra_state(self) -> dict[str, torch.nn.Module]:
        """By the key that a `state_dict` has for it."""
        return {
            f"{name}._extra_state".lstrip("."): each
            for name, each in self.submodules.items()
            if getattr(type(each), "get_extra_state", None) not in (None, torch.nn.Module.get_extra_state)
        }

    def _members(self) -> list[Any]:
        return list(chain.from_iterable(map(_values_of, filter(None, self._registries))))

    def _look_through(self) -> None:
        named = self._named_parameters()
        for name, parameter, *_ in self.bound:
            if named.pop(name, None) is not parameter:
                raise ValueError(f"{name} was replaced after its TorchModel was made: make a new one")
        self.frozen = named
        self.submodules = dict(
            pair for at, it in self._modules.items() for pair in it.named_modules(prefix=at)
        )
        self._registries = [
            registry
            for each in self.submodules.values()
            for registry in (each._modules, each._parameters, each._buffers)
        ]
        self._known = self._members()
        self._others = [it for it in self._known if torch.is_tensor(it) and identity(it) not in self.trained]

    def look_again(self) -> None:
        """Take in assignments to weights, and refuse changes that the flat buffers cannot follow."""
        if not _are_same(self._members(), self._known):
            self._look_through()
        for name, parameter in self.frozen.items():
            if parameter.requires_grad:
                raise ValueError(f"{name} was frozen or absent when its TorchModel was made: make a new one")
        self.put_back()

    def outline(self) -> object:
        """What makes a graph of the modules another, as far as can be told without guards.

        It goes by the members that `look_again` has found.
        """
        return (
            [(identity(each), each.training) for each in self.submodules.values()],
            [each.requires_grad for each in self.tensors],
            [(address(each), each.shape) for each in self._others],
        )

    def take_gradients(self, wanted: bool) -> None:
        """What the user has done to them is wanted in a step. Between steps it must not reach the next."""
        found = list(map(_grad_of, self.tensors))
        if not _are_same(found, self._aliases) or list(map(_address_of, found)) != self._grad_addresses:
            for at, (new, grad) in enumerate(zip(found, self._grads, strict=True)):
                if new is None or address(new) != grad.data_ptr():
                    if wanted:
                        new = None if new is None else new.detach().clone()  # it may be a view of `grad`
                        grad.fill_(UNTOUCHED) if new is None else grad.zero_().add_(new)
                    self._aliases[at] = grad.detach()
            self.show_gradients()
        if not wanted and self._grad_versions != sum(map(_version_of, self._grads)):
            torch.from_dlpack(self.parameters.grads).fill_(UNTOUCHED)
            self.accept_gradients()

    def _may_discard_for(self, other: "Binding | None") -> bool:
        """Another thread's model is likely another rank's, and at work."""
        return (
            other is not None
            and other is not self
            and other._home == self._home
            and not other.gradients_count
        )

    def is_taken(self) -> bool:
        """Whether a later TorchModel, on another thread, has one of its parameters."""
        return any((other := _owners.get(each)) and other._home[1] != self._home[1] for each in self.trained)

    def is_anothers(self, parameter: torch.Tensor) -> bool:
        """Whether another TorchModel trains it, and would drop a gradient that it is given now."""
        return self._may_discard_for(_owners.get(identity(parameter)))

    @contextmanager
    def discarding_others(self) -> Iterator[None]:
        """Keep a captured backward pass from adding to the gradients of another TorchModel's module.

        That model would discard what an eager pass has left there, but cannot see a replay.
        """
        others = {ref() for ref in _owners.valuerefs()}
        grads = [
            (it, it.grad) for each in others if each and self._may_discard_for(each) for it in each.tensors
        ]
        try:
            for parameter, _ in grads:
                parameter.grad = None
            yield
        finally:
            for parameter, grad in grads:
                parameter.grad = grad

    def show_gradients(self) -> None:
        for parameter, alias in zip(self.tensors, self._aliases, strict=True):
            parameter.grad = alias

    def accept_gradients(self) -> None:
        self._grad_versions = sum(map(_version_of, self._grads))

    def untrained(self) -> Named:
        """Frozen parameters and all buffers."""
        named = {
            f"{prefix}.{name}" if prefix else name: tensor
            for prefix, module in self.submodules.items()
            for name, tensor in module._buffers.items()
            if tensor is not None
        }
        return self.frozen | named

    def buffers(self) -> Named:
        """Those that a `state_dict` has."""
        named = [pair for prefix, module in self._modules.items() for pair in module.named_buffers(prefix)]
        saved = {
            id(each)
            for module in self._modules.values()
            for each in module.state_dict(keep_vars=True).values()
        }
        return {name: each for name, each in _once_each(named).items() if id(each) in saved}

    def axes(self) -> dict[str, tuple[int, ...]]:
        others = {name: usual_order(each) for name, each in (self.frozen | self.buffers()).items()}
        return {name: axes for name, axes in (self._axes | others).items() if list(axes) != sorted(axes)}

    def places(self) -> list[Place]:
        """Of the buffers and the frozen parameters."""
        return [
            (registry, name, tensor, tensor.detach())
            for module in self.submodules.values()
            for registry in (module._buffers, module._parameters)
            for name, tensor in registry.items()
            if tensor is not None and identity(tensor) not in self.trained
        ]

    def put_back(self, places: Sequence[Place] = ()) -> bool:
        """Turn assignments into copies, which a graph repeats: `self.mean = ...`, or `weight.data = ...`.

        Returns whether that was all: a buffer of a new shape stays where it is.
        """
        if list(map(_address_of, self.tensors)) != self._addresses:
            self._put_weights_back()
        moved, complete = [], True
        for place in places:
            registry, name, _, alias = place
            new = registry.get(name)
            if new is None or not _alike(new, alias):
                complete = False
            elif address(new) != address(alias):
                moved.append((place, new.detach().clone()))  # first, since one may be another's old value
        for (registry, name, tensor, alias), value in moved:
            alias.copy_(value)
            tensor.data, registry[name] = alias, tensor
        return complete and (not places or len(places) == len(self.places()))

    def _put_weights_back(self) -> None:
        moved = [each for each in self.bound if each.parameter.data_ptr() != each.weight.data_ptr()]
        for name, parameter, weight, *_ in moved:
            if not _alike(parameter, weight):
                raise ValueError(
                    f"{name} was moved, cast or resized after its TorchModel was made: make a new one"
                )
        if not (moved[0].weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            move_aliases_away([each.weight for each in moved])
        for _, parameter, weight, *_ in moved:
            weight.copy_(parameter.detach())
            parameter.data = weight

    def undo_assignments(self, places: Sequence[Place]) -> None:
        for _, parameter, weight, *_ in self.bound:
            parameter.data = weight
        for registry, name, tensor, alias in places:
            tensor.data, registry[name] = alias, tensor

    def release(self) -> None:
        """Give the parameters memory of their own. Leaves work on torch's current stream."""
        for _, parameter, weight, grad, _ in self.bound:
            if parameter.data_ptr() == weight.data_ptr():  # or another TorchModel has it by now
                parameter.data = weight.clone()
            if parameter.grad is not None and address(parameter.grad) == grad.data_ptr():
                parameter.grad = None
            if _owners.get(identity(parameter)) is self:
                del _owners[identity(parameter)]
        for each in (self.bound, self.tensors, self._grads, self._aliases, self._mastered):
            each.clear()
        self.masters.close()


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _once_each(named: list[tuple[str, torch.Tensor]]) -> Named:
    """A tied tensor goes by its first name."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        first.setdefault(id(tensor), (name, tensor))
    if len(result := dict(first.values())) < len(first):
        raise ValueError('the module has a part called "loss", as its loss module is called: rename it')
    return result


def _checked(parameters: Named) -> Named:
    """Those that are trained, with each dtype's together."""
    owners: dict[tuple[object, int], str] = {}
    for name, each in parameters.items():
        if torch.nn.parameter.is_lazy(each) or each.is_meta:
            raise ValueError(f"{name} has no values yet: run a lazy module once, or load a meta one, first")
        first = owners.setdefault((each.device, each.data_ptr()), name) if each.numel() else name
        if first != name and (each.requires_grad or parameters[first].requires_grad):
            raise ValueError(f"{first} and {name} share memory: tie them by using one Parameter for both")
    trained = {name: each for name, each in parameters.items() if each.requires_grad}
    if not trained:
        raise ValueError("the module has no parameter that requires a gradient")
    allowed = (torch.float64,) if next(iter(trained.values())).dtype == torch.float64 else _SINGLE
    for name, each in trained.items():
        if each.dtype not in allowed:
            raise TypeError(
                "trained parameters must be all float64, or any of float32, bfloat16 and float16, "
                f"but {name} is {each.dtype}"
            )
    return dict(sorted(trained.items(), key=lambda pair: allowed.index(pair[1].dtype)))


_OURS = 3  # references to a storage: a view of the flat buffer, its base, and the one that asks


def move_aliases_away(views: Sequence[torch.Tensor]) -> None:
    """Give every other tensor over these views' memory a copy of it, as if the memory had been left to it.

    So what a user has set aside of a weight, as with `old = weight.data`, is not overwritten.
    """
    storages = [each.untyped_storage() for each in views]
    shared = {it._cdata: it for it in storages if torch._C._storage_Use_Count(it._cdata) > _OURS}
    if not shared:
        return
    copies = {key: storage.clone() for key, storage in shared.items()}
    ours = {id(each) for view in views for each in (view, view._base)}
    for each in gc.get_objects():  # a storage does not know its tensors
        if type(each) not in (torch.Tensor, torch.nn.Parameter) or id(each) in ours:
            continue
        if torch._C._has_storage(each) and (key := torch._C._storage_id(each)) in copies:
            place = each.storage_offset(), each.shape, each.stride()
            each._earlier = shared[key]  # a NumPy view of the tensor goes on using that
            each.data = each.new_empty(0).set_(copies[key], *place)
