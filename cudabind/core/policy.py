"""What the engine leaves to Python. It gets this module as a whole."""

from cudabind.core.capture import capture
from cudabind.core.copy.routes import copy_indirectly, download, upload
from cudabind.core.device import open_device
from cudabind.core.futures import future_of
from cudabind.core.sharing.foreign_streams import as_stream, foreign_stream
from cudabind.core.sharing.host_arrays import place

__all__ = [
    "as_stream",
    "capture",
    "copy_indirectly",
    "download",
    "foreign_stream",
    "future_of",
    "open_device",
    "place",
    "upload",
]
