"""Trains a torch module with `train.Solver`. This is the only part of cudabind that imports torch.

The examples assume `import torch`, `import cudabind as cb`, `from cudabind import train` and
`from cudabind.torch import TorchModel, TorchOptimizer, state_dict`.
"""

from cudabind.errors import Unavailable

try:
    import torch  # noqa: F401
except ImportError as error:
    raise Unavailable("cudabind.torch needs torch: install cudabind's torch extra") from error

from cudabind.torch.model import TorchModel
from cudabind.torch.optimizer import TorchOptimizer
from cudabind.torch.snapshots import state_dict

__all__ = ["TorchModel", "TorchOptimizer", "state_dict"]
