"""What a host device has in place of a GPU's facts."""

from cudabind._backends import limits
from cudabind.errors import Unavailable


class HostFacts:
    def attribute(self, name: str) -> int:
        raise Unavailable(f"a host device has no driver attributes, such as {name!r}")

    def name(self) -> str:
        return "host"

    def compute_capability(self) -> tuple[int, int]:
        return 0, 0

    def uuid(self) -> None:
        return None

    def pci_address(self) -> None:
        return None

    def multiprocessor_count(self) -> int:
        return limits.cores()

    def total_memory(self) -> int:
        return limits.memory()
