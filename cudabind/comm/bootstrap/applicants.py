"""What a rank says of itself when it asks for the id, so that none waits for a rank that cannot join."""

from __future__ import annotations

from typing import NamedTuple

TELLING_SECONDS = 5.0  # for which a refusal waits for ranks that have not arrived
LONGEST_REFUSAL = 400


class Applicant(NamedTuple):
    devices: str = ""  # their kind and, for host devices, their machine. All ranks must say the same.
    refusal: str = ""  # why it cannot join

    def objection(self, rank: int, first: Applicant) -> str:
        """Why the communicator cannot be made with this rank, given rank 0. Empty if it can."""
        if self.refusal:
            return f"rank {rank} cannot join: {self.refusal}"
        if self.devices and first.devices and self.devices != first.devices:
            return (
                f"rank {rank} has {self.devices}, and rank 0 has {first.devices}. All ranks need GPUs, or "
                "else host devices on one machine."
            )
        return ""


ANYONE = Applicant()


def refusing(error: Exception) -> Applicant:
    return Applicant(refusal=f"{type(error).__name__}: {error}"[:LONGEST_REFUSAL])
