from support.running import ROOT, output_of, start_python


def test_ctrl_c_ends_every_kind_of_wait(device):
    with start_python(ROOT / "tests/programs/interrupted.py", device) as process:
        ended = output_of(process).split()
    assert ended == ["collective", "workers", "stream", "event", "device", "download", "prefetcher"]
