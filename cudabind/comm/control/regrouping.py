"""Makes new communicators from the ranks of one: split, and shrink.

The ranks agree by control messages, and then join afresh. NCCL's own split and shrink would need the
parent to be idle and free of errors, which it is not once a peer has died.
"""

import operator
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from cudabind._engine import waits
from cudabind.comm import dispatch
from cudabind.comm.calls import Call
from cudabind.comm.ranks import as_rank, describe_ranks, name_ranks
from cudabind.comm.transport import GONE, LEFT, SILENT, STATUS_QUERY_SECONDS, Transport
from cudabind.errors import Aborted, Closed, Error, Timeout

_SILENCE_SECONDS = 5.0  # after which a rank counts as lost
_TEARDOWN_SECONDS = 5.0


def _refuse_plain(parent: Transport, what: str) -> None:
    if parent.settings.plain:
        raise ValueError(
            f"{what} needs cudabind on every rank, and this communicator is plain. Make a new one from a new "
            "Comm.unique_id instead."
        )


def split(parent: Transport, color: int | None, key: int, timeout: float) -> Transport | None:
    choice = None if color is None else operator.index(color), operator.index(key)
    _refuse_plain(parent, "split")
    dispatch.refuse_group("split")
    left, call = waits.countdown(timeout), Call(parent, "split", parent.stream)
    call.timeout = timeout

    def check(waited: float, missing: list[int]) -> None:
        parent.check(call.label, 0)
        if not left():
            parent.time_out(call.label, timeout)

    with parent.issue_lock:
        dispatch.submit(call)  # it moves nothing, but is numbered and compared like any other
        try:
            parent.calling = True
            parent.post(0, f"choice in {call.topic}", choice)
            if parent.rank == 0:
                choices = parent.take(range(parent.size), f"choice in {call.topic}", check)
                for rank, members in _members_by_rank(choices).items():
                    parent.post(rank, f"members in {call.topic}", members)
            # This rank may close next, with nothing else to wait for.
            waits.wait(parent.flush, None, lambda waited: check(waited, []) if waited else None, call.label)
            if color is None:
                return None
            [members] = parent.take([0], f"members in {call.topic}", check).values()
            unique_id = _share_id(parent, members, call.topic, check)
        except BaseException as error:
            parent.abort_after(call.label, error)
            raise
        finally:
            parent.calling = False
    return parent.join_new(unique_id, members.index(parent.rank), len(members), timeout, left())


def _members_by_rank(choices: dict[int, tuple[int | None, int]]) -> dict[int, list[int]]:
    """For each rank with a color, the ranks of that color in their new order."""
    by_color: dict[int, list[int]] = {}
    for rank, (color, _) in sorted(choices.items(), key=lambda item: (item[1][1], item[0])):
        if color is not None:
            by_color.setdefault(color, []).append(rank)
    return {rank: members for members in by_color.values() for rank in members}


def shrink(parent: Transport, exclude: Iterable[int] | None, timeout: float) -> Transport:
    excluded = None if exclude is None else {as_rank(rank, parent.size, "excluded rank") for rank in exclude}
    if excluded and parent.rank in excluded:
        raise ValueError(f"rank {parent.rank} cannot exclude itself: only the ranks that stay call shrink")
    _refuse_plain(parent, "shrink")
    dispatch.refuse_group("shrink")
    with parent.issue_lock:
        # Joining allocates, which would wait for the parent's kernels.
        with suppress(Error):
            parent.drain()
        left = waits.countdown(timeout)
        if parent.failed:
            parent.wait_for_teardown(min(left(), _TEARDOWN_SECONDS))
        if excluded is None:
            statuses = parent.query_statuses(min(left() / 2, _SILENCE_SECONDS))
            excluded = {rank for rank, status in statuses.items() if status in (GONE, SILENT, LEFT)}
            if 2 * len(excluded) + (0 in excluded) > parent.size:
                raise Aborted(
                    f"shrink on rank {parent.rank} finds {name_ranks(excluded)} of {parent.size} lost, and "
                    "the job may have gone on there. To go on here, name them in exclude."
                )
        members = [rank for rank in range(parent.size) if rank not in excluded]
        label = f"shrink without {name_ranks(excluded) if excluded else 'any rank'}"

        def check(waited: float, missing: list[int]) -> None:
            if parent.leaving:
                raise Closed(f"the communicator was closed during {label}")
            if not left():
                statuses = parent.query_statuses(STATUS_QUERY_SECONDS)
                others = describe_ranks({rank: statuses[rank] for rank in statuses.keys() - excluded})
                raise Timeout(f"{label} on rank {parent.rank} did not finish in {timeout:g} s. {others}")

        try:
            parent.latest, parent.calling = label, True
            unique_id = _share_id(parent, members, f"shrink without {sorted(excluded)}", check)
        finally:
            parent.calling = False
    return parent.join_new(unique_id, members.index(parent.rank), len(members), timeout, left())


def _share_id(
    parent: Transport, members: list[int], topic: str, check: Callable[[float, list[int]], None]
) -> bytes:
    """The first member makes the id once all are there, since NCCL cannot take an unused one back."""
    leader, take = members[0], partial(parent.take, check=check)
    ready, reply = f"ready for {topic}", os.urandom(8).hex()  # so that no earlier attempt's id is taken
    try:
        parent.post(leader, ready, reply)
        if parent.rank == leader:
            replies, unique_id = take(members, ready), parent.new_id().hex()
            for rank in members:
                parent.post(rank, replies[rank], unique_id)
        return bytes.fromhex(take([leader], reply)[leader])
    except BaseException as error:
        parent.post(leader, ready, None)
        if isinstance(error, Timeout):
            parent.flush(STATUS_QUERY_SECONDS)
        raise
