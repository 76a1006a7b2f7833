"""What both `load_tensors` and `save_tensors` refuse."""

from collections.abc import Mapping

from cudabind._engine import Stream, refuse_in_sequence, stream_state
from cudabind.errors import CaptureError


def require_mapping(name: str, given: object) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a mapping by name, as a state_dict is, not {type(given).__name__}")


def refuse_repeats(call: str, stream: Stream | None) -> None:
    """Neither a sequence nor any framework's graph would read or write the file again."""
    if stream is not None:
        refuse_in_sequence(call)
        if stream_state(stream).capturing:
            raise CaptureError(f"{call} cannot be captured in a graph")
