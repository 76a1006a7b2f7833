"""Communicators, over NCCL or within one process."""

from cudabind.comm.communicator import DEFAULT_TIMEOUT, Comm

__all__ = ["DEFAULT_TIMEOUT", "Comm"]
