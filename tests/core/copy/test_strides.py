"""Views in any layout, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import cudabind as cb
from cudabind.core.copy import strided
from support.internals import backend_of
from support.kernels import AXPY
from support.layouts import DIRECTIONS, DTYPES, Placed, bytes_in, draw_placed, noise, put, repeater, shapes
from support.running import PATIENCE


@given(data=st.data())
def test_views_follow_numpy(stream, data):
    model = noise((4, 5, 6), "int16")
    view = stream.upload(model)
    for _ in range(2):
        order = data.draw(st.permutations(range(model.ndim)))
        model, view = model.transpose(order), view.transpose(order)
        index = data.draw(arrays.basic_indices(model.shape, allow_newaxis=True))
        model, view = np.asarray(model[index]), view[index]
    assert (view.shape, view.contiguous, view.nbytes) == (model.shape, model.flags.c_contiguous, model.nbytes)
    assert view.contiguous or view.strides == model.strides
    np.testing.assert_array_equal(stream.download(view), model, strict=True)
    np.testing.assert_array_equal(stream.download(view.T.view(dtype="uint16")), model.T.view("uint16"))


@pytest.mark.parametrize(("to", "of"), DIRECTIONS)
@given(data=st.data(), shape=shapes(), dtype=DTYPES)
def test_a_copy_between_any_layouts_changes_only_its_elements(stream, to, of, data, shape, dtype):
    other = data.draw(st.just(shape) | st.permutations(shape).map(tuple))
    dst, src = draw_placed(data, stream, to, shape, dtype), draw_placed(data, stream, of, other, dtype, 1)
    stream.copy(dst.view, src.view)
    dst.model[...] = src.model.reshape(shape)
    assert dst.is_as_its_model()
    assert src.is_as_its_model()


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64", "complex128"])
@pytest.mark.parametrize(("to", "of"), [("device", "device"), ("pinned", "device"), ("device", "pinned")])
def test_a_batch_of_matrices_is_transposed(stream, to, of, dtype):
    dst = Placed(stream, to, (3, 129, 200), dtype)
    src = Placed(stream, of, (3, 129, 200), dtype, order=(0, 2, 1), seed=1)
    stream.copy(dst.view, src.view)
    dst.model[...] = src.model
    assert dst.is_as_its_model()


def test_more_axes_than_the_kernel_takes(stream):
    model = noise((2,) * 11, "int32")
    np.testing.assert_array_equal(stream.download(stream.upload(model).T), model.T)


@pytest.mark.parametrize("batches", [True, False], ids=["the batch call", "without it"])
@pytest.mark.parametrize(("to", "of"), [("pinned", "device"), ("device", "pinned")])
def test_long_runs_take_the_copy_engines(stream, monkeypatch, to, of, batches):
    monkeypatch.setattr(backend_of(stream), "batches", batches and backend_of(stream).batches)
    monkeypatch.setattr(strided, "launch_over", None)
    for shape, cuts in [((2, 2, 4 << 20), [(1, 1)] * 3), ((5, 4096), [(0, 2), (3, 1)])]:
        dst, src = Placed(stream, to, shape, "uint8", cuts=cuts), Placed(stream, of, shape, "uint8", seed=1)
        stream.copy(dst.view, src.view)
        dst.model[...] = src.model
        assert dst.is_as_its_model()


@pytest.mark.parametrize("shape", [(3, 50_000), (700, 150)], ids=["rows larger than a slot", "smaller"])
def test_a_view_far_larger_than_the_ring_is_staged(device, stream, limit, shape):
    device.trim()
    limit(64 << 10)
    dst, values = Placed(stream, "device", shape, "int16", cuts=[(1, 2), (1, 1)]), noise(shape, "int16", 1)
    stream.copy(dst.view, values)
    dst.model[...] = values
    assert dst.is_as_its_model()
    np.testing.assert_array_equal(stream.download(dst.view.T), values.T)


@pytest.mark.parametrize("place", ["device", "pinned"])
@given(data=st.data(), shape=shapes(), dtype=st.sampled_from(["uint8", "float16", "int32", "complex128"]))
def test_a_fill_changes_only_its_elements(stream, place, data, shape, dtype):
    dst = draw_placed(data, stream, place, shape, dtype)
    stream.fill(dst.view, 7)
    dst.model[...] = 7
    assert dst.is_as_its_model()


@pytest.mark.parametrize("place", ["device", "pinned"])
def test_a_broadcast_view_is_read_and_filled_but_not_copied_to(device, stream, place):
    row = put(stream, place, values := noise((300,), "float32"))
    rows = device.wrap_pointer(row.ptr, (5, 300), "float32", row, strides=(0, 4))
    assert bytes_in(stream, rows) == np.tile(values, 5).tobytes()
    assert bytes_in(stream, rows.T) == np.repeat(values, 5).tobytes()
    windows = device.wrap_pointer(row.ptr, (5, 4), "float32", row, strides=(4, 4))
    for view in (rows, windows):
        for source in (np.zeros(view.shape, "float32"), device.empty(view.shape, "float32")):
            with pytest.raises(ValueError, match="make elements share memory"):
                stream.copy(view, source)
    with pytest.raises(ValueError, match="make elements share memory"):
        stream.copy(np.lib.stride_tricks.as_strided(np.zeros(1, "float32"), (300,), (0,)), row)
    stream.fill(rows, 2)
    assert (stream.download(row) == 2).all()


def test_columns_of_one_array_are_copied_unless_they_share_elements(stream):
    model = noise((6, 6), "int32")
    buffer = stream.upload(model)
    stream.copy(buffer[:, ::2], buffer[:, 1::2])
    model[:, ::2] = model[:, 1::2]
    for dst, src in [(buffer, buffer.T), (buffer[:, :3], buffer[:, 2:5])]:
        with pytest.raises(ValueError, match="overlap"):
            stream.copy(dst, src)
    np.testing.assert_array_equal(stream.download(buffer), model)


def test_what_needs_contiguous_memory_refuses_a_view(device, stream):
    square = device.zeros((4, 4), "float32", stream)
    with cb.Blas(stream) as blas, cb.Random(stream, 0) as random:
        for refused in (
            lambda: stream.launch(AXPY, 1, 32, square[:, :2], square[:2], 1.0, 8),
            lambda: blas.gemm(square.T, square, device.empty((4, 4), "float32")),
            lambda: random.uniform(square[::2]),
            lambda: square.T.view(16),
            lambda: square[:, 0].view(dtype="uint8"),
            lambda: device.register(np.zeros((4, 4))[:, :2]),
        ):
            with pytest.raises(ValueError, match="C-contiguous"):
                refused()


@pytest.mark.parametrize("index", [[0], np.array([0]), True, (0, [1])])
def test_an_index_that_would_need_a_copy_is_refused(device, index):
    with pytest.raises(TypeError, match="copy_rows"):
        device.empty((2, 2), "uint8")[index]


def test_views_are_exported_and_wrapped_with_their_strides(device, stream):
    dst = Placed(stream, "pinned", (3, 4, 5), "float32", order=(2, 0, 1), cuts=[(1, 2), (0, 1), (2, 1)])
    for array in (np.from_dlpack(dst.view), dst.view.numpy(), np.asarray(memoryview(dst.view))):
        assert (array.strides, array.tobytes()) == (dst.model.strides, dst.model.tobytes())
        again = device.wrap(array, stream)
        assert (again.ptr, again.strides) == (dst.view.ptr, dst.view.strides)
    assert dst.view[::-1].numpy().tobytes() == dst.model[::-1].tobytes()
    with pytest.raises(BufferError, match="strides"):
        np.from_dlpack(dst.view[::-1])


def test_a_source_is_read_after_queued_work_on_a_reversed_view(device, stream, gate):
    pinned, values = put(stream, "pinned", np.zeros(8, "int32")), stream.upload(np.arange(4, dtype="int32"))
    array = pinned.numpy()
    stream.copy(pinned[::2], values)  # which loads the kernel
    gate.stall(stream)
    stream.copy(pinned[::-2], values)
    with pytest.raises(cb.Timeout):
        stream.upload(array[1:2], timeout=0.01)
    gate.open()
    assert stream.download(stream.upload(array[1:2]), PATIENCE) == 3


@pytest.mark.parametrize("way", ["graph", "sequence"])
def test_strided_work_is_repeated(device, stream, way):
    src, turned = device.empty((40, 2048), "float32", stream), device.empty((2048, 40), "float32", stream)
    columns = device.pinned((40, 1024), "float32")

    def work():
        stream.fill(src[:, 1::4], 5)
        stream.copy(turned, src.T)
        stream.copy(columns, src[:, 512:1536])

    repeat = repeater(way, stream, work)
    for seed in (1, 2):
        stream.copy(src, values := noise((40, 2048), "float32", seed))
        repeat()
        values[:, 1::4] = 5
        assert bytes_in(stream, turned) == values.T.tobytes()
        assert bytes_in(stream, columns) == values[:, 512:1536].tobytes()


def test_a_buffer_without_axes_has_no_rows_to_list(device):
    assert [row.shape for row in device.empty((2, 3), "uint8").T] == [(2,)] * 3
    with pytest.raises(TypeError, match="0-d"):
        list(device.empty((), "uint8"))
