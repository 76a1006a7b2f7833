"""What a workspace tells of itself."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class WorkspaceStats:
    """From `Workspace.stats`. Where memory is mirrored, a cycle's bytes are those of the larger side."""

    nbytes: int
    """The room for one cycle."""
    arena_bytes: int
    """The bytes of all slots, in device and host memory together."""
    device_offset: int
    """How much of its room in device memory the open cycle has taken."""
    host_offset: int
    """The same in pinned memory, or in the file."""
    cycle_bytes: int
    """What the open cycle has asked for, with spills and alignment."""
    last_cycle_bytes: int
    """The same for the last cycle that ended."""
    peak_cycle_bytes: int
    """The most that any cycle has asked for."""
    spills: int
    """Buffers that did not fit, in all cycles so far."""
    spilled_bytes: int
    """The bytes of those buffers."""
    live_spilled_bytes: int
    """The bytes of spilled buffers that are still usable."""
    cycles: int
    """How many cycles have begun."""
    laps: int
    """How many times the cycles have gone round the whole ring."""
    learning: bool
    """Whether the size is still being learned."""
