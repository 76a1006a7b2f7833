import os

import pytest

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture(autouse=True)
def _needs_a_gpu(device):
    if device.kind != "cuda":
        pytest.exit("these tests need --device=cuda", pytest.ExitCode.USAGE_ERROR)


@pytest.fixture
def theirs(request):
    """An instance of the adapter that the test names."""
    import numba.cuda

    yield request.param()
    numba.cuda.current_context().deallocations.clear()
