import os

import pytest

from support.timing import Scoreboard

# The driver's default, as users have it. The suite raises it for the sake of its stalled streams.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"

SCOREBOARD = Scoreboard()


def pytest_addoption(parser):
    parser.addoption("--plot", metavar="FILE", help="where to draw bandwidth by size")
    parser.addoption("--mnist", metavar="DIR", help="MNIST's IDX files, for the exchanges' accuracy")


def pytest_terminal_summary(terminalreporter):
    for title, lines in (("figures", SCOREBOARD.figures), ("ratios", SCOREBOARD.verdicts)):
        terminalreporter.section(title)
        terminalreporter.write_line("\n".join(lines))


@pytest.fixture(autouse=True)
def _no_leaks(device):
    """Replaces the suite's leak check, whose counting would be timed too."""
    if device.kind != "cuda":
        pytest.exit("the benchmarks need --device=cuda", pytest.ExitCode.USAGE_ERROR)


@pytest.fixture
def score():
    return SCOREBOARD
