"""`python -m cudabind`."""

import re
import threading
from importlib import metadata

import numpy as np
import pytest
from cuda import pathfinder

import cudabind as cb
from cudabind.__main__ import main
from cudabind._debug.diagnosis import gpus, self_tests, software, two_processes
from cudabind._debug.diagnosis.report import Report
from support.empty_libraries import build, empty_driver
from support.running import GLANCE, PATIENCE, start_python

ON_HOST = [f"host:{index} {test}" for index in range(2) for test in ("copy", "kernel", "register")]
ON_HOST += ["host:0 share", "all-reduce", "two processes"]


class Lines(dict):
    """The text of each line of a report, by its name."""

    def __init__(self, output):
        found = re.findall(r"^  (ok|missing|FAILED) +(\S+(?: \S+)?)  +(.*(?:\n {10}.*)*)", output, re.M)
        super().__init__({name: f"{status}: {text}" for status, name, text in found})
        self.output = output

    def having(self, status):
        return [name for name, text in self.items() if text.startswith(status)]


def run(*args, **variables):
    with start_python(*(args or ["-m", "cudabind"]), **variables) as process:
        out, err = process.communicate(timeout=PATIENCE)
    assert "Traceback" not in err
    return process.returncode, Lines(out)


@pytest.fixture
def diagnose(device, monkeypatch, capsys):
    """In this process, and on the back end under test."""

    def no_driver():
        raise cb.Unavailable("no driver")

    if device.kind == "host":
        monkeypatch.setattr(gpus, "describe_driver", no_driver)
    monkeypatch.setattr(software, "LIBRARIES", {})  # which would stay loaded for later tests
    for name in ("shared_memory", "all_reduce"):  # whose second process takes time, and has no patches
        monkeypatch.setattr(two_processes, name, lambda *args: "left out")
    return lambda: (main([]), Lines(capsys.readouterr().out))


def test_without_a_gpu_it_says_why_and_tests_host_devices():
    status, lines = run(CUDA_VISIBLE_DEVICES="")
    assert status == 0, lines.output
    assert re.match("missing: .*(Install the driver|Check nvidia-smi)", lines["driver"])
    assert "Self-test on host devices" in lines.output
    assert lines.having("ok")[-9:] == ON_HOST
    assert all(re.match(r"ok: \d+\.\d GB/s", lines[name]) for name in ON_HOST if "share" not in name)
    assert "2 ranks in process" in lines["all-reduce"]
    assert lines["numpy"] == f"ok: {np.__version__}"


@pytest.mark.only("cuda")
def test_with_one_gpu_everything_is_found_and_nccl_has_one_rank():
    status, lines = run(CUDA_VISIBLE_DEVICES="0")
    assert status == 0, lines.output
    assert re.fullmatch(r"ok: for CUDA 1\d\.\d+, /.*libcuda\.so.*", lines["driver"])
    assert re.fullmatch(r"ok: [ -~]+, sm_\d+, \d+ multiprocessors, [\d.]+ GiB", lines["cuda:0"])
    assert "the only GPU" in lines["cuda:0 peers"]
    assert set(software.LIBRARIES) <= set(lines.having("ok"))
    assert (
        lines.having("ok")[-6:]
        == [f"cuda:0 {test}" for test in ("copy", "kernel", "register", "share")] + ON_HOST[-2:]
    )
    assert "one rank through NCCL" in lines["all-reduce"]
    assert "bus" not in lines["all-reduce"]


def test_a_bad_nccl_path_hides_nothing_else(device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.kind == "host" else {}
    status, lines = run(CUDABIND_NCCL_LIBRARY=str(tmp_path / "nothing.so"), **hidden)
    assert status == 0, lines.output
    assert re.match(r"missing: .*nothing\.so.*\n +CUDABIND_NCCL_LIBRARY .* unset it", lines["NCCL"])
    assert {f"{device} copy", f"{device} kernel"} <= set(lines.having("ok"))
    assert lines["all-reduce"].startswith("ok" if device.kind == "host" else "missing")


@pytest.mark.parametrize("name", ["NVRTC", "cuBLAS", "cuRAND"])
def test_a_library_has_the_version_and_path_that_it_gives_itself(name, tmp_path):
    source = """
        int nvrtcVersion(int *major, int *minor) { return *major = 7, *minor = 8, 0; }
        int cublasGetProperty(int which, int *out) { return *out = 7 + which, 0; }
        int curandGetProperty(int which, int *out) { return *out = 7 + which, 0; }
    """
    path = build(source, tmp_path / {"cuRAND": "libcurand.so.10"}.get(name, f"lib{name.lower()}.so.12"))
    needed = build("", tmp_path / "libcublasLt.so.12")  # which old versions of cuda.pathfinder load first
    code = f"import ctypes; ctypes.CDLL({str(needed)!r}); ctypes.CDLL({str(path)!r}); "
    code += "from cudabind._debug.diagnosis import software\n"
    code += f"print('  ok  it  ' + software.LIBRARIES[{name!r}]())"
    assert run("-c", code)[1]["it"] == f"ok: {'7.8' if name == 'NVRTC' else '7.8.9'}, {path}"


def test_a_missing_library_or_package_comes_with_its_extra(monkeypatch):
    def not_found(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", not_found)
    for name in ("NVRTC", "cuBLAS", "cuRAND"):
        with pytest.raises(cb.Unavailable, match="cu13 extra"):
            software.LIBRARIES[name]()
    with pytest.raises(cb.Unavailable, match="the hdf5 extra"):
        software.describe_package("no such package", "hdf5")
    extras = metadata.metadata("cudabind").get_all("Provides-Extra")
    assert set(software.PACKAGES.values()) - {None} <= set(extras)


@pytest.fixture
def with_driver(tmp_path):
    """Runs the program on a driver that can only describe its GPUs."""
    return lambda version, init_code=0: run(**empty_driver(tmp_path, version, init_code, other_code=801))


def test_gpus_and_their_peers_are_listed_and_one_that_cannot_work_fails(with_driver, tmp_path):
    status, lines = with_driver(13020)
    assert lines["driver"] == f"ok: for CUDA 13.2, {tmp_path}/libcuda.so.999.1"
    assert lines["cuda:1"] == "ok: Card B, sm_86, 84 multiprocessors, 32.0 GiB"
    assert lines["cuda:0 peers"] == "ok: peer access to cuda:1; no peer access to cuda:2"
    assert lines["cuda:2 peers"] == "ok: no peer access to cuda:0, cuda:1"
    tests = [f"cuda:{index} {test}" for index in range(3) for test in ("copy", "kernel", "register")]
    assert (status, lines.having("FAILED")[:9]) == (1, tests)
    assert "cuDevicePrimaryCtxRetain failed" in lines["cuda:0 copy"]


def test_a_driver_that_is_too_old_is_named_and_host_devices_are_tested(with_driver):
    status, lines = with_driver(11080)
    assert status == 0, lines.output
    assert re.match("missing: .*is for CUDA 11. Update the driver", lines["cuda-python"])
    assert lines["cuda:0"].startswith("ok: Card A")
    assert lines.having("ok")[-9:] == ON_HOST


@pytest.mark.parametrize(
    ("code", "name", "fails"), [(100, "NO_DEVICE", False), (803, "SYSTEM_DRIVER_MISMATCH", True)]
)
def test_a_driver_without_a_gpu_is_no_failure_but_a_broken_one_is(with_driver, code, name, fails):
    status, lines = with_driver(13000, code)
    assert (status, lines.having("FAILED")) == ((1, ["driver"]) if fails else (0, []))
    assert re.search(f"{name}. Check nvidia-smi", lines["driver"])
    assert lines.having("ok")[-9:] == ON_HOST


def fails_alone(diagnose, test):
    status, lines = diagnose()
    tests = [name for name in lines if name.endswith(("copy", "kernel", "all-reduce"))]
    failed = [name for name in tests if name.endswith(test)]
    assert failed
    assert (status, lines.having("FAILED")) == (1, failed), lines.output
    assert set(tests) - set(failed) <= set(lines.having("ok"))
    assert all(re.search(r"is wrong: 1 of \d+ values", lines[name]) for name in failed)
    assert lines.output.endswith(f"Failed: {', '.join(failed)}.\n")


@pytest.mark.parametrize("leg", range(5))
def test_a_wrong_value_on_any_leg_fails_the_copy(device, monkeypatch, leg):
    copy, destinations = cb.Stream.copy, []

    def faulty(stream, dst, src, **options):
        copy(stream, dst, src, **options)
        if dst.dtype != np.float32:  # a piece of a staged copy
            return
        destinations.extend([] if id(dst) in destinations else [id(dst)])
        if destinations.index(id(dst)) != leg:
            return
        if isinstance(dst, np.ndarray):
            dst[-1] = -1
        else:
            stream.fill(dst[-1:], -1)

    monkeypatch.setattr(cb.Stream, "copy", faulty)
    with pytest.raises(cb.Error, match="the copy is wrong: 1 of"):
        self_tests.copy(device, PATIENCE)


def test_a_wrong_kernel_fails_the_self_test(diagnose, monkeypatch):
    def twin(out, x, y, count):
        out[:] = x + y + (np.arange(count) == 5)

    source = """
        __global__ void add(float* out, const float* x, const float* y, int count) {
            for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
                out[i] = x[i] + y[i] + (i == 5);
        }
    """
    monkeypatch.setattr(self_tests, "ADD", cb.Kernel(source, twin=twin))
    fails_alone(diagnose, "kernel")


def test_a_wrong_sum_on_the_last_rank_fails_the_self_test(diagnose, monkeypatch):
    rate, all_reduce, last = self_tests.rate, cb.Comm.all_reduce, []

    def noted(comm, buffer, *, out, stream):
        last[:] = [(stream, out)]
        all_reduce(comm, buffer, out=out, stream=stream)

    def spoiled(*args):
        result = rate(*args)
        if last:
            stream, out = last.pop()
            stream.fill(out[:1], -1)
        return result

    monkeypatch.setattr(cb.Comm, "all_reduce", noted)
    monkeypatch.setattr(self_tests, "rate", spoiled)
    fails_alone(diagnose, "all-reduce")


@pytest.mark.parametrize("test", ["registered", "shared_memory", "all_reduce"])
def test_a_wrong_value_fails_the_tests_of_registered_and_shared_memory(device, monkeypatch, test):
    copy = cb.Stream.copy

    def faulty(stream, dst, src, **options):
        copy(stream, dst, src, **options)
        if dst.dtype == np.float32 and isinstance(dst, cb.Buffer):
            stream.fill(dst[7:8], -7)

    monkeypatch.setattr(cb.Stream, "copy", faulty)
    run = getattr(self_tests if test == "registered" else two_processes, test)
    with pytest.raises(cb.Error, match=r"is wrong: \d of"):
        run(*[device] * (1 + (test == "all_reduce")), PATIENCE)


@pytest.mark.only("host")
@pytest.mark.usefixtures("stand_in")
def test_several_ranks_through_nccl_give_a_bus_bandwidth(team, monkeypatch):
    rate = self_tests.rate
    monkeypatch.setattr(self_tests, "rate", lambda *args: rate(*args) and 30.0)
    said = self_tests.all_reduce(team(3), PATIENCE)
    assert said == "30.0 GB/s between 3 ranks through NCCL, which is a bus bandwidth of 40.0 GB/s"
    assert re.fullmatch(".* one rank through NCCL.* no link was tested", self_tests.all_reduce(team(1), 20))


@pytest.mark.only("host")
def test_a_rate_is_bytes_over_the_streams_time(stream):
    never = threading.Event()
    rate = self_tests.rate(lambda: stream.submit(never.wait, GLANCE), 10**9, [stream], PATIENCE)
    assert 0.2 < rate * GLANCE <= 1


def test_a_check_that_hangs_fails_and_the_next_one_runs(capsys):
    report, release = Report(GLANCE), threading.Event()
    assert not report.check("stuck", lambda: str(release.wait(PATIENCE)))
    assert report.check("next", lambda: "fine")
    release.set()
    assert report.failed == ["stuck"]
    assert Lines(capsys.readouterr().out)["stuck"].startswith("FAILED: no answer in 0.05 s")


def test_the_program_ends_although_a_stream_is_stuck():
    code = """if True:
        import sys, threading
        import cudabind as cb
        from cudabind.__main__ import main
        from cudabind._debug.diagnosis import self_tests
        source = "__global__ void add(float* out, const float* x, const float* y, int count) {}"
        self_tests.ADD = cb.Kernel(source, twin=lambda *args: threading.Event().wait())
        sys.exit(main(["--timeout", "2"]))
    """
    status, lines = run("-c", code, CUDA_VISIBLE_DEVICES="")
    assert status == 1
    assert re.match("FAILED: (Timeout|no answer)", lines["host:0 kernel"])
    assert "all-reduce" in lines


@pytest.mark.parametrize("timeout", ["0", "-1", "nan", "soon"])
def test_a_bad_timeout_is_refused(timeout, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([f"--timeout={timeout}"])
    assert "--timeout" in capsys.readouterr().err
