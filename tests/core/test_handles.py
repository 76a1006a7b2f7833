"""A device's facts, raw pointers, and the handles of events and graphs."""

import weakref

import numpy as np
import pytest

import cudabind as cb
from cudabind._backends.cuda import driver
from support.running import GLANCE, PATIENCE, run_python


def test_a_device_has_its_facts(device):
    assert 0 < device.free_memory <= device.total_memory
    assert device.multiprocessor_count >= 1
    if device.kind == "host":
        assert (device.name, device.compute_capability, device.uuid, device.pci_address) == (
            "host",
            (0, 0),
            None,
            None,
        )
        with pytest.raises(cb.Unavailable, match="no driver attributes"):
            device.attribute("warp_size")
        return
    known = driver.bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_WARP_SIZE
    assert [device.attribute(it) for it in ("warp_size", known.name, known)] == [32] * 3
    with pytest.raises(ValueError, match="no such attribute: 'warps'"):
        device.attribute("warps")


@pytest.mark.only("cuda")
def test_the_facts_open_no_context():
    code = """
        import cudabind as cb
        from cuda.bindings import driver
        it = cb.Device("cuda")
        it.name, it.compute_capability, it.uuid, it.pci_address, it.total_memory, it.multiprocessor_count
        print(driver.cuDevicePrimaryCtxGetState(0)[2])
    """
    assert run_python(code) == "0"


class Owner:
    def __init__(self, memory):
        self.memory = memory


@pytest.mark.parametrize("kind", ["empty", "pinned"])
def test_a_raw_pointers_owner_lives_until_its_work_is_done(device, stream, gate, kind):
    whole = getattr(device, kind)(8, "int32")
    stream.fill(whole, 0)
    alive = weakref.ref(owner := Owner(whole))
    gate.stall(stream)
    stream.fill(device.wrap_pointer(whole.ptr + 8, (2, 2), "int32", owner), 5)
    del owner
    device.memory()
    assert alive()
    gate.open()
    assert stream.download(whole, PATIENCE).tolist() == [0, 0, 5, 5, 5, 5, 0, 0]
    assert not alive()


def test_a_bad_pointer_is_refused(device, stream):
    whole = device.empty(8, "int32")
    for arguments, options, cause in [
        ((0, 4, "int32"), {}, "cannot be at address 0"),
        ((-8, 4, "int32"), {}, "not an address"),
        ((whole.ptr + 1, 4, "int32"), {}, "not aligned"),
        ((whole.ptr, 2, "int32"), {"strides": (6,)}, "not aligned"),
        ((whole.ptr, 2, "int32"), {"strides": (4, 4)}, "do not have the axes"),
    ]:
        with pytest.raises(ValueError, match=cause):
            device.wrap_pointer(*arguments, **options)
    with pytest.raises(ValueError, match="read-only"):
        stream.fill(device.wrap_pointer(whole.ptr, 8, "int32", readonly=True), 0)
    assert device.wrap_pointer(0, 0, "int32").nbytes == 0
    if device.kind == "cuda":
        with pytest.raises(ValueError, match="past the end of their allocation"):
            device.wrap_pointer(whole.ptr, 1 << 40, "uint8")
        with pytest.raises(ValueError, match="pageable"):
            device.wrap_pointer(np.zeros(4).ctypes.data, 4, "float64")


def test_a_closed_event_or_graph_has_no_handle(device, stream):
    with stream.capture() as graph:
        stream.fill(device.empty(1, "uint8"), 0)
    for it in (device.event(), graph):
        assert it.handle == it.handle > 0
        it.close()
        with pytest.raises(cb.Closed):
            _ = it.handle


@pytest.mark.only("cuda")
@pytest.mark.parametrize("recorded", [False, True])
def test_a_recording_through_the_handle_is_waited_for(device, stream, other, gate, recorded):
    event = stream.record() if recorded else device.event()
    event.future().result(PATIENCE)
    handle = event.handle
    assert event.done()
    gate.stall(stream)
    driver.call("cuEventRecord", handle, stream.handle)
    other.wait(event)
    future = event.future()
    with pytest.raises(cb.Timeout):
        other.synchronize(GLANCE)
    assert not event.done()
    assert not future.done()
    gate.open()
    future.result(PATIENCE)
    assert stream.record(event).handle == handle


@pytest.mark.only("cuda")
def test_a_graph_is_launched_through_its_handle(device, stream):
    buffer = device.zeros(3, "int32", stream)
    with stream.capture() as graph:
        stream.fill(buffer, 9)
    driver.call("cuGraphLaunch", graph.handle, stream.handle)
    assert stream.download(buffer).tolist() == [9] * 3


def test_scales_of_8_exponent_bits_are_a_dtype(device, stream):
    stream.fill(scales := device.pinned(3, "float8_e8m0fnu"), 4)
    assert stream.download(scales.view(dtype="uint8")).tolist() == [129] * 3
    assert cb.Device("host").wrap(stream.download(scales)).dtype.name == "float8_e8m0fnu"
