"""A prefetcher reads an array only after the work that was queued to write it."""

import threading

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.data.sources.sharding import Shard, Sharder
from support.running import GLANCE


@pytest.fixture
def later(gate):
    """Opens the gate once a reader that does not wait would have read."""
    timer = threading.Timer(4 * GLANCE, gate.open)
    yield timer.start
    timer.join()


def zeros(device, width):
    pinned = device.pinned((4, width), "int32")
    (array := pinned.numpy())[:] = 0
    return pinned, array


def values(stream, batches):
    return {value for (x,) in batches for value in np.unique(stream.download(x)).tolist()}


@pytest.mark.parametrize(
    ("width", "in_place", "sharded"),
    [(1, False, False), (1 << 15, False, False), (64, True, False), (1, False, True)],
)
def test_the_first_batch_has_what_a_queued_copy_writes(device, stream, gate, later, width, in_place, sharded):
    (pinned, array), sevens = zeros(device, width), stream.upload(np.full((4, width), 7, "int32"))
    source = train.ArraySource(array, 2, epochs=1)
    train.Prefetcher(source, stream, in_place=in_place).close()  # loads the kernels
    gate.stall(stream)
    stream.copy(pinned, sevens)
    later()
    source = Shard(Sharder(source, [0], 2), 0) if sharded else source
    with train.Prefetcher(source, stream, in_place=in_place) as batches:
        assert values(stream, batches) == {7}


def test_so_has_the_first_after_a_seek(device, stream, gate, later):
    (pinned, array), sevens = zeros(device, 1), stream.upload(np.full((4, 1), 7, "int32"))
    with train.Prefetcher(train.ArraySource(array, 2, epochs=1), stream) as batches:
        assert values(stream, batches) == {0}
        gate.stall(stream)
        stream.copy(pinned, sevens)
        later()
        batches.seek(0)
        assert values(stream, batches) == {7}


def test_the_wait_has_the_timeout_and_is_only_for_the_sources_own_memory(device, stream, gate):
    (pinned, array), sevens = zeros(device, 1), stream.upload(np.full((2, 1), 7, "int32"))
    gate.stall(stream)
    stream.copy(pinned[2:], sevens)
    train.Prefetcher(train.ArraySource(array[:2], 2), stream).close()
    with pytest.raises(cb.Timeout):
        train.Prefetcher(train.ArraySource(array, 2), stream, timeout=GLANCE)
