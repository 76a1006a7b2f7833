import shutil

import pytest

from programs import process_per_rank
from support.launching import lines_of, mpirun, torchrun

pytestmark = pytest.mark.only("host")
with_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")


@pytest.mark.parametrize("launcher", [torchrun, pytest.param(mpirun, marks=with_mpirun)])
def test_a_launcher_trains_on_host_devices_as_threads_do(launcher, tmp_path):
    lines = lines_of(launcher(3), process_per_rank.__file__, "gradients", tmp_path / "run")
    assert lines == [process_per_rank.trained("gradients", tmp_path / "threads")] * 3
