"""Gets a backward pass's gradients into the flat buffer, in few launches.

autograd would launch a kernel for each parameter, which is a tenth of a small step.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from cudabind.core import Kernel, Stream, unchecked
from cudabind.torch.binding import Bound
from cudabind.train import Parameters
from cudabind.train.parameters import REALS

# Larger ones are added by autograd as they come, so that they are not all held until the end.
_MOST_ELEMENTS = 1 << 20
_MOST_BYTES_UNREPORTED = 1 << 20
_A_LAUNCH, _THREADS, _MOST_BLOCKS = 16, 256, 128

_PARAMETERS = ", ".join(f"size_t from{k}, size_t to{k}, int count{k}" for k in range(_A_LAUNCH))
_CASES = "".join(f"case {k}: return add(grads + to{k}, (REAL*)from{k}, count{k});" for k in range(_A_LAUNCH))
_SOURCE = f"""
constexpr int LANES = 16 / sizeof(REAL);
struct alignas(16) Vector {{ REAL lane[LANES]; }};

__device__ __noinline__ void add(REAL* __restrict__ sum, const REAL* __restrict__ part, int count) {{
    int first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
    int vectors = (size_t)part % 16 ? 0 : count / LANES;
    for (int i = first; i < vectors; i += stride) {{
        Vector a = ((Vector*)sum)[i], b = ((const Vector*)part)[i];
        for (int k = 0; k < LANES; k++) a.lane[k] += b.lane[k];
        ((Vector*)sum)[i] = a;
    }}
    for (int i = vectors * LANES + first; i < count; i += stride) sum[i] += part[i];
}}

// A row of blocks for each gradient, and one for the loss. Addresses are scalars, which a graph can hold.
__global__ void add_gradients(REAL* grads, REAL* loss, size_t loss_address, {_PARAMETERS}) {{
    if (loss_address && blockIdx.y + blockIdx.x + threadIdx.x == 0) *loss = *(REAL*)loss_address;
    switch (blockIdx.y - 1) {{ {_CASES} }}
}}
"""
ADD_GRADIENTS = {dtype: Kernel(_SOURCE.replace("REAL", real)) for dtype, real in REALS.items()}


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
            with self._reporting() as unreported:
                loss.backward()
            self._add(self._bound, loss.detach().to(self._loss))
            if unreported:  # one that has come twice was reported too early
                self._parameters.ready(*unreported)
        finally:
            for _, parameter, _, grad in self._bound:
                parameter.grad = grad.detach()

    @contextmanager
    def _reporting(self) -> Iterator[set[str]]:
        """On a host device the pass is a single piece of a stream's work, in which nothing can be marked."""
        unreported: set[str] = set()
        with ExitStack() as hooks:
            if self._most and self._parameters._listener is not None:
                arrived: dict[str, Bound] = {}
                for each in self._bound:
                    if each.parameter.requires_grad:
                        hook = partial(self._arrive, arrived, unreported, each)
                        hooks.enter_context(each.parameter.register_post_accumulate_grad_hook(hook))
            yield unreported

    def _arrive(
        self, arrived: dict[str, Bound], unreported: set[str], bound: Bound, parameter: torch.Tensor
    ) -> None:
        """On autograd's thread. A gradient from a stream of the module's own is left for the end."""
        unreported.add(bound.name)
        if torch.cuda.current_stream(parameter.device).cuda_stream != self._stream.handle:
            return
        arrived[bound.name] = bound
        nbytes = sum(each.grad.nbytes for each in arrived.values())
        if len(arrived) == _A_LAUNCH or nbytes >= _MOST_BYTES_UNREPORTED:
            self._add(list(arrived.values()))
            for _, added, _, grad in arrived.values():
                added.grad = grad if added.grad is grad else None
            self._parameters.ready(*arrived)
            unreported.difference_update(arrived)
            arrived.clear()

    def _add(self, bound: Sequence[Bound], loss: torch.Tensor | None = None) -> None:
        plain = []
        for name, parameter, _, grad in bound:
            if (new := parameter.grad) is None or new is grad or not grad.numel():
                continue
            if self._most and new.layout == torch.strided and _same_order(new, grad):
                plain.append((new.data_ptr(), self._parameters.span(name).start, new.numel()))
            else:
                grad.add_(new)
        if not plain and loss is not None:
            self._loss.copy_(loss.reshape(1))
        for start in range(0, len(plain), _A_LAUNCH):
            parts = plain[start : start + _A_LAUNCH]
            blocks = min(-(-max(count for *_, count in parts) // (4 * _THREADS)), _MOST_BLOCKS)
            scalars = itertools.chain(*parts, (0, 0, 0) * (_A_LAUNCH - len(parts)))
            operands = self._parameters.grads, self.loss, 0 if loss is None else loss.data_ptr()
            with unchecked():  # it leaves alone the gradients that were reported, which an exchange may have
                self._stream.launch(self._kernel, (blocks, 1 + len(parts)), _THREADS, *operands, *scalars)


def _same_order(first: torch.Tensor, second: torch.Tensor) -> bool:
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(extent == 1 or one == other for extent, one, other in strides)
