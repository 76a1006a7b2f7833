"""Refuses parts that cannot make a solver together."""

from cudabind.core import Stream
from cudabind.train.data.peekable import require_delivery
from cudabind.train.model import Model
from cudabind.train.optim.rules import Optimizer


def require_wired(
    model: Model, batches: object, optimizer: object, stream: object, comm: object, exchange: object
) -> None:
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a cudabind Stream, not {type(stream).__name__}")
    if not hasattr(model, "forward_backward"):
        raise TypeError(
            f"{type(model).__name__} has no forward_backward: see Model, and cudabind.torch.TorchModel."
        )
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be train.SGD, train.Adam or another rule, or for torch's a cudabind.torch."
            f"TorchOptimizer, not {optimizer if isinstance(optimizer, type) else type(optimizer)}"
        )
    if model.parameters.device is not stream.device:
        raise ValueError(
            f"device mismatch: the parameters are on {model.parameters.device}, but not {stream}"
        )
    if not model.parameters.weights.size:
        raise ValueError("the model has no weights to train")
    require_delivery(batches, stream)
    if exchange is not None and comm is None:
        raise ValueError("an exchange needs comm=")
    if exchange is not None and (isinstance(exchange, type) or not hasattr(exchange, "start")):
        raise TypeError(f"exchange must be one such as train.AverageGradients(), not {exchange!r}")
