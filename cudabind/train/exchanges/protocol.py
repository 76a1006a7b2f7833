"""What a solver asks of an exchange."""

from abc import ABC, abstractmethod
from typing import Protocol

from cudabind.train.exchanges.replica import Replica


class Sharing(ABC):
    """An exchange at work on one rank. Every rank's methods are called in the same steps, with or without
    a batch, and must make the same collectives."""

    @abstractmethod
    def step(self) -> None:
        """The step's passes are enqueued. Enqueue the sharing, and call `replica.update()` once."""

    def settle(self) -> bool:
        """Training ends or stops. Enqueue what gives all ranks the same weights, with all that each has
        learned. Return whether there was anything to do."""
        return False

    def reset(self) -> None:
        """A snapshot is being restored: forget what is pending. Then it fills the buffers that are kept."""
        return

    def close(self) -> None:
        """The solver is being closed, perhaps after a failure. Must not wait."""
        return


class Exchange(Protocol):
    """Settings, which all ranks may share. With an attribute `sharded = True`, each rank's optimizer has
    only its own part of the weights."""

    def start(self, replica: Replica) -> Sharing:
        """Allocate and load kernels, but make no collective: the other ranks may not be ready."""
