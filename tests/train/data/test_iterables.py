import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from queue import SimpleQueue

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from support.feeding import assert_same_batches, downloaded
from support.running import GLANCE, PATIENCE


def through(stream, source, **settings):
    with train.Prefetcher(source, stream, **settings) as batches:
        return downloaded(stream, batches)


@pytest.mark.parametrize("pack", [tuple, list])
def test_ready_batches_arrive_with_a_short_and_an_empty_one(stream, pack):
    random = np.random.default_rng(0)
    expected = [(random.random((rows, 40_000)), np.arange(rows)) for rows in (4, 4, 0, 1)]
    given = [pack([x if len(x) == 4 else np.asfortranarray(x), y.astype(">i8")]) for x, y in expected]
    assert_same_batches(through(stream, iter(given)), expected)


def test_a_generator_may_reuse_its_array(stream):
    def loader():
        array = np.zeros(2)
        for _ in range(9):
            yield array
            array += 1

    assert [x[0] for (x,) in through(stream, loader())] == list(range(9))
    assert [x[0] for (x,) in through(stream, loader(), position=7)] == [7, 8]


def test_an_empty_iterable_gives_no_batches(stream):
    assert through(stream, []) == []


def test_a_later_batch_may_be_larger(stream):
    given = [np.ones(2), np.ones(3)]
    assert [len(x) for (x,) in through(stream, given)] == [2, 3]
    assert [len(x) for (x,) in through(stream, train.IterableSource(given, 3))] == [2, 3]


@pytest.mark.parametrize(
    ("second", "error", "cause"),
    [
        ((np.ones((2, 3)), np.ones(2, "int8")), TypeError, r"dtype changes: batch 1\[1\] is int8"),
        ((np.ones((2, 3)), [1, 2]), TypeError, "one dtype in every batch"),
        ((np.ones((2, 3)),), ValueError, "batch 1 has the fields .* put the batch in a dict"),
        (None, ValueError, "batch 1 has the fields"),
        ((None, ["a", "b"]), ValueError, "batch 1 has no fields that are arrays"),
    ],
)
def test_a_batch_that_changes_is_named_after_the_good_ones(stream, second, error, cause):
    with train.Prefetcher([(np.ones((2, 3)), np.ones(2)), second], stream) as batches:
        assert (stream.download(next(batches)[0]) == 1).all()
        with pytest.raises(error, match=cause):
            next(batches)


def test_a_generator_cannot_go_back(stream):
    with train.Prefetcher((np.ones(1) for _ in range(3)), stream) as batches:
        next(batches)
        batches.seek(0)
        with pytest.raises(ValueError, match="a generator can be read only once"):
            next(batches)


def test_a_generator_cannot_go_on_after_its_exception(stream):
    with train.Prefetcher((np.ones(1) * (1 / (1 - n)) for n in range(3)), stream) as batches:
        with pytest.raises(ZeroDivisionError):
            list(batches)
        batches.seek(2)
        with pytest.raises(ValueError, match="generator cannot go on"):
            next(batches)


class Loader:
    """As a DataLoader with a DistributedSampler."""

    def __init__(self, claimed=2):
        self.sampler, self.claimed = self, claimed

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.claimed

    def __iter__(self):
        return (np.array([10 * self.epoch + step]) for step in range(2))


def test_epochs_run_on_and_the_sampler_is_told(stream):
    with train.Prefetcher(train.IterableSource(Loader(), epochs=None), stream, position=3) as batches:
        epochs = [[stream.download(x).item() for (x,) in batches.epoch()] for _ in range(3)]
    assert epochs == [[11], [20, 21], [30, 31]]
    assert len(through(stream, train.IterableSource(Loader(), epochs=3))) == 6


def test_epochs_need_a_true_length(stream):
    for claimed in (1, 3):
        with pytest.raises(ValueError, match=f"epoch 0 does not have the {claimed} batches"):
            through(stream, train.IterableSource(Loader(claimed), epochs=2))
    with pytest.raises(TypeError, match="needs an iterable with len"):
        train.IterableSource(iter([]), epochs=2)


def test_a_second_epoch_of_a_single_pass_is_an_error(stream):
    with train.Prefetcher([np.ones(1)], stream) as batches:
        assert len(list(batches.epoch())) == 1
        with pytest.raises(ValueError, match="epochs=None"):
            list(batches.epoch())


def test_a_second_plain_loop_is_an_error_where_the_iterable_would_have_repeated(stream):
    with train.Prefetcher([np.ones(1)], stream) as batches:
        assert len(list(batches)) == 1
        with pytest.raises(ValueError, match="epochs=None"):
            list(batches)
        batches.seek(0)
        assert len(list(batches)) == 1
    with train.Prefetcher(iter([np.ones(1)]), stream) as batches:
        assert [len(list(batches)) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    "numbers", [[1, 0], [True, False], list(np.arange(2)), list(np.arange(2) > 0), [1j, 0]]
)
def test_a_list_of_numbers_is_one_field(stream, numbers):
    assert_same_batches(through(stream, [numbers]), [[np.array(numbers)]])


def test_scalars_of_several_dtypes_keep_them(stream):
    source = train.DatasetSource([[np.float32(0.5), np.int64(7)]], 1, epochs=1)
    assert_same_batches(through(stream, source), [(np.float32([0.5]), np.int64([7]))])


def test_batches_can_be_taken_in_groups(stream):
    with train.Prefetcher([np.ones(1)] * 5, stream) as batches:
        assert [len(list(itertools.islice(batches, 2))) for _ in range(4)] == [2, 2, 1, 0]


def test_a_look_at_one_batch_does_not_hide_that_epochs_are_empty(stream):
    with train.Prefetcher([np.ones(1)] * 5, stream) as batches:
        next(iter(batches))
        assert [sum(1 for _ in batches) for _ in range(2)] == [4, 0]
        with pytest.raises(ValueError, match="no epoch is left"):
            iter(batches)


def test_a_generator_does_not_outlive_the_timeout_of_a_loader_inside_it(stream):
    def wrapped():
        yield np.ones(1)
        raise RuntimeError("DataLoader timed out after 2 seconds")

    with train.Prefetcher(wrapped(), stream) as batches:
        with pytest.raises(RuntimeError, match="timed out"):
            list(batches)
        batches.seek(2)
        with pytest.raises(ValueError, match="cannot go on after an exception"):
            next(batches)


@pytest.mark.parametrize("failed", [False, True])
def test_closing_does_not_wait_for_the_iterable_to_shut_down(stream, failed):
    """As a DataLoader does for its stuck workers."""
    fetched, released, ended_on = threading.Event(), threading.Event(), SimpleQueue()

    def loader():
        try:
            yield np.ones(1)
            fetched.set()
            yield np.ones((1, 1) if failed else 1)
        finally:
            ended_on.put(threading.current_thread())
            released.wait(PATIENCE)

    with train.Prefetcher(loader(), stream, 2) as batches:
        assert fetched.wait(PATIENCE)
        batches._open().join(GLANCE)  # a thread that left at the failure would be gone by now
    released.set()
    assert ended_on.get(timeout=PATIENCE) is not threading.current_thread()


def test_draws_differ_by_pass_epoch_and_rank_and_repeat_for_a_seed(stream):
    def crops(**settings):
        images = [np.arange(256, dtype="uint8").reshape(1, 16, 16).repeat(20, 0)]
        source = train.IterableSource(images, **settings)
        return [x.tobytes() for (x,) in through(stream, source, transform=train.Transform(crop=1))]

    assert crops() != crops()
    assert crops(seed=1) == crops(seed=1)
    assert len({*crops(seed=1, epochs=2, size=2), *crops(seed=1, epochs=2, rank=1, size=2)}) == 4


def test_a_new_pass_waits_for_one_that_was_left_inside_the_same_iterator(stream):
    entered, released, began = threading.Event(), threading.Event(), []

    class Persistent:
        def __iter__(self):
            began.append(released.is_set())
            self.step = 0
            return self

        def __next__(self):
            if self.step == 1:
                entered.set()
                released.wait(PATIENCE)
            if self.step == 4:
                raise StopIteration
            self.step += 1
            return np.array([self.step])

    loader = Persistent()
    with train.Prefetcher(loader, stream) as left, ThreadPoolExecutor(1) as pool:
        assert entered.wait(PATIENCE)
        second = pool.submit(train.IterableSource, loader)
        assert not wait([second], GLANCE).done
        released.set()
        source = second.result(PATIENCE)
        with pytest.raises(cb.Closed, match="taken over"):
            list(left)
        assert [x.item() for (x,) in through(stream, source)] == [1, 2, 3, 4]
    assert began == [False, True]


class Faulty(Loader):
    """The last batch of each epoch raises. As a generator it cannot go on, and as a map it can."""

    def __init__(self, kind):
        super().__init__(3)
        self.kind, self.refusals = kind, 0

    def __iter__(self):
        if self.refusals:
            self.refusals -= 1
            raise OSError("cannot fork")
        return map(self.batch, range(3)) if self.kind == "map" else (self.batch(step) for step in range(3))

    def batch(self, step):
        return np.array([10 * self.epoch + step + 0 // (2 - step)])


@pytest.mark.parametrize("kind", ["map", "generator"])
def test_a_bad_batch_can_be_skipped_into_the_next_epoch(stream, kind):
    with train.Prefetcher(train.IterableSource(Faulty(kind), epochs=2), stream) as batches:
        with pytest.raises(ZeroDivisionError):
            list(batches)
        batches.seek(batches.position + 1)
        assert stream.download(*next(batches)) == 10


def test_an_exception_before_the_position_is_raised_and_can_be_passed(stream):
    with train.Prefetcher(map(np.ones, [4, -1, 3, 2, 1]), stream, position=3) as batches:
        with pytest.raises(ValueError, match=r"(?s)negative.*skipping batch 1 .*seek the same position"):
            next(batches)
        batches.seek(3)
        assert [len(x) for (x,) in batches] == [2, 1]


def test_an_iterator_that_died_of_its_exception_has_no_clean_end(stream):
    dying = map(np.ones, (1 // (1 - n) for n in range(9)))
    with train.Prefetcher(dying, stream) as batches:
        with pytest.raises(ZeroDivisionError):
            list(batches)
        batches.seek(2)
        with pytest.raises(ValueError, match="ended after its exception at batch 1"):
            next(batches)
        batches.seek(2)
        assert next(batches, None) is None


def test_a_generator_method_starts_over_after_a_passing_failure(stream):
    class Flaky:
        failures = 1

        def __iter__(self):
            for step in range(4):
                if step == 2 and self.failures:
                    self.failures -= 1
                    raise OSError("try again")
                yield np.array([step])

    with train.Prefetcher(Flaky(), stream) as batches:
        with pytest.raises(OSError, match="try again"):
            list(batches)
        batches.seek(3)
        assert [x.item() for (x,) in downloaded(stream, batches)] == [3]


@pytest.mark.parametrize("position", [0, 1, 2, 5])
def test_an_iterator_that_rewinds_at_its_end_has_epochs(stream, position):
    class Rewinding:
        count = 0

        def __len__(self):
            return 2

        def __iter__(self):
            return self

        def __next__(self):
            self.count += 1
            if self.count % 3 == 0:
                raise StopIteration
            return np.array([self.count])

    got = through(stream, train.IterableSource(Rewinding(), epochs=3), position=position)
    assert [x.item() for (x,) in got] == [1, 2, 4, 5, 7, 8][position:]


def test_a_pass_that_failed_to_start_is_started_again(stream):
    source = train.IterableSource(loader := Faulty("map"), epochs=None)
    loader.refusals = 1
    with train.Prefetcher(source, stream, position=10) as batches:
        with pytest.raises(OSError, match="cannot fork"):
            next(batches)
        batches.seek(10)
        assert stream.download(*next(batches)) == 31


def test_a_stuck_pass_does_not_hold_up_one_with_an_iterator_of_its_own(stream):
    entered, released = threading.Event(), threading.Event()

    class Sticking:
        def __iter__(self):
            yield np.ones(1)
            if not entered.is_set():
                entered.set()
                released.wait(PATIENCE)

    with train.Prefetcher(loader := Sticking(), stream), ThreadPoolExecutor(1) as pool:
        assert entered.wait(PATIENCE)
        try:
            assert len(pool.submit(through, stream, loader).result(PATIENCE / 4)) == 1
        finally:
            released.set()
