import copy
import pickle
import sys

import pytest

import cudabind as cb
from support.kernels import AXPY
from support.running import GLANCE, all_succeed, run_python


def test_there_is_one_object_a_device(device):
    assert cb.Device(f"{device.kind}:0") is device
    assert cb.Device(device) is device
    assert cb.devices(device.kind, 1) == [device]
    assert pickle.loads(pickle.dumps(device)) is copy.deepcopy(device) is device


@pytest.mark.parametrize("name", ["gpu:0", "cuda:-1", "host:x", "host:0 ", "", 0, None])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match="no such device"):
        cb.Device(name)


@pytest.mark.only("cuda")
def test_a_gpu_that_is_not_there_is_named():
    count = len(cb.devices())
    with pytest.raises(cb.Unavailable, match=f"no such device: cuda:{count}.*shows {count} GPU"):
        cb.Device(f"cuda:{count}")
    with pytest.raises(cb.Unavailable, match="no such device"):
        cb.devices("cuda", count + 1)


def test_without_a_gpu_the_list_is_empty_and_asking_names_the_cause():
    code = """
        import cudabind as cb
        print(cb.devices())
        try:
            cb.Device("cuda:0")
        except cb.Unavailable as error:
            print(error)
    """
    listed, message = run_python(code, CUDA_VISIBLE_DEVICES="").splitlines()
    assert listed == "[]"
    assert "no NVIDIA driver" in message or "driver offers no GPU" in message
    assert "host:0" in message


def test_importing_and_using_host_devices_touches_no_cuda_and_no_framework():
    code = """
        import re, sys
        import cudabind as cb, cudabind.train
        stream = cb.Device("host").stream()
        cb.Blas(stream), cb.Random(stream, 0), cb.Comm.init_all(cb.devices("host", 2))
        print([name for name in sys.modules if re.match(r"cuda\\.(bindings|core|pathfinder)|torch", name)])
        print(re.findall(r"lib(?:cuda|nvrtc|nccl|cublas|curand)\\S*", open("/proc/self/maps").read()))
    """
    assert run_python(code).split() == ["[]", "[]"]


@pytest.mark.parametrize(
    ("index", "use"),
    [
        (100, AXPY.load),
        (101, cb.Device.memory),
        (102, cb.Device.trim),
        (103, lambda device: cb.Comm.init_all([device, device])),
    ],
)
def test_any_call_may_be_a_devices_first(index, use):
    device = cb.Device(f"host:{index}")
    use(device)
    assert device.memory().device_bytes == 0


def test_threads_that_open_a_device_together_share_its_memory():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        buffers = all_succeed(lambda _: cb.Device("host:104").empty(10, "uint8"), range(8))
    finally:
        sys.setswitchinterval(interval)
    assert buffers[0].device.memory().device_bytes == 80


def test_synchronize_waits_for_every_stream(device, stream, other, gate):
    flag = device.pinned(1, "int32")
    flag.numpy()[0] = 0
    gate.stall(other)
    other.fill(flag, 7)
    with pytest.raises(cb.Timeout):
        device.synchronize(GLANCE)
    gate.open()
    device.synchronize()
    assert flag.numpy()[0] == 7
