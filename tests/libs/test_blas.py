import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@pytest.fixture
def blas(stream):
    with cb.Blas(stream) as blas:
        yield blas


def relative_error(result, reference):
    return np.linalg.norm(result.astype("float64") - reference) / max(np.linalg.norm(reference), 1)


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "tolerance"),
    [
        ("float32", "float32", 2e-6),
        ("float16", "float16", 1e-3),
        ("float16", "float32", 2e-6),
        (BFLOAT16, BFLOAT16, 8e-3),
        (BFLOAT16, "float32", 2e-6),
    ],
    ids=str,
)
@given(
    extents=st.tuples(*[st.sampled_from([1, 3, 8, 65, 0])] * 3),
    flips=st.tuples(st.booleans(), st.booleans()),
    alpha=st.sampled_from([1, -0.5]),
    beta=st.sampled_from([0, 1, 0.25]),
)
def test_gemm_matches_float64(stream, blas, dtype, out_dtype, tolerance, extents, flips, alpha, beta):
    m, n, k = extents
    random = np.random.default_rng(extents)
    a, b = random.normal(size=(m, k)).astype(dtype), random.normal(size=(k, n)).astype(dtype)
    old = random.normal(size=(m, n)).astype(out_dtype)
    expected = alpha * a.astype("float64") @ b.astype("float64") + beta * old.astype("float64")
    out = stream.upload(old if beta else np.full_like(old, np.nan))
    stored = [stream.upload(each.T if flip else each) for each, flip in zip((a, b), flips, strict=True)]
    blas.gemm(*stored, out, transpose_a=flips[0], transpose_b=flips[1], alpha=alpha, beta=beta)
    assert relative_error(stream.download(out), expected) < tolerance


def test_gemm_takes_views_at_any_row(device, stream, blas):
    rows = np.random.default_rng(0).random((12, 3)).astype("float16")
    buffer = stream.upload(rows)
    blas.gemm(buffer[1:3], buffer[3:6], buffer[7:9])
    assert relative_error(stream.download(buffer[7:9]), rows[1:3].astype("float64") @ rows[3:6]) < 1e-3


@pytest.mark.only("cuda")
def test_tf32_is_used_only_when_asked_for(device, stream):
    a = np.random.default_rng(0).normal(size=(256, 256)).astype("float32")
    errors, out = [], device.empty(a.shape, a.dtype)
    for tf32 in (True, False):
        with cb.Blas(stream, tf32=tf32) as blas:
            blas.gemm(stream.upload(a), stream.upload(a), out)
        errors.append(relative_error(stream.download(out), a.astype("float64") @ a))
    assert errors[1] < 2e-6 < errors[0] < 2e-3


def test_a_captured_gemm_outlives_its_handle_and_operands(device, stream):
    out = device.zeros((3, 3), "float32")
    with (
        cb.Blas(stream) as blas,
        stream.upload(np.full((3, 3), 2, "float32")) as a,
        stream.capture() as graph,
    ):
        blas.gemm(a, a, out, beta=1)
    device.trim()
    stream.replay(graph)
    stream.replay(graph)
    assert (stream.download(out) == 24).all()


def test_a_stalled_gemm_keeps_its_operands(device, stream, blas, gate):
    a, out = stream.upload(np.full((4, 4), 2, "float32")), device.empty((4, 4), "float32")
    blas.gemm(a, a, out)  # so that cuBLAS has loaded its kernel
    stream.synchronize()
    held = device.memory().device_bytes
    gate.stall(stream)
    blas.gemm(a, a, out, beta=1)
    a.close()
    blas.close()
    assert device.memory().device_bytes == held
    gate.open()
    assert (stream.download(out) == 32).all()


def test_bad_products_are_refused(device, blas):
    a, b, out = (device.empty(shape, "float32") for shape in [(2, 3), (3, 3), (2, 3)])
    with pytest.raises(ValueError, match=r"size mismatch.*\(3, 2\) by \(3, 3\)"):
        blas.gemm(a, b, out, transpose_a=True)
    with pytest.raises(TypeError, match="dtype mismatch.*float32 by float16"):
        blas.gemm(a, device.empty((3, 3), "float16"), out)
    with pytest.raises(ValueError, match="must be a matrix"):
        blas.gemm(a[0], b, out)
    with pytest.raises(ValueError, match="overlaps"):
        blas.gemm(a, b, a)
    blas.close()
    with pytest.raises(cb.Closed, match="Blas"):
        blas.gemm(a, b, out)
