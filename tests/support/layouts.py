"""Arrays in any layout and any kind of memory, each beside a NumPy model of all the memory around it."""

import math

import numpy as np
from hypothesis import strategies as st

import cudabind as cb

DTYPES = st.sampled_from(["uint8", "int16", "float32", "int64", "complex128", "S3"])
PLACES = ("device", "pinned", "pageable")
DIRECTIONS = [(dst, src) for dst in PLACES for src in PLACES if (dst, src) != ("pageable", "pageable")]


def noise(shape, dtype, seed=0):
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), dtype).reshape(shape).copy()


def put(stream, place, array):
    if place == "device":
        return stream.upload(array)
    if place == "pageable":
        return array.copy()
    pinned = stream.device.pinned(array.shape, array.dtype)
    pinned.numpy()[...] = array
    return pinned


def bytes_in(stream, array):
    stream.synchronize()
    return (array if isinstance(array, np.ndarray) else stream.download(array)).tobytes()


class Placed:
    """`view` has this shape. Its axes lie in memory in `order`, each with a margin and a step."""

    def __init__(self, stream, place, shape, dtype, order=None, cuts=None, seed=0):
        order = list(range(len(shape)) if order is None else order)
        cuts = cuts or [(0, 1)] * len(shape)
        outer = [abs(step) * extent + margin for extent, (margin, step) in zip(shape, cuts, strict=True)]
        index = [
            slice(margin, None, step) if step > 0 else slice(-1 - margin, None, step) for margin, step in cuts
        ]
        self._stream, self._model = stream, noise([outer[axis] for axis in order], dtype, seed)
        self._whole = put(stream, place, self._model)
        self.view, self.model = (
            whole.transpose(np.argsort(order).tolist())[(*index, ...)] for whole in (self._whole, self._model)
        )
        assert self.view.shape == tuple(shape)

    def is_as_its_model(self):
        return bytes_in(self._stream, self._whole) == self._model.tobytes()


def draw_placed(data, stream, place, shape, dtype, seed=0):
    cut = st.just((0, 1)) | st.tuples(st.integers(0, 3), st.sampled_from([1, 1, 2, -1]))
    axes = range(len(shape))
    order = data.draw(st.just(axes) | st.permutations(axes))
    return Placed(stream, place, shape, dtype, order, [data.draw(cut) for _ in shape], seed)


def shapes(least_axes=0):
    """Some with long runs, and some with two axes that are long enough for tiles."""
    small = st.lists(st.integers(1, 4), min_size=least_axes, max_size=3)
    ends = st.sampled_from([[], [], [0], [67], [300], [1100], [4500], [13, 70], [65, 33]])
    return st.tuples(small, ends).map(lambda parts: (*parts[0], *parts[1]))


def repeater(way, stream, work):
    """Calls `work`, and gives a function that repeats it as a graph or as a sequence."""
    work()
    if way == "sequence":
        return cb.PreparedSequence(work).enqueue
    with stream.capture() as graph:
        work()
    return lambda: stream.replay(graph)
