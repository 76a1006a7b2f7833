"""What a snapshot records of a source, and where a rank's batches go on from that."""

from collections.abc import Sequence
from typing import Any

from cudabind.train.data.peekable import PeekableBatches
from cudabind.train.data.sources.data_loaders import fails_by_the_batch, rows_sampled, shuffles_anew
from cudabind.train.data.sources.iterables import IterableSource
from cudabind.train.data.sources.protocol import length_of
from cudabind.train.data.sources.rows import Order, Start
from cudabind.train.data.sources.same_rows import contents_of
from cudabind.train.snapshots.file import RankState
from cudabind.train.user_code import warn

_IN_ORDER = "not shuffled"


def progress_of(peekable: PeekableBatches, rank: int) -> dict[str, Any]:
    """The fields of a `RankState` that say how far its batches have got."""
    position, sharded_to = peekable.position, peekable.sharded_to
    order, iterable = peekable.order, peekable.iterable()
    data = _of_ready_batches(iterable)
    if order is not None and position is not None:
        data |= {
            "drop_last": bool(order.drop_last),
            "shards": order.size * sharded_to,
            "next": order.place_of(position * sharded_to + rank % sharded_to),  # this rank's next batch
            "start": order.start,
        }
        if iterable is None:
            data["rows"] = order.rows
            data["order"] = f"shuffled with seed {order.seed}" if order.shuffle else _IN_ORDER
        else:  # a collator may give any number of rows, so a batch does not tell how many samples it took
            data["samples_per_batch"] = order.batch_size
            if iterable._batches is not None and (rows := rows_sampled(iterable._batches, order)) is not None:
                data["sampled"] = rows
        if (source := peekable.arrays()) is not None:
            data |= contents_of(source)
    strides = {name: getattr(peekable._batches, name, None) for name in ("batch_size", "batches_per_epoch")}
    return strides | {"position": position, "data": data | {"dealt": sharded_to > 1}}


def _of_ready_batches(source: IterableSource | None) -> dict[str, Any]:
    """Only what is known for certain. An IterableSource tells its iterable's length, and a loader's order."""
    if source is None:
        return {}
    batches: Any = source._batches
    known: dict[str, Any] = {"batches": length_of(batches)}
    if fails_by_the_batch(batches):  # a DataLoader of numbered rows
        known["rows"] = length_of(batches.dataset)
        sampler = batches.sampler if batches.batch_size else None
        if shuffles_anew(batches):
            seed = f"with seed {source.seed}" if source._seeded else "without a seed"
            known["order"] = f"shuffled by a DataLoader {seed}"
        elif (kind := type(sampler).__name__) == "SequentialSampler":
            known["order"] = _IN_ORDER
        elif kind == "DistributedSampler":
            shuffled = f"shuffled by a {kind} with seed {batches.sampler.seed}"
            known["order"] = shuffled if batches.sampler.shuffle else _IN_ORDER
    return {name: value for name, value in known.items() if value is not None}


# A Sharder holds batches that were read ahead by their numbers, so a new start takes numbers beyond those.
_ROUNDS_UNUSED = 128
# "dealt" is the format's name for batches that come from a Sharder.
_CUT = "drop_last", "shards", "dealt", "samples_per_batch"


def resumed_position(
    saved: Sequence[RankState], rank: int, size: int, peekable: PeekableBatches
) -> tuple[int | None, Start | None]:
    """What to seek so that no row is lost or repeated. Raises ValueError if nothing gives that."""
    own, now = saved[rank % len(saved)], progress_of(peekable, rank)
    positions = [each.position for each in saved if each.position is not None]
    if now["position"] is None or own.position is None:
        return None, None
    old, new = own.data or {}, now["data"]
    if not any(positions) and not old.get("start"):
        return 0, None
    sizes = own.batch_size or now["batch_size"], now["batch_size"]  # not all batches tell theirs
    same_cut = (len(saved), sizes[0]) == (size, sizes[1]) and _agree(old, new, *_CUT)
    if len(saved) != size and max(positions) - min(positions) > 1:
        raise ValueError(
            f"its ranks are at batches {positions}, which no other number of ranks can go on from"
        )
    _require_same_data(old, new, len(saved), size)
    if same_cut:
        lengths = own.batches_per_epoch, now["batches_per_epoch"]
        if not _agree(old, new, "batches") or (all(lengths) and lengths[0] != lengths[1]):
            before, after = lengths if all(lengths) else (old["batches"], new["batches"])
            raise ValueError(f"its data had {before} batches, and this has {after}")
        if peekable.order is not None or not old.get("start"):
            return own.position, Start(*old["start"]) if old.get("start") else None
    if peekable.order is not None and (row := _first_unseen(saved, own, new, size, peekable.order)):
        return _position_at(*row, peekable.order, peekable.sharded_to)
    return _among_ready_batches(saved, positions, now, size, peekable.sharded_to > 1), None


def _agree(old: dict[str, Any], new: dict[str, Any], *names: str) -> bool:
    return all(old[name] == new[name] for name in names if name in old and name in new)


def _is_loader(data: dict[str, Any]) -> bool:
    return "samples_per_batch" in data


def _require_same_data(old: dict[str, Any], new: dict[str, Any], old_size: int, size: int) -> None:
    # An iterable may be one rank's share, whose length follows from the number of ranks.
    is_whole = (old.get("shards"), new.get("shards")) == (old_size, size)
    if old_size == size or is_whole or any("next" in it and not _is_loader(it) for it in (old, new)):
        for name in ("rows", "sampled"):
            if not _agree(old, new, name):
                raise ValueError(f"its data had {old[name]} rows, and this has {new[name]}")
    by_name = old.get("contents_by_name")  # if its fields had names
    if not _agree(old, new, "contents") and (by_name is None or by_name != new.get("contents_by_name")):
        columns = " or its columns" if by_name is None else ""
        raise ValueError(f"its data had other rows than this, or had them{columns} in another order")
    if not _agree(old, new, "order"):
        raise ValueError(f"its data was {old['order']}, and this is {new['order']}")


def _first_unseen(
    saved: Sequence[RankState], own: RankState, new: dict[str, Any], size: int, order: Order
) -> tuple[int, int] | None:
    """Its epoch, and its place in that epoch's order. None if the snapshot does not tell."""
    if own.data is None:
        return _from_batch_counts(saved, order, _is_loader(new)) if new["shards"] == size else None
    if "next" not in own.data:
        return None
    old_shards, shards = own.data["shards"], new["shards"]
    if (old_shards, shards) != (len(saved), size):  # the ranks do not share one source
        if (len(saved), old_shards) != (size, shards):
            if _is_loader(own.data) or _is_loader(new):  # which may be split in a way of its own
                return None
            raise ValueError(
                f"its {len(saved)} rank(s) split a source {old_shards} way(s), and these {size} split "
                f"one {shards} way(s)"
            )
        saved = [own]
    rows = [tuple(each.data["next"]) for each in saved if each.data]
    positions = [each.position or 0 for each in saved]
    # Of a Sharder's batches, the first ranks may have had one more without leaving a gap.
    in_turn = own.data["dealt"] and positions == sorted(positions, reverse=True)
    if max(positions) - min(positions) > in_turn:
        warn(f"the snapshot's ranks were at batches {positions}, so the rows of those ahead come again")
    return min(rows)


def _from_batch_counts(saved: Sequence[RankState], order: Order, is_loader: bool) -> tuple[int, int] | None:
    """For a file of version 1, which does not record rows."""
    batch_size, each_epoch = saved[0].batch_size, saved[0].batches_per_epoch
    if not (batch_size and each_epoch):
        return None
    stride = batch_size * len(saved)
    if each_epoch not in (order.rows // stride, -(-order.rows // stride)):
        if is_loader:  # whose batches need not have a row for each sample
            return None
        raise ValueError(
            f"its data had {each_epoch} batches of {stride} rows, and this has {order.rows} rows"
        )
    epoch, step = divmod(min(each.position or 0 for each in saved), each_epoch)
    return epoch, step * stride


def _position_at(epoch: int, place: int, order: Order, sharded_to: int) -> tuple[int, Start | None]:
    index = order.index_at(epoch, place)
    if not (place % order.stride or index % sharded_to):
        return index // sharded_to, None
    position = index if sharded_to == 1 else index // sharded_to + _ROUNDS_UNUSED
    return position, Start(position * sharded_to, epoch, place)


def _among_ready_batches(
    saved: Sequence[RankState], positions: list[int], now: dict[str, Any], size: int, sharded: bool
) -> int:
    """Such batches cannot be cut anew, so the old ones must end where a step of the new ones does."""
    first, batch_size, each_epoch = saved[0], now["batch_size"], now["batches_per_epoch"]
    old_size, old = first.batch_size or batch_size, first.data or {}
    if not old.get("start"):
        if not (old_size and batch_size) or old_size * len(saved) == batch_size * size:
            return min(positions)
        if each_epoch and first.batches_per_epoch:
            epoch, step = divmod(min(positions), first.batches_per_epoch)
            if not step:
                return int(epoch * each_epoch)
        # A loader's order does not depend on its batch size.
        if "order" in old and "order" in now["data"] and len(saved) == size and not (sharded or old["dealt"]):
            epoch, step = divmod(min(positions), first.batches_per_epoch or min(positions) + 1)
            if not step * old_size % batch_size and (each_epoch or not epoch):
                return int(epoch * (each_epoch or 0) + step * old_size // batch_size)
        if old_size == batch_size and (sharded or old.get("dealt")) and not sum(positions) % size:
            return sum(positions) // size
    raise ValueError(
        f"it was at batch {min(positions)}, with {old_size} rows a batch on {len(saved)} rank(s), and these "
        f"batches of {batch_size} on {size} cannot start at its first unseen row"
    )
