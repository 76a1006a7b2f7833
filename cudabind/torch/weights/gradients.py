"""Gets a backward pass's gradients into the flat buffer, in few launches.

autograd would launch a kernel for each parameter, which is a tenth of a small step.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from cudabind.core import Kernel, Stream, unchecked
from cudabind.torch.weights.binding import Binding, Bound
from cudabind.torch.weights.masters import CONVERSIONS
from cudabind.train.optim.parameters import REALS

# Larger ones are added by autograd as they come, so that they are not all held until the end.
_MOST_ELEMENTS = 1 << 20
_MOST_BYTES_UNREPORTED = 1 << 20
_A_LAUNCH, _THREADS, _MOST_BLOCKS = 16, 256, 1024

_PARAMETERS = ", ".join(f"size_t from{k}, size_t to{k}, int count{k}" for k in range(_A_LAUNCH))
_CASES = "".join(f"case {k}: from = from{k}, to = to{k}, count = count{k}; break;" for k in range(_A_LAUNCH))
_TYPES = {torch.bfloat16: 1, torch.float16: 2}  # and 0 for REAL
_SOURCE = f"""
{CONVERSIONS}
constexpr int LANES = 16 / sizeof(REAL), UNROLL = 4;
struct alignas(16) Vector {{ REAL lane[LANES]; }};

// Adding 0 takes the sign off a zero, which would pass for an unused parameter. Without `part`, that is all.
__device__ void add(REAL* __restrict__ sum, size_t part, int count, int type, REAL by) {{
    int first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
    int vectors = part % 16 || (type && LANES != 4) ? 0 : count / LANES;
    for (int at = first; at < vectors; at += UNROLL * stride) {{
        Vector a[UNROLL], b[UNROLL];
        Halves halves[UNROLL];
        #pragma unroll
        for (int u = 0, i = at; u < UNROLL && i < vectors; u++, i += stride) {{
            a[u] = ((Vector*)sum)[i];
            if (type) halves[u] = ((const Halves*)part)[i];
            else b[u] = ((const Vector*)part)[i];
        }}
        #pragma unroll
        for (int u = 0, i = at; u < UNROLL && i < vectors; u++, i += stride) {{
            for (int k = 0; k < LANES; k++)
                a[u].lane[k] += (type ? widened(halves[u].lane[k], type == 2) : b[u].lane[k]) * by + (REAL)0;
            ((Vector*)sum)[i] = a[u];
        }}
    }}
    for (int i = vectors * LANES + first; i < count; i += stride) {{
        REAL b = !part ? 0 : type ? widened(((unsigned short*)part)[i], type == 2) : ((REAL*)part)[i];
        sum[i] += b * by + (REAL)0;
    }}
}}

// A row of blocks for each gradient, and one for the loss. Addresses are scalars, which a graph can hold.
__global__ void add_gradients(REAL* grads, REAL* outputs, size_t loss, size_t counted, REAL number,
                              size_t scale, int type, {_PARAMETERS}) {{
    if (loss && blockIdx.y + blockIdx.x + threadIdx.x == 0) {{
        outputs[0] = *(REAL*)loss;
        outputs[1] = counted ? *(REAL*)counted : number;
    }}
    REAL by = scale ? 1 / *(const float*)scale : 1;
    size_t from = 0, to = 0;
    int count = 0;
    switch (blockIdx.y - 1) {{ {_CASES} }}
    add(grads + to, from, count, type, by);
}}
"""
ADD_GRADIENTS = {dtype: Kernel(_SOURCE.replace("REAL", real)) for dtype, real in REALS.items()}


class Gradients:
    """With a `scale`, the loss is multiplied by it, and gradients are divided as they are added."""

    def __init__(self, binding: Binding, stream: Stream, scale: torch.Tensor | None) -> None:
        self._scale = scale
        self._binding, self._parameters, self._stream = binding, binding.parameters, stream
        self._kernel = ADD_GRADIENTS[self._parameters.dtype.name]
        self._outputs = stream.device.empty(2, self._parameters.dtype)
        self.loss, self.count = self._outputs[:1], self._outputs[1:]
        self._as_tensor = torch.from_dlpack(self._outputs)
        self._on_gpu = stream.device.kind == "cuda"
        if self._on_gpu:
            self._kernel.load(stream.device)
        most = _MOST_ELEMENTS if self._on_gpu else 0
        bound = [each for each in binding.bound if each.grad.numel()]
        as_they_are = [it for it in bound if scale is None and it.weight.dtype == it.grad.dtype]
        self._large = [each for each in as_they_are if each.grad.numel() > most]
        large = {each.name for each in self._large}
        self._small = [each.parameter for each in bound if each.name not in large]
        self._bound = bound
        self._versions: dict[str, int] = {}  # which tell whether autograd has added to a large one
        self._unwritten: tuple[torch.Tensor, torch.Tensor | float] | None = None  # the loss and its count

    def backward(self, loss: torch.Tensor, count: torch.Tensor | float | None, keep: bool = False) -> None:
        """Without a count it is a term that will be put aside. `keep` leaves autograd's graph for another.

        torch's current stream must be ours, so that its allocator keeps the addresses that are passed.
        """
        for parameter in self._small:
            parameter.grad = None
        for name, parameter, _, grad, _ in self._large:
            parameter.grad, self._versions[name] = grad, grad._version
        if own := count is not None:
            self._unwritten = self._as_output(loss), self._as_output(count)
        try:
            # Handing the pass to autograd's own thread and back would take a fifth of a small eager step.
            with self._reporting(own) as unreported, torch.autograd.set_multithreading_enabled(False):
                (loss if self._scale is None else loss.float() * self._scale).backward(retain_graph=keep)
            self._add(self._bound)
            if unreported:  # one that has come twice was reported too early
                self._parameters.ready(*unreported)
        finally:
            self._unwritten = None
            self._binding.show_gradients()

    def count_nothing(self) -> None:
        """For a pass whose terms have all been put aside."""
        self._as_tensor.zero_()

    def _as_output(self, number: Any) -> Any:
        if not isinstance(number, torch.Tensor):
            return number
        as_it_is = self._on_gpu and number.is_cuda and number.dtype == self._as_tensor.dtype
        return number if as_it_is else number.detach().to(self._as_tensor)

    @contextmanager
    def _reporting(self, wanted: bool) -> Iterator[set[str]]:
        """On a host device the pass is a single piece of a stream's work, in which nothing can be marked."""
        unreported: set[str] = set()
        with ExitStack() as hooks:
            if wanted and self._on_gpu and self._parameters._listener is not None:
                arrived: dict[str, Bound] = {}
                ours = torch.cuda.current_stream().cuda_stream
                for each in self._bound:
                    if each.parameter.requires_grad:
                        hook = partial(self._arrive, ours, arrived, unreported, each)
                        hooks.enter_context(each.parameter.register_post_accumulate_grad_hook(hook))
            yield unreported

    def _arrive(
        self,
        ours: int,
        arrived: dict[str, Bound],
        unreported: set[str],
        bound: Bound,
        parameter: torch.Tensor,
    ) -> None:
        """A gradient from a stream of the module's own is left for the end."""
        unreported.add(bound.name)
        if torch.cuda.current_stream(parameter.device).cuda_stream != ours:
            return
        arrived[bound.name] = bound
        nbytes = sum(each.grad.nbytes for each in arrived.values())
        if len(arrived) == _A_LAUNCH or nbytes >= _MOST_BYTES_UNREPORTED:
            self._add(list(arrived.values()))
            for _, added, _, grad, _ in arrived.values():
                added.grad = grad if added.grad is grad else None
            self._parameters.ready(*arrived)
            unreported.difference_update(arrived)
            arrived.clear()

    def _add(self, bound: Sequence[Bound]) -> None:
        """The first call of a pass also writes the loss and its count, which an exchange needs as early."""
        parts: dict[int, list[int]] = {0: []}  # by type
        for name, parameter, _, grad, start in bound:
            if (new := parameter.grad) is None or (new is grad and grad._version == self._versions[name]):
                continue
            if new is not grad:
                if self._on_gpu and _is_plain(new, grad):
                    some = parts.setdefault(_TYPES.get(new.dtype, 0), [])
                    some += new.data_ptr(), start, new.numel()
                    continue
                grad.add_(new if self._scale is None else new.to(grad.dtype) / self._scale)
            if self._on_gpu:
                parts[0] += 0, start, 1
            else:
                grad[(0,) * grad.ndim].add_(0.0)
            self._versions[name] = grad._version
        outputs, self._unwritten = self._unwritten, None
        if outputs is not None and not self._on_gpu:
            self._as_tensor[0], self._as_tensor[1] = outputs
            return
        for kind, some in reversed(parts.items()):
            if some or outputs is not None:
                self._launch(kind, some, outputs)
                outputs = None

    def _launch(
        self, kind: int, parts: list[int], outputs: tuple[torch.Tensor, torch.Tensor | float] | None
    ) -> None:
        head: tuple[float, ...] = 0, 0, 0
        if outputs is not None:
            loss, count = outputs
            head = (
                loss.data_ptr(),
                *((count.data_ptr(), 0) if isinstance(count, torch.Tensor) else (0, count)),
            )
        head += 0 if self._scale is None else self._scale.data_ptr(), kind
        length, operands = 3 * _A_LAUNCH, (self._parameters.grads, self._outputs)
        with unchecked():  # it leaves alone the gradients that were reported, which an exchange may have
            for start in range(0, len(parts) or 1, length):
                some = parts[start : start + length]
                most = max(some[2::3], default=1)  # a small launch is quickest with a vector a thread
                blocks = min(-(-most // ((4 if most <= _MOST_ELEMENTS else 16) * _THREADS)), _MOST_BLOCKS)
                grid, padding = (blocks, 1 + len(some) // 3), [0] * (length - len(some))
                self._stream.launch(self._kernel, grid, _THREADS, *operands, *head, *some, *padding)


def _is_plain(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the kernel can add the first to the second."""
    if first.layout != torch.strided or not (first.dtype == second.dtype or first.dtype in _TYPES):
        return False
    if first.stride() == second.stride():
        return True
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(extent == 1 or one == other for extent, one, other in strides)
