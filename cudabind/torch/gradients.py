"""Gets a backward pass's gradients into the flat buffer, in few launches.

autograd would launch a kernel for each parameter, which is a tenth of a small step.
"""

from collections.abc import Sequence

import torch

from cudabind.core import Kernel, Stream
from cudabind.torch.binding import Bound
from cudabind.train import Parameters
from cudabind.train.parameters import REALS

# Larger ones are added by autograd as they come, so that they are not all held until the end.
_MOST_ELEMENTS = 1 << 20
_A_LAUNCH, _THREADS, _UNROLL = 32, 256, 4

_PARTS = range(_A_LAUNCH)
_PARAMETERS = ", ".join(f"size_t from{k}, size_t to{k}, int count{k}, int block{k}" for k in _PARTS)
_CHOICE = "".join(
    f"if (blockIdx.x >= block{k}) from = from{k}, to = to{k}, count = count{k}, block = block{k};"
    for k in _PARTS
)
_SOURCE = f"""
__global__ void add_gradients(REAL* grads, REAL* loss, size_t loss_address, {_PARAMETERS}) {{
    size_t from, to;
    int count, block;
    {_CHOICE}
    int first = (blockIdx.x - block) * {_THREADS * _UNROLL} + threadIdx.x;
    REAL sums[{_UNROLL}];
    #pragma unroll
    for (int u = 0, i = first; u < {_UNROLL}; u++, i += {_THREADS})
        if (i < count) sums[u] = grads[to + i] + ((const REAL*)from)[i];
    #pragma unroll
    for (int u = 0, i = first; u < {_UNROLL}; u++, i += {_THREADS})
        if (i < count) grads[to + i] = sums[u];
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == {_THREADS - 1}) *loss = *(REAL*)loss_address;
}}
"""
ADD_GRADIENTS = {dtype: Kernel(_SOURCE.replace("REAL", real)) for dtype, real in REALS.items()}
_NO_PART = 0, 0, 0, 2**31 - 1


class Gradients:
    def __init__(self, bound: Sequence[Bound], parameters: Parameters, stream: Stream) -> None:
        self._bound, self._parameters, self._stream = bound, parameters, stream
        self._kernel = ADD_GRADIENTS[parameters.dtype.name]
        self.loss = stream.device.empty(1, parameters.dtype)
        self._loss = torch.from_dlpack(self.loss)
        self._most = 0
        if stream.device.kind == "cuda":
            self._kernel.load(stream.device)
            self._most = _MOST_ELEMENTS

    def backward(self, loss: torch.Tensor) -> None:
        """torch's current stream must be ours, so that its allocator keeps the addresses that are passed."""
        for _, parameter, _, grad in self._bound:
            parameter.grad = None if grad.numel() <= self._most else grad
        try:
            loss.backward()
            self._add(loss.detach().to(self._loss))
        finally:
            for _, parameter, _, grad in self._bound:
                parameter.grad = grad

    def _add(self, loss: torch.Tensor) -> None:
        plain = []
        for name, parameter, _, grad in self._bound:
            if (new := parameter.grad) is None or new is grad or not grad.numel():
                continue
            if self._most and new.layout == torch.strided and _same_order(new, grad):
                plain.append((new.data_ptr(), self._parameters.span(name).start, new.numel()))
            else:
                grad.add_(new)
        if not plain:
            self._loss.copy_(loss.reshape(1))
        for start in range(0, len(plain), _A_LAUNCH):
            scalars: list[int] = []
            blocks = 0
            for part in (parts := plain[start : start + _A_LAUNCH]):
                scalars += *part, blocks
                blocks += -(-part[2] // (_THREADS * _UNROLL))
            scalars += _NO_PART * (_A_LAUNCH - len(parts))
            flat = self._parameters.grads
            self._stream.launch(self._kernel, blocks, _THREADS, flat, self.loss, loss.data_ptr(), *scalars)


def _same_order(first: torch.Tensor, second: torch.Tensor) -> bool:
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(extent == 1 or one == other for extent, one, other in strides)
