"""Dynamic loss scaling for float16, with `torch.amp.GradScaler`'s rule but without a wait for the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cudabind.core import Buffer, Kernel, Stream

_FIRST, _LEAST, _MOST, _STEPS_TO_GROW = 2.0**16, 2.0**-8, 2.0**64, 2000

# The state is the scale, and the finite steps since it changed.
_SOURCE = f"""
__global__ void adapt_scale(float* state, const float* finite) {{
    state[1] = *finite ? state[1] + 1 : 0;
    if (!*finite) state[0] = fmaxf(state[0] / 2, {_LEAST});
    if (state[1] == {_STEPS_TO_GROW}) state[0] = fminf(state[0] * 2, {_MOST}), state[1] = 0;
}}
"""


def _adapt_scale(state: NDArray[Any], finite: NDArray[Any]) -> None:
    state[:] = (state[0], state[1] + 1) if finite.item() else (max(state[0] / 2, _LEAST), 0)
    if state[1] == _STEPS_TO_GROW:
        state[:] = min(state[0] * 2, _MOST), 0


ADAPT_SCALE = Kernel(_SOURCE, twin=_adapt_scale)


class LossScale:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._state = stream, stream.upload(np.array([_FIRST, 0], np.float32))
        self.tensor = torch.from_dlpack(self._state)[0]
        ADAPT_SCALE.load(stream.device)

    def adapt(self, finite: Buffer) -> None:
        self._stream.launch(ADAPT_SCALE, 1, 1, self._state, finite)

    def save(self) -> list[float]:
        state: list[float] = self._stream.download(self._state).tolist()
        return state

    def load(self, state: list[float]) -> None:
        self._stream.copy(self._state, np.array(state, np.float32))
