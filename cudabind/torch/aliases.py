"""Keeps what a user has set aside of a weight, as with `old = weight.data`, from being overwritten."""

import gc
from collections.abc import Sequence

import torch

_OURS = 3  # references to a storage: a view of the flat buffer, its base, and the one that asks


def move_aliases_away(views: Sequence[torch.Tensor]) -> None:
    """Give every other tensor over these views' memory a copy of it, as if the memory had been left to it."""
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
