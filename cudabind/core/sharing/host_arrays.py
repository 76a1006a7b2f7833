"""Finds out, or sees to it, that a device can use another library's host memory."""

from numpy.lib.array_utils import byte_bounds

from cudabind._engine import Buffer, Described, DeviceState, host_view, is_on_gpu, take_host_array

# A claim on registered memory; whether the memory is page-locked; whether kernels can address it.
Place = tuple[object, bool, bool]


def place(home: DeviceState, array: Described) -> Place:
    """For an array that is not plainly in the GPU's own memory."""
    layout, registry = array.layout, home.allocator.registry
    address, nbytes = array.address + layout.low, layout.high - layout.low
    if claim := registry.share(address, nbytes, array.readonly):
        return _page_locked(home, address, claim)
    found = home.backend.locate(address, nbytes)
    if found is None or (found == "pinned" and registry.overlaps(address, nbytes)):
        raise ValueError(
            f"{home.device} cannot address this array, which is in pageable host memory. "
            "Use device.register(array) to page-lock it, or stream.upload(array) to copy it."
        )
    if found == "pinned":
        return _page_locked(home, address, None)
    if found != str(home.device):
        raise ValueError(f"device mismatch: the array is on {found}, not on {home.device}")
    return None, False, True


def _page_locked(home: DeviceState, address: int, claim: object) -> Place:
    """Under WSL2 copies work, but the address would fault in a kernel, a fill or a collective."""
    backend = home.backend
    return claim, True, backend.addresses(address) if claim is None else backend.addresses_registered


def _lock(home: DeviceState, array: Described) -> Place:
    if array.layout.gaps is not None:
        raise ValueError(
            f"an array of shape {array.layout.shape} and strides {array.layout.gaps} is not C-contiguous: "
            "register the array that it is a view of, and then wrap the view"
        )
    span, claim = (array.address, array.layout.nbytes), None
    # Memory that another library has page-locked needs nothing more.
    if home.allocator.registry.overlaps(*span) or home.backend.locate(*span) != "pinned":
        claim = home.allocator.register(array, *span, array.readonly)
    return _page_locked(home, array.address, claim)


def register(home: DeviceState, array: object) -> Buffer:
    if isinstance(array, Buffer) or is_on_gpu(array):
        raise TypeError(f"register takes an array in host memory, not {type(array).__name__}")
    return take_host_array(home, array, _lock)


def unregister(home: DeviceState, array: object, timeout: float | None) -> bool:
    if isinstance(array, Buffer) or is_on_gpu(array):
        raise TypeError(f"unregister takes the array that was registered, not a {type(array).__name__}")
    low, high = byte_bounds(host_view(array))
    return bool(home.allocator.unregister(low, high - low, timeout))
