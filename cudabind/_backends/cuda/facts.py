"""What the driver knows of a GPU without a context."""

from uuid import UUID

from cudabind._backends.cuda import driver


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="replace")


class GpuFacts:
    def __init__(self, index: int) -> None:
        self.handle = driver.call("cuDeviceGet", index)

    def attribute(self, name: str) -> int:
        full = "CU_DEVICE_ATTRIBUTE_" + name.upper().removeprefix("CU_DEVICE_ATTRIBUTE_")
        if (known := getattr(driver.bindings().CUdevice_attribute, full, None)) is None:
            raise ValueError(f"no such attribute: {name!r}. CUDA's `CUdevice_attribute` lists them.")
        return int(driver.call("cuDeviceGetAttribute", known, self.handle))

    def name(self) -> str:
        return _text(driver.call("cuDeviceGetName", 256, self.handle))

    def compute_capability(self) -> tuple[int, int]:
        return self.attribute("compute_capability_major"), self.attribute("compute_capability_minor")

    def uuid(self) -> UUID:
        return UUID(bytes=bytes(driver.call("cuDeviceGetUuid", self.handle).bytes))

    def pci_address(self) -> str:
        return _text(driver.call("cuDeviceGetPCIBusId", 32, self.handle)).lower()

    def multiprocessor_count(self) -> int:
        return self.attribute("multiprocessor_count")

    def total_memory(self) -> int:
        return int(driver.call("cuDeviceTotalMem", self.handle))
