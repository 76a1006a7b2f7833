"""Where a rank's batches go on, if the snapshot is from another number of ranks."""

from collections.abc import Sequence

from cudabind.train.snapshots.file import RankState


def position_among(
    size: int, saved: Sequence[RankState], batch_size: int | None, batches_per_epoch: int | None
) -> int | None:
    """The batch in which the ranks together reach the first row that they have not had.

    With the same combined batch that is exact. Otherwise part of one step's rows come again.
    """
    positions = [own.position for own in saved if own.position is not None]
    if not positions:
        return None
    if max(positions) - min(positions) > 1:
        raise ValueError(
            f"its ranks are at batches {positions}, which no other number of ranks can go on from"
        )
    old_size, old_epoch = saved[0].batch_size, saved[0].batches_per_epoch
    if not (batch_size and old_size):
        return min(positions)
    if not (batches_per_epoch and old_epoch):
        return sum(positions) * old_size // (size * batch_size)
    epoch, step = divmod(min(positions), old_epoch)
    return epoch * batches_per_epoch + step * len(saved) * old_size // (size * batch_size)
