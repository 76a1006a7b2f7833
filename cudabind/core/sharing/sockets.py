"""Unix sockets between one user's processes. Their names are abstract, so they leave no file behind."""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")


def listen(name: str, kind: int = socket.SOCK_STREAM) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, kind)
    try:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
    except BaseException:
        listener.close()
        raise
    return listener


def is_same_user(connection: socket.socket) -> bool:
    """An abstract name has no permissions, so both ends must ask this."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(packed)[1] == os.geteuid())
