"""What several ranks must know of a module."""

from collections.abc import Mapping

import torch

from cudabind.train.settings import settings_of

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_TORCHS_OWN = frozenset(vars(torch.nn.Module())) - {"training"}


def require_synchronised(modules: Mapping[str, torch.nn.Module], ranks: int) -> None:
    """Without a process group of torch's, SyncBatchNorm is a plain batch norm and says nothing."""
    for name, each in modules.items():
        if isinstance(each, torch.nn.SyncBatchNorm) and ranks > 1 and not _has_peers(each):
            raise ValueError(
                f"{name or 'the module'} is a SyncBatchNorm, which cannot synchronise over cudabind's "
                f"{ranks} ranks: use BatchNorm, which works on each rank's own rows, or a norm without "
                "batch statistics"
            )


def _has_peers(norm: torch.nn.SyncBatchNorm) -> bool:
    distributed = torch.distributed
    return bool(distributed.is_initialized() and distributed.get_world_size(norm.process_group) > 1)


def settings_of_modules(modules: Mapping[str, torch.nn.Module], loss: object) -> dict[str, object]:
    settings = settings_of({"loss": loss} | dict(modules), _TORCHS_OWN)
    for prefix, module in modules.items():
        start, attributes = f"{prefix}." if prefix else "", vars(module)
        settings[f"{start}hooks"] = [list(attributes[each]) for each in _HOOKS]
        for name, each in module._parameters.items():
            settings[f"{start}{name}.requires_grad"] = each is not None and each.requires_grad
        for name, each in attributes.items():
            if isinstance(each, torch.Tensor):
                settings[start + name] = id(each), each._version
    return settings
