"""Mappings, objects and changing shapes, from sources through a prefetcher."""

from collections import UserDict
from itertools import permutations

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from support.ledger import live_bytes


def on_host(stream, batch):
    if isinstance(batch, dict):
        return {key: on_host(stream, each) for key, each in batch.items()}
    if isinstance(batch, tuple | list):
        return type(batch)(on_host(stream, each) for each in batch)
    return stream.download(batch) if isinstance(batch, cb.Buffer) else batch


def through(stream, source, **settings):
    with train.Prefetcher(source, stream, **settings) as batches:
        return [on_host(stream, batch) for batch in batches]


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        got, expected = [got[key] for key in expected], list(expected.values())
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def numbers(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(0, 200, shape).astype(dtype)


FORMS = {
    "dict": lambda n: dict([("ids", numbers(2, n)), ("mask", numbers(2, n + 1))][:: -1 if n % 2 else 1]),
    "nested": lambda n: ({"a": {"b": numbers(n, 3)}, "pair": (numbers(n), numbers(n, 1))}, numbers(n)),
    "objects": lambda n: {"x": numbers(n), "names": ["a"] * n, "step": n, "no": None, "sum": numbers()},
    "text in a tuple": lambda n: (numbers(n, 2), ["a"] * n),
    "boxes": lambda n: (numbers(n, 3), [numbers(row, 4) for row in range(n)]),
    "targets": lambda n: ([numbers(3, 5 + r) for r in range(n)], [{"box": numbers(r, 4)} for r in range(n)]),
    "list of rows": lambda n: [{"image": numbers(3, n, 4), "name": str(row)} for row in range(n)],
    "time first": lambda n: (numbers(n, 2), numbers(2 * n, 2)),
    "large": lambda n: (numbers(n), numbers(n, 20_000), numbers(n, 3), numbers(n, 70_000)),
}


@pytest.mark.checked
@pytest.mark.parametrize("form", FORMS)
def test_batches_come_as_they_were_given(stream, form):
    given = [FORMS[form](n) for n in (3, 2, 7, 1, 4, 9, 3, 3, 2)]
    assert_same(through(stream, given), given)


def test_a_data_loaders_list_becomes_a_tuple_and_any_mapping_a_dict(stream):
    x, y = numbers(2, 3), numbers(2)
    assert_same(through(stream, [[UserDict(x=x, ids=[1, 2]), y]]), [({"x": x, "ids": np.r_[1:3]}, y)])
    assert_same(through(stream, [[[x, x, x], y]]), [(x, x, x, y)])


def boxes(*counts):
    return [numbers(count, 4) for count in counts]


BY_CHANCE = {
    "stacked images": lambda counts: (numbers(len(counts), 5), boxes(*counts)),
    "boxes first": lambda counts: (boxes(*counts), numbers(len(counts))),
    "listed images": lambda counts: ([numbers(max(len(counts), 2), 5, 5) for _ in counts], boxes(*counts)),
    "records": lambda counts: [{"image": numbers(2, 5), "boxes": each} for each in boxes(*counts)],
}


@pytest.mark.parametrize("form", BY_CHANCE)
@pytest.mark.parametrize("first", [(2, 2), (2, 3), (2, 2, 2), (3, 3, 3), (1,), (2,)])
def test_a_list_of_rows_stays_one_whatever_the_lengths_in_the_first_batch(stream, form, first):
    given = [BY_CHANCE[form](counts) for counts in (first, (1, 4), (2, 2), (3,))]
    with train.Prefetcher(given, stream) as batches:
        assert batches.batch_size == len(first)
        assert_same([on_host(stream, batch) for batch in batches], given)


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize("other", [2, 5])
def test_a_tuple_of_fields_is_flattened_whatever_their_lengths(stream, rows, other):
    a, b, y = numbers(rows, 3), numbers(other, 3), numbers(rows)
    assert_same(through(stream, [((a, b), y)]), [(a, b, y)])


def test_lists_of_inputs_and_of_targets_are_flattened(stream):
    x, y = numbers(5, 3), numbers(5)
    with train.Prefetcher([([x, x], [y, y])], stream) as batches:
        assert batches.batch_size == 5
        assert_same(on_host(stream, next(batches)), (x, x, y, y))


def test_a_list_of_unlike_fields_is_flattened(stream):
    x, ids, y = numbers(2, 3), numbers(2, 3, dtype="int64"), numbers(2)
    assert_same(through(stream, [([x, ids], y)]), [(x, ids, y)])


PACKS = [lambda it: (numbers(2, 3), it), lambda it: {"it": it, "x": numbers(2, 3)}]


@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("row", [list, tuple, lambda it: {"at": it}, lambda it: {"at": it, "w": numbers(2)}])
def test_each_rows_python_numbers_come_unchanged(stream, pack, kind, row):
    def collate(samples):
        return pack(kind(map(row, samples)))

    for pairs in permutations([[[1, 2], [3, 4]], [[5], [6, 7]], [[], [8, 9]], [[], []]], 2):
        source = train.DatasetSource([*pairs[0], *pairs[1]], 2, collate=collate, epochs=1)
        assert_same(through(stream, source), list(map(collate, pairs)))


@pytest.mark.parametrize("pack", PACKS)
def test_what_a_field_holds_may_change_in_any_order(stream, pack):
    same = [None, [None, 3], [None, None], np.r_[3:5], [None, numbers(2)], boxes(2, 2), [[1], [2]]]
    for pairs in permutations([([1, 2], np.r_[1:3]), *zip(same, same, strict=True)], 2):
        assert_same(through(stream, [pack(it) for it, _ in pairs]), [pack(it) for _, it in pairs])


def test_a_flat_list_of_numbers_is_a_field_also_in_a_group(stream):
    x = numbers(3, 2)
    assert_same(through(stream, [((x, [1, 2, 3]), [0.5] * 3)] * 2), [(x, np.r_[1:4], np.full(3, 0.5))] * 2)


def test_a_change_of_dtype_is_refused_in_any_order(stream):
    for order in permutations([None, [1, 2], [0.5, 3]]):
        with pytest.raises(TypeError, match="one dtype in every batch"):
            through(stream, [(numbers(2), it) for it in order])


def test_transforms_keep_their_fields_when_an_array_is_absent(stream):
    x, transforms = numbers(2, 3), {"a": train.Transform(mean=1), "b": train.Transform(mean=2)}
    got = through(stream, [{"a": x, "b": x}, {"a": None, "b": x}, {"b": x}], transform=transforms)
    assert_same(got, [{"a": x - 1, "b": x - 2}, {"a": None, "b": x - 2}, {"b": x - 2}])


@pytest.mark.parametrize("first", [2, 3])
@pytest.mark.parametrize("collate", [lambda samples: tuple(zip(*samples, strict=True)), list])
def test_a_collate_functions_rows_keep_their_form(stream, first, collate):
    samples = [(numbers(2, 5), each) for each in boxes(2, first, 1)]
    got = through(stream, train.DatasetSource(samples, 2, collate=collate, epochs=1))
    assert_same(got, [collate(samples[:2]), collate(samples[2:])])
    without_rows = train.DatasetSource(samples, 2, collate=collate, epochs=1, rank=3, size=4)
    assert through(stream, without_rows) == [[] if collate is list else ([], [])]


def test_keys_may_come_and_go(stream):
    for given in permutations([{"a": numbers(2), "b": numbers(2)}, {"b": numbers(2)}]):
        assert_same(through(stream, list(given)), list(given))


@pytest.mark.parametrize("kind", ["dict", "npz", "pandas", "pyarrow"])
def test_columns_keep_their_names_and_dtypes(stream, tmp_path, kind):
    x, y, names = numbers(5, 3), numbers(5, dtype="int16"), list("abcde")
    data = {"x": x, "y": y, "name": names}
    if kind == "npz":
        np.savez(tmp_path / "data.npz", **data)
        with np.load(tmp_path / "data.npz") as data:
            source = train.ArraySource(data, 3, epochs=1)
    else:
        if kind != "dict":
            module = pytest.importorskip(kind)
            data = (module.DataFrame if kind == "pandas" else module.table)(data | {"x": list(x)})
            assert_same(through(stream, [data]), [{"x": x, "y": y, "name": names}])
        source = train.ArraySource(data, 3, epochs=1)
    expected = [{"x": x[rows], "y": y[rows], "name": names[rows]} for rows in (slice(3), slice(3, 5))]
    assert_same(list(source), expected)
    assert_same(through(stream, source), expected)
    assert_same(through(stream, source, in_place=True), expected)


def test_columns_of_unequal_length_are_named():
    with pytest.raises(ValueError, match=r"differ in length.*'name'"):
        train.ArraySource({"x": numbers(3), "name": ["a"]}, 2)


def test_a_datasets_text_follows_its_rows(stream):
    source = train.DatasetSource([(row, f"#{row}") for row in range(9)], 4, shuffle=True, epochs=1)
    for rows, names in through(stream, source):
        assert names == [f"#{row}" for row in rows]


def padded(samples):
    width = max(map(len, samples))
    return {"ids": np.array([it + [0] * (width - len(it)) for it in samples])}


def test_samples_of_several_shapes_need_a_collate_function(stream):
    samples = [[7] * n for n in (1, 2, 5, 3, 4)]
    with pytest.raises(ValueError, match=r"shape changes.*`collate`"):
        list(train.DatasetSource(samples, 2, epochs=1))
    expected = [padded(samples[first : first + 2]) for first in (0, 2, 4)]
    assert_same(through(stream, train.DatasetSource(samples, 2, collate=padded, epochs=1)), expected)
    second = train.DatasetSource(samples, 2, collate=padded, epochs=1, rank=1, size=2)
    assert [len(batch["ids"]) for batch in through(stream, second)] == [2, 0]


def test_a_transform_takes_images_of_any_size_by_their_key(stream):
    given = [{"y": numbers(2), "image": numbers(2, n, n + 1, 3, dtype="uint8")} for n in (5, 300, 6, 9, 5)]
    got = through(stream, given, transform={"image": train.Transform(mean=(1, 2, 3))})
    means = np.float32([1, 2, 3])
    assert_same(got, [it | {"image": (it["image"] - means).transpose(0, 3, 1, 2)} for it in given])
    with pytest.raises(ValueError, match="transform for 'photo'"):
        through(stream, given, transform={"photo": train.Transform()})
    with pytest.raises(ValueError, match="list of rows"):
        through(stream, [FORMS["targets"](2)], transform=train.Transform())


def test_slots_grow_geometrically_and_then_allocate_nothing(device, stream, ledger):
    widths = [*range(1, 301), *np.random.default_rng(0).integers(1, 301, 100)]
    with train.Prefetcher((np.full((256, n), n, "int32") for n in widths), stream) as batches:
        for number, (x,) in enumerate(batches):
            assert (stream.download(x[0]) == widths[number]).all()
            if number == 310:
                assert len(ledger.calls("allocate_pinned")) <= 4 * 11
                ledger.forget_calls()
    assert not ledger.calls("allocate") + ledger.calls("allocate_pinned")


def test_slots_grow_within_the_pinned_cap(device, stream):
    given, limit = [np.ones(n << 10, "uint8") for n in (900, *[1000] * 9, 9000, 10)], device.pinned_limit
    device.trim()
    device.pinned_limit = device.memory().locked_bytes + (5 << 20)
    try:
        with train.Prefetcher(given, stream) as batches:
            assert [len(next(batches)[0]) >> 10 for _ in range(10)] == [900, *[1000] * 9]
            with pytest.raises(cb.OutOfMemory, match="pinned_limit"):
                next(batches)
            batches.seek(11)
            assert len(next(batches)[0]) == 10 << 10
    finally:
        device.pinned_limit = limit


@pytest.mark.checked
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("way", ["thread", "no thread", "in place"])
@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:], lambda x: x.view(-1, "int32")])
def test_kept_batches_stay_valid(stream, depth, way, keep):
    source = train.ArraySource(np.arange(12, dtype="int32").repeat(4), 4, epochs=1)
    source, in_place = iter(source) if way == "thread" else source, way == "in place"
    with train.Prefetcher(source, stream, depth, in_place=in_place) as batches:
        kept = [keep(x) for (x,) in batches]
    assert [set(stream.download(x)) for x in kept] == [{number} for number in range(12)]


def test_an_export_keeps_its_batch(device, stream):
    with train.Prefetcher(train.ArraySource(np.arange(9), 1, epochs=1), stream) as batches:
        export = np.from_dlpack if device.kind == "host" else lambda x: device.wrap(Interface(x))
        kept = [export(x) for (x,) in batches]
    assert [(x if device.kind == "host" else stream.download(x))[0] for x in kept] == list(range(9))


class Interface:
    def __init__(self, buffer):
        self.buffer, self.__cuda_array_interface__ = buffer, buffer.__cuda_array_interface__
        buffer.close()


@pytest.mark.only("host")
def test_views_of_wrapped_arrays_keep_their_batch(stream):
    source = train.ArraySource(np.arange(9), 1, epochs=1)
    with train.Prefetcher(source, stream, wrap=lambda it: np.from_dlpack(it).reshape(-1, 1)) as batches:
        assert np.ravel([x.T for (x,) in batches]).tolist() == list(range(9))


@pytest.mark.checked
def test_late_work_on_a_held_batch_is_not_overtaken(device, stream, gate):
    seen = device.zeros(1, "int64")
    with train.Prefetcher(train.ArraySource(np.arange(9), 1), stream, 1) as batches:
        (first,) = next(batches)
        (second,) = next(batches)
        gate.stall(stream)
        stream.copy(seen, first)
        del first
        (third,) = next(batches)
        gate.open()
        assert [stream.download(x)[0] for x in (seen, second, third)] == [0, 1, 2]


@pytest.mark.parametrize("depth", [1, 3])
def test_a_plain_loop_reuses_its_slots_although_graphs_and_streams_use_them(device, stream, depth):
    seen, graphs = device.zeros(1, "int64"), {}
    with train.Prefetcher(train.ArraySource(np.arange(40), 1, epochs=1), stream, depth) as batches:
        before = live_bytes(device)[0]
        for number, (x,) in enumerate(batches):
            if x.ptr not in graphs:
                with stream.capture() as graphs[x.ptr]:
                    stream.copy(seen, x)
            stream.replay(graphs[x.ptr])
            stream.submit(id, x)
            assert stream.download(seen)[0] == number
        assert (len(graphs), live_bytes(device)[0]) == (depth + 1, before)


def test_kept_labels_do_not_keep_the_images(device, stream):
    source = train.ArraySource((np.ones((20, 1 << 18), "uint8"), np.arange(20)), 1, epochs=1)
    before = live_bytes(device)[0]
    with train.Prefetcher(source, stream, in_place=False) as batches:
        kept = [y for _, y in batches]
        device.synchronize()
        assert [stream.download(y)[0] for y in kept] == list(range(20))
        assert live_bytes(device)[0] - before < 6 << 18


def test_len_is_that_of_an_epoch(stream):
    given = [numbers(2)] * 5
    for source in (given, train.IterableSource(given, epochs=None), train.ArraySource(numbers(9), 2)):
        with train.Prefetcher(source, stream) as batches:
            next(batches)
            assert len(batches) == 5
    with train.Prefetcher(iter(given), stream) as batches:
        assert batches
        with pytest.raises(TypeError, match="no len"):
            len(batches)


@pytest.mark.parametrize("ready", [False, True])
def test_a_change_between_epochs_applies_from_the_first_batch(stream, ready):
    data = [np.zeros(1)] * 4
    source = train.IterableSource(data, epochs=None) if ready else train.DatasetSource(data, 2)
    with train.Prefetcher(source, stream) as batches:
        for epoch in range(5):
            assert {stream.download(x).max() for (x,) in batches.epoch()} == {epoch}
            data[:] = [np.full(1, epoch + 1.0)] * 4
