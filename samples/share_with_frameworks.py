"""cudabind, torch and CuPy work on the same memory, without a copy. Needs a GPU, torch and CuPy."""

import cupy
import numpy as np
import torch

import cudabind as cb


def main() -> None:
    device = cb.Device("cuda:0")
    stream = device.stream()

    # Our memory in torch. Its stream waits for the upload on the GPU, and the host does not.
    buffer = stream.upload(np.arange(4, dtype="float32"))
    tensor = torch.from_dlpack(buffer)
    tensor += 1
    print("torch shares our memory:", tensor.data_ptr() == buffer.ptr)

    # torch's stream as one of ours, so that either can wait for the other.
    stream.wait(device.wrap_stream(torch.cuda.current_stream()))

    # Our stream in CuPy. `submit` keeps the buffer alive for the work that CuPy enqueues.
    def square(operand: cb.Buffer) -> None:
        with cupy.cuda.Stream.from_external(stream):
            array = cupy.from_dlpack(operand)
            array *= array

    stream.submit(square, buffer)
    print("squared by CuPy:", stream.download(buffer))

    # CuPy's memory in cudabind, ready in our stream's order. The buffer keeps the array alive.
    wrapped = device.wrap(cupy.full(4, 7, "float32"), stream)
    stream.copy(wrapped[:2], buffer[2:])
    print("in CuPy's memory:", stream.download(wrapped))

    # A stream that no protocol has told us of is declared, so that the memory outlasts its work.
    side = torch.cuda.Stream()
    device.wrap_stream(side).wait(stream)
    buffer.used_on(side)
    with torch.cuda.stream(side):
        total = tensor.sum()
        del tensor, buffer
        print("summed by torch:", total.item())


if __name__ == "__main__":
    main()
