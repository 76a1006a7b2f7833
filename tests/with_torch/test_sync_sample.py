import pytest

from support.running import ROOT, output_of, start_python


@pytest.mark.parametrize("via", ["shared", "nccl"])
def test_the_sample_checks_the_servers_weights_and_outlives_it(device, via):
    options = "--via", via, "--device", device, "--width=64"
    with start_python(ROOT / "samples/sync_weights.py", *options) as process:
        lines = [line.split(", ") for line in output_of(process).splitlines() if line.startswith("round")]
    news = ["the server has the same weights"] * 2 + ["the server is lost", "training goes on alone"]
    assert [said[: len(start)] for (_, said), start in zip(lines, news, strict=True)] == news
    losses = [float(head.split()[-1]) for head, _ in lines]
    assert losses == sorted(losses, reverse=True)
