"""Work on views with gaps, and on chosen rows, races only where it shares an element."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import cudabind as cb

SHAPE = (4, 6)
PARTS = arrays.basic_indices(SHAPE) | st.lists(st.integers(0, 3), unique=True)


def write(stream, buffer, part):
    if isinstance(part, list):
        stream.copy_rows(buffer, stream.device.zeros((len(part), SHAPE[1]), "int32", stream), part)
    else:
        stream.fill(buffer[part], 1)


@given(earlier=st.lists(PARTS, min_size=1, max_size=3), later=PARTS, captured=st.booleans())
def test_a_race_is_found_exactly_where_numpy_finds_a_shared_element(
    device, stream, other, earlier, later, captured
):
    buffer, written = device.empty(SHAPE, "int32"), np.zeros(SHAPE, bool)
    stream.copy_rows(buffer[:0], buffer[:0])  # which loads the kernels
    with stream.capture() if captured else nullcontext() as graph:
        for part in earlier:
            write(stream, buffer, part)
            written[part] = True
    if captured:
        stream.replay(graph)
    with pytest.raises(cb.RaceError) if written[later].any() else nullcontext():
        write(other, buffer, later)
    device.synchronize()


def test_rows_on_the_device_count_as_the_whole_array(device, stream, other):
    buffer = device.empty(SHAPE, "int32")
    stream.copy_rows(buffer, device.zeros((1, 6), "int32", stream), stream.upload([0]))
    with pytest.raises(cb.RaceError, match="copy rows"):
        other.fill(buffer[3], 0)


def test_the_error_counts_only_the_shared_bytes(device, stream, other):
    buffer = device.empty((4, 4), "float32")
    stream.fill(buffer[:, :3], 0)
    with pytest.raises(cb.RaceError, match="share 16 bytes"):
        other.fill(buffer[:, 2:], 0)
