import pytest

import cudabind as cb


def cycle(workspace, *sizes):
    with workspace:
        for nbytes in sizes:
            workspace.empty(nbytes, "uint8")
    return workspace.stats()


@pytest.mark.parametrize(
    ("settings", "demands", "sizes"),
    [
        ({}, [2560, 9000], [3328, 3328]),
        ({"overallocate": 0}, [2560, 100], [2560, 2560]),
        ({"overallocate": 1, "learn_cycles": 3}, [256, 1024, 512, 9000], [0, 0, 2048, 2048]),
        ({"learn_cycles": 0}, [512], [0]),
        ({"nbytes": 1024}, [9000], [1024]),
        ({"nbytes": 4096, "learn_cycles": 1, "overallocate": 0}, [512], [512]),
        ({"min_bytes": 4096}, [256], [4096]),
        ({"max_bytes": 1000}, [5000], [1000]),
        ({"overallocate": 0}, [0, 512], [0, 512]),
        (
            {"nbytes": 512, "overflow": "regrow", "overallocate": 0.5},
            [512, 1024, 1536, 2048],
            [512, 1536, 1536, 3072],
        ),
        ({"overflow": "regrow", "max_bytes": 2048, "overallocate": 0}, [256, 9000, 9000], [256, 2048, 2048]),
        ({"overflow": "fail", "overallocate": 0}, [512, 512], [512, 512]),
    ],
    ids=str,
)
def test_the_size_after_each_cycle(device, settings, demands, sizes):
    workspace = cb.Workspace(device, **settings)
    assert [cycle(workspace, demand).nbytes for demand in demands] == sizes
    assert device.memory().device_bytes == sizes[-1]


def test_a_cycle_that_raised_is_not_learned_from(device):
    workspace = cb.Workspace(device, overallocate=0)
    with pytest.raises(ValueError, match="negative"):
        cycle(workspace, 9000, -1)
    assert workspace.stats().learning
    assert cycle(workspace, 256, 512).nbytes == 768


@pytest.mark.parametrize("memory", ["device", "pinned", "mirrored"])
@pytest.mark.parametrize("ring", [1, 3])
def test_after_learning_a_cycle_allocates_nothing(device, stream, ledger, memory, ring):
    workspace = cb.Workspace(device, memory=memory, ring=ring)

    def step():
        with workspace:
            for nbytes in (1, 1000, 100_000):
                stream.fill(workspace.empty(nbytes, "uint8"), 1)
                if memory == "mirrored":
                    stream.fill(workspace.pinned(2 * nbytes, "uint8"), 1)
        device.trim()  # so that no cache can hide an allocation
        return len(ledger.calls("allocate") + ledger.calls("allocate_pinned"))

    learned = step()
    assert learned
    assert [step() for _ in range(7)] == [learned] * 7


def test_a_full_workspace_can_refuse(device):
    with cb.Workspace(device, 1024, overflow="fail") as workspace:
        workspace.empty(700, "uint8")
        with pytest.raises(cb.OutOfMemory, match="300 bytes were asked for.*taken 768 of its 1,024"):
            workspace.empty(300, "uint8")
        assert workspace.empty(256, "uint8").nbytes == 256


def test_a_size_that_does_not_fit_is_cut_to_the_peak_or_tried_again(device, limit):
    limit(110 << 10)
    assert cycle(cb.Workspace(device, memory="pinned"), 96 << 10).nbytes == 96 << 10
    workspace = cb.Workspace(device, memory="pinned", ring=2, overflow="fail")
    with pytest.raises(cb.OutOfMemory):
        cycle(workspace, 96 << 10)
    limit(1 << 20)
    assert cycle(workspace, 96 << 10).nbytes == 96 << 10


def test_the_statistics(device):
    workspace = cb.Workspace(device, 1024, memory="mirrored", ring=2)
    cycle(workspace, 5000)
    cycle(workspace, 100)
    with workspace:
        workspace.empty(300, "uint8"), workspace.empty(600, "uint8"), workspace.pinned(1, "uint8")
        assert workspace.stats() == cb.WorkspaceStats(
            nbytes=1024,
            arena_bytes=4096,
            device_offset=512,
            host_offset=256,
            cycle_bytes=1280,
            last_cycle_bytes=256,
            peak_cycle_bytes=5120,
            spills=2,
            spilled_bytes=5600,
            live_spilled_bytes=600,
            cycles=3,
            laps=1,
            learning=False,
        )
    assert workspace.stats().live_spilled_bytes == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"nbytes": -1}, "nbytes must be at least 0"),
        ({"nbytes": 9, "max_bytes": 8}, "max_bytes"),
        ({"overallocate": float("nan")}, "overallocate"),
        ({"overflow": "wrap"}, "overflow must be"),
        ({"memory": "managed"}, "memory must be"),
        ({"ring": 0}, "ring must be at least 1"),
        ({"ring": 2, "keep": 2}, "needs ring=3"),
        ({"path": "x"}, 'go with memory="file"'),
        ({"memory": "file", "existing": True}, "needs its path"),
        ({"memory": "file", "path": "x", "ring": 2, "keep": 1}, "give nbytes"),
        ({"timeout": -1}, "timeout"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(device, settings, cause):
    with pytest.raises(ValueError, match=cause):
        cb.Workspace(device, **settings)
