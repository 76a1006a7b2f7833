import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cudabind import train
from cudabind.train.data.transform import INPUTS
from support.feeding import downloaded

OUTPUTS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def transformed(stream, arrays, transform, batch_size=None, epochs=1, **order):
    source = train.ArraySource(arrays, batch_size or len(arrays), epochs=epochs, **order)
    with train.Prefetcher(source, stream, transform=transform) as batches:
        fields = [np.concatenate(field) for field in zip(*downloaded(stream, batches), strict=True)]
    return fields if isinstance(arrays, tuple) else fields[0]


@given(
    height=st.integers(1, 40),
    width=st.sampled_from([1, 5, 33, 41]),
    channels=st.sampled_from([1, 3, 4]),
    margins=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    kinds=st.tuples(st.sampled_from(["one", "channel", "image"]), st.sampled_from(["scale", "std", "image"])),
    layouts=st.tuples(*[st.sampled_from(["HWC", "CHW"])] * 2),
    switches=st.tuples(st.booleans(), st.booleans()),
)
def test_each_image_is_a_crop_of_caffes_formula(
    stream, height, width, channels, margins, kinds, layouts, switches
):
    random, (training, mirror) = np.random.default_rng(0), switches
    images = random.integers(0, 256, (3, height + margins[0], width + margins[1], channels), "uint8")
    mean = random.uniform(0, 255, {"one": (), "channel": channels, "image": images.shape[1:]}[kinds[0]])
    std = random.uniform(30, 90, {"scale": (), "std": channels, "image": images.shape[1:]}[kinds[1]])
    planar = layouts[0] == "CHW"
    transform = train.Transform(
        crop=(height, width),
        mirror=mirror,
        mean=mean.transpose(2, 0, 1) if planar and kinds[0] == "image" else mean,
        training=training,
        layout=layouts[0],
        out_layout=layouts[1],
        scale=1 / std if kinds[1] == "scale" else None,
        std={"scale": None, "std": std, "image": std.transpose(2, 0, 1) if planar and std.ndim == 3 else std}[
            kinds[1]
        ],
    )
    results = transformed(stream, images.transpose(0, 3, 1, 2) if planar else images, transform, 2)
    results = results.transpose(0, 2, 3, 1) if layouts[1] == "CHW" else results
    assert results.shape == (3, height, width, channels)
    tops, lefts = (range(margin + 1) if training else [margin // 2] for margin in margins)
    for result, whole in zip(results, (images - mean) / std, strict=True):
        crops = [whole[top : top + height, left : left + width] for top in tops for left in lefts]
        crops += [crop[:, ::-1] for crop in crops if training and mirror]
        assert any(np.allclose(result, crop, 1e-5, 1e-5) for crop in crops)


@pytest.mark.parametrize("source", INPUTS)
@pytest.mark.parametrize("result", OUTPUTS)
def test_every_dtype_is_rounded_to_the_nearest(stream, source, result):
    values = (
        np.arange(2**16, dtype="uint16").view(source if source != "float32" else "float16").astype(source)
    )
    got = transformed(stream, values.reshape(4, -1), train.Transform(mean=0.3, scale=1.7, dtype=result))
    with np.errstate(all="ignore"):
        expected = ((values.astype("float32") - np.float32(0.3)) * np.float32(1.7)).astype(OUTPUTS[result])
    assert (got.dtype, got.shape) == (expected.dtype, (4, len(values) // 4))
    np.testing.assert_array_equal(got.ravel().astype("float32"), expected.astype("float32"))


def draws(stream, rows, **order):
    """For each row, its crop's top and left, and whether it was flipped."""
    images = np.broadcast_to(np.arange(5 * 8, dtype="uint8").reshape(5, 8), (rows, 5, 8))
    line = transformed(stream, images, train.Transform(crop=(2, 2), mirror=True), **order)[:, 0, 0].astype(
        int
    )
    return np.stack([*divmod(line.min(axis=1), 8), line[:, 0] > line[:, 1]], axis=1)


def test_crops_and_flips_are_uniform_and_independent(stream):
    counts, _ = np.histogramdd(draws(stream, 5600, batch_size=700), [range(5), range(8), range(3)])
    assert counts.sum() == 5600
    assert stats.chisquare(counts.ravel()).pvalue > 1e-3


def test_draws_differ_by_seed_rank_and_epoch_and_are_those_of_the_combined_batch(stream):
    combined = draws(stream, 40, batch_size=8, epochs=2)
    ranks = [draws(stream, 40, batch_size=4, epochs=2, rank=rank, size=2) for rank in (0, 1)]
    assert (np.stack(ranks, axis=1).reshape(80, 3) == combined).all()
    assert (ranks[0] != ranks[1]).any()
    assert (combined[:40] != combined[40:]).any()
    assert (combined[:40] != draws(stream, 40, batch_size=8, seed=1)).any()


def test_both_back_ends_draw_alike_and_as_saved_positions_rely_on(stream):
    assert draws(stream, 4, seed=5).tolist() == [[1, 3, 0], [2, 4, 1], [0, 5, 1], [2, 4, 1]]


@pytest.mark.only("cuda")
def test_a_batch_may_have_more_rows_than_a_grid(stream):
    rows = np.arange(70_000, dtype="float32").reshape(-1, 1)
    assert (transformed(stream, rows, train.Transform(scale=2)) == 2 * rows).all()


def test_fields_of_one_size_get_the_same_crop_and_others_none(stream):
    images, labels = np.random.default_rng(0).integers(0, 256, (9, 8, 8), "uint8"), np.arange(9)
    crop = train.Transform(crop=4, mirror=True)
    x, y, masks = transformed(stream, (images, labels, images.astype("int16")), [crop, None, crop], 4)
    assert x.shape == (9, 1, 4, 4)
    assert (x == masks).all()
    assert (y == labels).all()


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"crop": 7}, ValueError, "crop of 7 x 7 is larger than the images of 6 x 8 with 3 channel"),
        ({"crop": 4, "layout": "CHW"}, ValueError, "larger than the images of 8 x 3 .* read as CHW"),
        ({"crop": 0}, ValueError, "crop must be a positive"),
        ({"mean": [1, 2]}, ValueError, r"mean of shape \(2,\) does not fit"),
        ({"mean": np.ones((3, 6, 8))}, ValueError, "mean of shape"),
        ({"mean": np.nan}, ValueError, "finite"),
        ({"std": [1, 0, 1]}, ValueError, "positive"),
        ({"std": 2, "scale": 2}, ValueError, "not both"),
        ({"dtype": "int8"}, TypeError, "gives one of"),
        ({"layout": "NHWC"}, ValueError, "layout must be"),
    ],
)
def test_bad_settings_are_refused(stream, settings, error, cause):
    with pytest.raises(error, match=cause):
        transformed(stream, np.ones((2, 6, 8, 3), "uint8"), train.Transform(**settings))


def test_fields_that_are_no_images_are_refused(stream):
    for array, transform, error, cause in [
        (np.ones((2, 784), "uint8"), train.Transform(mirror=True), ValueError, "flat rows"),
        (np.ones((2, 3, 32, 32), "uint8"), train.Transform(), ValueError, 'give layout="CHW"'),
        (np.ones(2, "uint8"), train.Transform(), ValueError, r"not rows of \(\)"),
        (np.ones((2, 4, 4)), train.Transform(), TypeError, "not float64"),
        (np.ones((2, 4), "uint8"), [None, None], ValueError, "2 transforms for 1 fields"),
        (np.ones((2, 4), "uint8"), np.negative, TypeError, "must be a train.Transform"),
    ]:
        with pytest.raises(error, match=cause):
            transformed(stream, array, transform)
