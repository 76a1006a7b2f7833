"""Where an evaluation leaves its metrics: in buffers, or in objects of their own, as torchmetrics' are."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from cudabind.core import Buffer, Stream
from cudabind.train import Mean, Sum

Gather = Callable[[object], list[Any]]  # every rank's value, of what JSON can hold


class Outputs:
    """Each metric's value and count, in memory that stays, so that a graph can write them."""

    def __init__(self, place: torch.device) -> None:
        self._new = partial(torch.empty, dtype=torch.float64, device=place)
        self._tensors: dict[str, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self.metrics: dict[str, Mean | Sum] = {}  # the same as buffers, after `wrap`

    def write(self, metrics: Mapping[str, Mean | Sum]) -> None:
        for name, metric in metrics.items():
            shape = (1,) if metric.value.numel() == 1 else metric.value.shape
            if name not in self._tensors:
                self._tensors[name] = self._new(shape), self._new(()) if isinstance(metric, Mean) else None
            value, count = self._tensors[name]
            if value.shape != shape or (count is None) != isinstance(metric, Sum):
                raise ValueError(f"the metric {name!r} must keep its kind, and its shape of {value.shape}")
            value.copy_(metric.value.reshape(shape))
            if isinstance(metric, Mean) and count is not None:
                number = metric.count
                count.copy_(number.reshape(())) if torch.is_tensor(number) else count.fill_(number)

    def wrap(self, stream: Stream) -> None:
        wrap = partial(stream.device.wrap, stream=stream)
        for name, (value, count) in self._tensors.items():
            self.metrics[name] = Sum(wrap(value)) if count is None else Mean(wrap(value), wrap(count))

    @property
    def buffers(self) -> list[Buffer]:
        return [each for metric in self.metrics.values() for each in vars(metric).values()]


def is_stateful(metric: object) -> bool:
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


class StatefulMetrics:
    """Has copies, so that workers may be given the same objects."""

    def __init__(self, metrics: Mapping[str, Any], place: torch.device) -> None:
        self._metrics = {name: copy.deepcopy(each) for name, each in metrics.items()}
        for each in self._metrics.values():
            if hasattr(each, "to"):
                each.to(place)

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def reset(self) -> None:
        for each in self._metrics.values():
            each.reset()

    def update(self, output: Any, target: Any) -> None:
        predictions = output["logits"] if isinstance(output, Mapping) and "logits" in output else output
        for each in self._metrics.values():
            each.update(predictions, target)

    def compute(self, gather: Gather | None) -> dict[str, Any]:
        """With `gather`, over all ranks. A collection's results are under "name/key"."""
        results: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            parts = metric.modules() if isinstance(metric, torch.nn.Module) else ()
            syncing = [each for each in parts if hasattr(each, "dist_sync_fn")]
            if gather is not None and not syncing:
                raise TypeError(f"the metric {name!r} is not torchmetrics', so ranks cannot combine theirs")
            for each in syncing:  # never through torch's process group, whose other ranks may not evaluate
                each.distributed_available_fn = lambda: gather is not None
                each.dist_sync_fn = lambda tensor, group=None: _from_every_rank(gather, tensor)
            try:
                value = metric.compute()
            finally:
                for each in syncing:
                    each.dist_sync_fn = each.distributed_available_fn = None
            named = (
                {f"{name}/{key}": it for key, it in value.items()}
                if isinstance(value, Mapping)
                else {name: value}
            )
            results |= {key: _plain(each) for key, each in named.items()}
        return results


def _from_every_rank(gather: Any, tensor: torch.Tensor) -> list[torch.Tensor]:
    found = gather([tensor.tolist(), tensor.shape, str(tensor.dtype).removeprefix("torch.")])
    # A rank without rows does not know the shape and dtype of a state that is a list.
    parts = [it for it in found if all(it[1])] or found
    return [
        tensor.new_tensor(values, dtype=getattr(torch, dtype)).view(shape) for values, shape, dtype in parts
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):  # such as a curve's
        return [_plain(each) for each in value]
    value = torch.as_tensor(value).detach().cpu()
    return value.double().numpy() if value.ndim else float(value)
