"""How long a step is taken to be, and how many are queued."""

import threading
from unittest import mock

import pytest

from cudabind import train
from cudabind.train.solver import stopping
from support.sharing import SGD, Layered, resident


def test_one_odd_step_does_not_change_the_pace(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stopping, "time", mock.Mock(monotonic=lambda: now[0]))
    pace, seen = stopping.Pace(mock.Mock(depth=8, enqueued=0)), []
    for gap in (9, 9, 60, 0.5, 0.5, 0.5, 0.5, 0, 0.5, 0.5, 60, 0.5):
        now[0] += gap
        pace.hold_back(None)
        seen.append(pace.seconds)
    assert seen == [0, 0, 1, 1, 1, *[0.5] * 7]


def test_the_pace_is_known_in_a_loop_of_single_steps(team, monkeypatch):
    """On a made-up clock, which moves while the caller waits for its step."""
    clock = threading.local()
    monkeypatch.setattr(stopping, "time", mock.Mock(monotonic=lambda: clock.now))

    def work(worker):
        clock.now, stream, seen = 0.0, worker.stream, []
        with train.Solver(Layered(stream), resident(stream), SGD, stream=stream, comm=worker.comm) as solver:
            for _ in range(9):
                solver.step()
                solver.read_loss()
                clock.now += 1.5
                seen.append(solver._stop_requests.pace.seconds)
        return seen

    assert train.run_workers(team(2), work) == [[0, 0, 1, *[1.5] * 6]] * 2


def test_slow_steps_are_not_queued_deep(monkeypatch):
    class Device:
        """Takes so long a step, by a clock of its own."""

        depth, enqueued, now = 8, 0, 0.0

        def wait_for(self, iteration, timeout):
            self.now = max(self.now, (iteration + 1) * self.seconds)

    for seconds, most in ((1.0, 2.01), (0.05, 0.41)):
        device = Device()
        device.seconds = seconds
        monkeypatch.setattr(stopping, "time", type("Clock", (), {"monotonic": lambda it=device: it.now}))
        pace = stopping.Pace(device)
        for device.enqueued in range(100):
            pace.hold_back(None)
            if device.now:  # a stop's deadline counts on it, once the device has been waited for
                assert pace.seconds == pytest.approx(seconds) or seconds < 0.25
            device.wait_for(device.enqueued - device.depth, None)
            assert (device.enqueued + 1) * seconds - device.now <= most
        assert device.now >= 90 * seconds
