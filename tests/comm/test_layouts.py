"""Collectives on views, with another layout on each rank, and on bools and complex numbers."""

import numpy as np
import pytest

import cudabind as cb
from support.layouts import Placed, bytes_in

SIZE = 2
LAYOUTS = [{"order": (1, 0)}, {"cuts": [(1, -1), (2, 2)]}, {}]


def values(rank, shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape) * (rank + 1) + rank


def placed(stream, rank, shape, layout):
    it = Placed(stream, "device", shape, "float32", **LAYOUTS[(rank + layout) % len(LAYOUTS)])
    it.model[...] = values(rank, shape)
    stream.copy(it.view, it.model)
    return it


def expected(name, rank, shape):
    """Of two ranks, whose root is 0."""
    each = [values(other, shape) for other in range(SIZE)]
    halves = [np.split(it, SIZE) for it in each]
    return {
        "all_reduce": sum(each),
        "reduce": None if rank else sum(each),
        "broadcast": each[0],
        "all_gather": np.concatenate(each),
        "gather": None if rank else np.concatenate(each),
        "reduce_scatter": sum(it[rank] for it in halves),
        "scatter": halves[0][rank],
        "all_to_all": np.concatenate([it[rank] for it in halves]),
    }[name]


def test_every_collective_takes_any_layouts(crew):
    def work(me):
        comm, stream, shape = me.join(), me.stream(), (4, 15)
        rows = {"all_gather": 8, "gather": 8, "reduce_scatter": 2, "scatter": 2}
        for name in ("all_reduce", "reduce", "broadcast", "all_to_all", *rows):
            for layout in range(len(LAYOUTS)):
                for in_place in (False, True)[: 1 if name in rows else 2]:
                    src = placed(stream, me.rank, shape, layout)
                    dst = src if in_place else placed(stream, me.rank, (rows.get(name, 4), 15), 2 * layout)
                    getattr(comm, name)(src.view, out=None if in_place else dst.view, stream=stream)
                    if (result := expected(name, me.rank, shape)) is not None:
                        dst.model[...] = result
                    assert src.is_as_its_model(), name
                    assert dst.is_as_its_model(), name

    crew(SIZE, work)


def test_a_group_trades_columns_of_one_array_and_reads_them_at_its_end(crew):
    def work(me):
        comm, stream, peer = me.join(), me.stream(), 1 - me.rank
        grid = stream.upload(values(me.rank, (5, 4)))
        with comm.group():
            comm.send(grid[:, 1], peer, stream=stream)
            comm.receive(grid[:, 0], peer, stream=stream)
            stream.fill(grid[0], me.rank + 50)
        assert stream.download(grid)[:, 0].tolist() == [peer + 50, *values(peer, (5, 4))[1:, 1]]

        def overlapping():
            comm.send(grid[:, :2], peer, stream=stream)
            comm.receive(grid[:, 1:3], peer, stream=stream)

        with pytest.raises(ValueError, match="overlap in memory"), comm.group():
            overlapping()

    crew(SIZE, work)


def test_a_collective_on_a_view_is_repeated(crew):
    def work(me):
        comm, stream = me.join(), me.stream()
        grid = stream.upload(np.ones((3, 4), "float32"))
        cb.PreparedSequence(lambda: comm.all_reduce(grid[:, ::2], stream=stream)).enqueue()
        if comm.capturable:
            with stream.capture() as graph:
                comm.all_reduce(grid[:, ::2], stream=stream)
            stream.replay(graph)
        assert stream.download(grid).tolist() == [[8 if comm.capturable else 4, 1] * 2] * 3

    crew(SIZE, work)


def test_bools_and_complex_numbers_are_reduced(crew):
    def work(me):
        comm, stream = me.join(), me.stream()
        flags = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
        for op, reference in {"sum": np.any, "max": np.any, "prod": np.all, "min": np.all}.items():
            comm.all_reduce(buffer := stream.upload(flags[me.rank]), op, stream=stream)
            assert bytes_in(stream, buffer) == reference(flags, axis=0).tobytes()
        for dtype in ("complex64", "complex128"):
            numbers = (np.arange(16) * (1 + 2j) - 3j).astype(dtype).reshape(2, 2, 4)
            for op, scale, factor in [("sum", None, 1), ("avg", None, 0.5), ("sum", 4, 4)]:
                buffer, part = stream.upload(numbers[me.rank]), me.device.empty(4, dtype, stream)
                comm.reduce_scatter(buffer, op, out=part, scale=scale, stream=stream)
                comm.all_reduce(buffer.T, op, scale=scale, stream=stream)
                np.testing.assert_array_equal(stream.download(buffer), factor * numbers.sum(0))
                np.testing.assert_array_equal(stream.download(part), factor * numbers.sum(0)[me.rank])
        with pytest.raises(ValueError, match='takes op "sum" or "avg"'):
            comm.all_reduce(buffer, "max", stream=stream)
        with pytest.raises(ValueError, match="no average"):
            comm.all_reduce(stream.upload(flags), "avg", stream=stream)

    crew(SIZE, work)


def test_views_that_overlap_must_be_in_place(crew):
    def work(me):
        comm, stream = me.join(), me.stream()
        grid, own = stream.upload(values(me.rank, (4, 4))), np.s_[:, 2 * me.rank : 2 * me.rank + 2]
        with pytest.raises(ValueError, match="not in place"):
            comm.all_gather(grid[own], out=grid, stream=stream)
        with pytest.raises(ValueError, match="overlaps its buffer in part"):
            comm.all_reduce(grid, out=grid.T, stream=stream)
        comm.all_gather(grid[own].T, out=grid.T, stream=stream)
        columns = [values(rank, (4, 4))[:, 2 * rank : 2 * rank + 2] for rank in range(SIZE)]
        np.testing.assert_array_equal(stream.download(grid), np.hstack(columns))

    crew(SIZE, work)
