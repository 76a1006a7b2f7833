from hypothesis import given
from hypothesis import strategies as st

from cudabind._debug.races.ranges import Ranges

BOUND = st.integers(0, 12)


@given(st.lists(st.tuples(BOUND, BOUND, st.booleans()), max_size=12), BOUND, BOUND)
def test_ranges_hold_what_a_list_of_bytes_would(puts, start, end):
    ranges, plain = Ranges(), [None] * 12
    for number, (first, last, clearing) in enumerate(puts):
        ranges.put(first, last, value := None if clearing else number)
        plain[first:last] = [value] * max(last - first, 0)
    assert {value for *_, value in ranges.over(start, end)} == set(plain[start:end]) - {None}
    spread = [(at, value) for first, last, value in ranges for at in range(first, last)]
    assert spread == [(at, value) for at, value in enumerate(plain) if value is not None]
