"""What the engine leaves to Python. It gets this module as a whole."""

from cudabind.core.capture import capture
from cudabind.core.copy.kernels import bad_row
from cudabind.core.copy.many import copy_many
from cudabind.core.copy.routes import copy_indirectly, download, upload
from cudabind.core.copy.rows import copy_rows
from cudabind.core.copy.strided import copy_strided, fill_strided
from cudabind.core.device import open_device
from cudabind.core.futures import future_of
from cudabind.core.sharing.foreign_streams import as_stream, foreign_stream
from cudabind.core.sharing.host_arrays import place
from cudabind.core.sharing.shared_buffers import share_buffer
from cudabind.core.sharing.shared_events import wait_for_shared
from cudabind.core.structs import Struct

__all__ = [
    "Struct",
    "as_stream",
    "bad_row",
    "capture",
    "copy_indirectly",
    "copy_many",
    "copy_rows",
    "copy_strided",
    "download",
    "fill_strided",
    "foreign_stream",
    "future_of",
    "open_device",
    "place",
    "share_buffer",
    "upload",
    "wait_for_shared",
]
