"""Batches and a model's buffers may be views."""

import itertools

import numpy as np
import pytest

from cudabind import train
from cudabind.train.checksums import Checksums


class Copying:
    """Its gradient is the batch."""

    replayable = True

    def __init__(self, stream):
        self.parameters = train.Parameters(stream.device, {"w": (2, 2)})
        self._loss = stream.device.zeros(1, "float32", stream)
        stream.fill(self.parameters.weights, 0)

    def forward_backward(self, stream, batch):
        stream.copy(self.parameters.grad("w"), batch[0])
        return self._loss


@pytest.mark.parametrize("graphs", [False, True])
def test_batches_that_differ_only_in_their_strides_are_told_apart(stream, graphs):
    values, model = np.array([[1, 2], [8, 16]], "float32"), Copying(stream)
    square = stream.upload(values)
    batches = itertools.cycle([(square,), (square.T,)])
    with train.Solver(model, batches, train.SGD(1.0), stream=stream, graphs=graphs) as solver:
        solver.step(20)
    np.testing.assert_array_equal(stream.download(model.parameters.weight("w")), -10 * (values + values.T))


def test_a_views_checksum_is_that_of_its_elements(stream):
    values = np.arange(24, dtype="int32").reshape(4, 6)
    views = {"view": stream.upload(values)[::-1, ::2], "copy": stream.upload(values[::-1, ::2])}
    first, second = Checksums(stream).of(views, 60)
    assert first == second


def test_ranks_settle_on_a_buffer_that_is_a_view(team):
    def work(worker):
        stream, model = worker.stream, Copying(worker.stream)
        whole = stream.upload(np.full((2, 4), worker.rank + 1, "int32"))
        model.buffers = {"columns": whole[:, ::2]}
        batches = [(stream.upload(np.ones((2, 2), "float32")),)] * 3
        with train.Solver(model, batches, train.SGD(1.0), stream=stream, comm=worker.comm) as solver:
            solver.solve()
        return stream.download(whole)[0].tolist()

    assert train.run_workers(team(2), work, timeout=60) == [[1, 1, 1, 1], [1, 2, 1, 2]]
