"""What a workspace tells of itself."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WorkspaceStats:
    """From `Workspace.stats`. Where memory is mirrored, a cycle's bytes are those of the larger side."""

    nbytes: int
    """The room for one cycle."""
    arena_bytes: int
    """Of all slots and sides."""
    device_offset: int
    """How much of its room in device memory the open cycle has taken."""
    host_offset: int
    """The same in pinned memory, or in the file."""
    cycle_bytes: int
    """What the open cycle has asked for, with spills and alignment."""
    last_cycle_bytes: int
    peak_cycle_bytes: int
    spills: int
    """Buffers that did not fit, in all cycles so far."""
    spilled_bytes: int
    """Their bytes."""
    live_spilled_bytes: int
    cycles: int
    """How many have begun."""
    laps: int
    """Times that every slot has been used."""
    learning: bool
