"""Memory from a communicator's own allocator, which is the only kind that NCCL registers safely."""

from cudabind._engine import Buffer, buffer_at, device_state, storage_of
from cudabind._engine.values import DTypeLike, ShapeLike
from cudabind.comm import dispatch
from cudabind.comm.transport import Transport, UserBuffer


def empty(transport: Transport, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
    home = device_state(transport.device)
    nbytes = home.nbytes_of(shape, dtype)
    resource = home.allocator.allocate_apart(nbytes, *transport.allocator(), free_waits=home.is_gpu)
    memory = UserBuffer(resource.value, max(nbytes, 1), resource)
    return buffer_at(home, memory.address, shape, dtype, memory, None, False)


def _memory_of(transport: Transport, buffer: object) -> UserBuffer:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"only a Buffer from comm.empty can be registered, not a {type(buffer).__name__}")
    if not isinstance(memory := storage_of(buffer).owner, UserBuffer):
        raise ValueError(f"{buffer} is not from comm.empty, and NCCL cannot safely register other memory")
    if buffer.device is not transport.device:
        raise ValueError(f"device mismatch: a communicator on {transport.device} cannot register {buffer}")
    return memory


def register(transport: Transport, buffer: object, symmetric: bool) -> None:
    memory = _memory_of(transport, buffer)
    dispatch.refuse_group("register")
    with transport.issue_lock:
        transport.admit()
        if memory in transport.registered:
            raise ValueError(f"the memory of {buffer} is registered with this communicator already")
        transport.register(memory, symmetric)


def unregister(transport: Transport, buffer: object) -> None:
    memory = _memory_of(transport, buffer)
    dispatch.refuse_group("unregister")
    with transport.issue_lock:
        transport.admit()
        if memory not in transport.registered:
            raise ValueError(f"the memory of {buffer} is not registered with this communicator")
        transport.drain()
        transport.unregister(memory)
