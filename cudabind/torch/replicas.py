"""What several ranks must know of a module."""

from collections.abc import Mapping

import torch

from cudabind.train.settings import settings_of

_TORCHS_OWN = frozenset(vars(torch.nn.Module())) - {"training"}


def require_replicable(modules: Mapping[str, torch.nn.Module], ranks: int) -> None:
    for name, each in modules.items() if ranks > 1 else ():
        # Without a process group of torch's it is a plain batch norm, and says nothing.
        if isinstance(each, torch.nn.SyncBatchNorm) and not _has_peers(each):
            raise ValueError(
                f"{name or 'the module'} is a SyncBatchNorm, which cannot synchronise over cudabind's "
                f"{ranks} ranks: use BatchNorm, which works on each rank's own rows, or a norm without "
                "batch statistics"
            )
        if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag) and _rescales(each):
            raise ValueError(
                f"{name or 'the module'} has a max_norm, so each rank would rescale the rows that it looks "
                "up and drift from the others: call `renorm_` on its weight in every rank's callback instead"
            )


def _has_peers(norm: torch.nn.SyncBatchNorm) -> bool:
    distributed = torch.distributed
    return bool(distributed.is_initialized() and distributed.get_world_size(norm.process_group) > 1)


def _rescales(embedding: torch.nn.Module) -> bool:
    return embedding.max_norm is not None and bool(embedding.weight.requires_grad)


def settings_of_modules(modules: Mapping[str, torch.nn.Module], loss: object) -> dict[str, object]:
    settings = settings_of({"loss": loss} | dict(modules), _TORCHS_OWN)
    for prefix, module in modules.items():
        start = f"{prefix}." if prefix else ""
        for name, each in module._parameters.items():
            settings[f"{start}{name}.requires_grad"] = each is not None and each.requires_grad
        for name, each in vars(module).items():
            if isinstance(each, torch.Tensor):
                settings[start + name] = settings[start + name], each._version
    return settings
