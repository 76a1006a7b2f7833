"""`copy_many`, against a loop over NumPy arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb
from support.layouts import DIRECTIONS, PLACES, Placed, bytes_in, noise, put, repeater

SIZES = [0, 1, 15, 16, 130, 4096, 4097, 16385, 70_001, 600_000, 1_200_000]


@given(
    st.lists(st.tuples(st.sampled_from(DIRECTIONS), st.sampled_from(SIZES), st.integers(0, 9)), max_size=6)
)
def test_pairs_of_any_sizes_go_in_any_directions(stream, kinds):
    sides = []
    for (to, of), size, margin in kinds:
        for seed in range(6 if size < 100_000 else 2):
            cuts = [(margin + seed, 2 if margin == 9 else 1)]
            sides.append(
                (
                    Placed(stream, to, (size,), "uint8", cuts=cuts),
                    Placed(stream, of, (size,), "uint8", seed=seed + 1),
                )
            )
    stream.copy_many((dst.view, src.view) for dst, src in sides)
    for dst, src in sides:
        dst.model[...] = src.model
        assert dst.is_as_its_model()


@given(st.lists(st.tuples(st.sampled_from(DIRECTIONS), st.integers(0, 30), st.integers(0, 30)), max_size=25))
def test_pairs_that_depend_on_each_other_keep_their_order(stream, moves):
    models = {place: noise((16 * 31 + 8,), "uint8", seed) for seed, place in enumerate(PLACES)}
    wholes = {place: put(stream, place, model) for place, model in models.items()}
    pairs = []
    for (to, of), first, second in moves:
        if to != of or abs(first - second) > 1:
            dst, src = slice(16 * first, 16 * first + 24), slice(16 * second, 16 * second + 24)
            pairs.append((wholes[to][dst], wholes[of][src]))
            models[to][dst] = models[of][src]
    stream.copy_many(pairs)
    for place in PLACES:
        assert bytes_in(stream, wholes[place]) == models[place].tobytes()


def test_a_state_dict_larger_than_the_ring_goes_up_and_down(device, stream, limit):
    device.trim()
    limit(256 << 10)
    arrays = [noise((1 + 37 * n % 900, 3), ("float32", ">i2")[n % 50 == 0], n) for n in range(300)]
    buffers = [device.empty(it.shape, it.dtype.newbyteorder("="), stream) for it in arrays]
    stream.copy_many(zip(buffers, arrays, strict=True))
    back = [np.zeros_like(it) for it in arrays]
    stream.copy_many(zip(back, buffers, strict=True))
    assert [it.tobytes() for it in back] == [it.tobytes() for it in arrays]


def test_a_bad_pair_is_named_and_none_is_copied(device, stream):
    dst, src = device.zeros(4, "int32", stream), stream.upload(np.ones(4, "int32"))
    for bad, error, cause in [
        ((dst, src[1:]), ValueError, "size mismatch"),
        ((dst, np.ones(4)), TypeError, "dtype mismatch"),
        ((src[1:], src[:-1]), ValueError, "overlap"),
        ((np.ones(4), np.ones(4)), TypeError, "needs a Buffer"),
        (dst, TypeError, "takes pairs"),
    ]:
        with pytest.raises(error, match=f"(?s){cause}.*pair 1 of"):
            stream.copy_many([(dst, src), bad])
    with pytest.raises(cb.CaptureError, match="pageable"), stream.capture():
        stream.copy_many([(dst, src), (src, np.ones(4, "int32"))])
    assert not stream.download(dst).any()


@pytest.mark.parametrize("way", ["graph", "sequence"])
def test_many_pairs_are_repeated_and_kept_alive(device, stream, way):
    src, ends = device.empty(5 << 20, "uint8", stream), [0, 3, 100, 5000, 5001, 90_000, 200_000, 5 << 20]
    dst = device.pinned(5 << 20, "uint8")

    def work():
        spans = list(map(slice, ends, ends[1:]))
        stops = [device.empty(span.stop - span.start, "uint8", stream) for span in spans]
        stream.copy_many(zip(stops, [src[span] for span in spans], strict=True))
        stream.copy_many(zip([dst[span] for span in spans], stops, strict=True))

    repeat = repeater(way, stream, work)
    for seed in (1, 2):
        stream.copy(src, values := noise((5 << 20,), "uint8", seed))
        repeat()
        assert bytes_in(stream, dst) == values.tobytes()
