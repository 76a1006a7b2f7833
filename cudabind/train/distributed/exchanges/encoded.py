"""Threshold-encoded updates."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial

from cudabind.core import Buffer, Stream
from cudabind.train.checks import within
from cudabind.train.distributed.exchanges import threshold_kernels as kernels
from cudabind.train.distributed.exchanges.replica import Replica, Sharing
from cudabind.train.distributed.exchanges.threshold_kernels import HEADER, PEAK, ROOM, THREADS, THRESHOLD

_MOST_WEIGHTS = 2**31 - 2**20  # an entry of a sparse message is an int32
_MOST_TILES = 1024
_STEPS_BETWEEN_CHOICES = 16
_HEADROOM, _LEAST_ROOM = 1.25, 16
# With this part of the weights at the threshold, it doubles. They would lag, and the residuals wind up.
_CROWDED = 0.25
_DEEPEST_FALL = 2.0**-16  # of the threshold, so that it is soon back after steps that changed nothing


@dataclass(frozen=True)
class EncodedUpdates:
    """Each rank works out an update of its own, and adds it to a residual, weighted by its count. Where that
    has reached the threshold, it sends plus or minus the threshold, which all ranks add to their weights.

    The threshold grows after a step in which a larger part of the weights than `density[1]` reached it, and
    shrinks by `decay` while recent steps had less than `density[0]`. With `density=None` it is fixed.
    """

    threshold: float = 1e-4
    _: KW_ONLY
    density: tuple[float, float] | None = (1e-4, 1e-2)
    decay: float = 0.5 ** (1 / 20)

    def __post_init__(self) -> None:
        within(1e-30, 1e30, "threshold", self.threshold)
        within(0.5, 1, "decay", self.decay)
        if self.density is not None:
            if not isinstance(self.density, tuple | list) or len(self.density) != 2:
                raise TypeError(f"density must be a pair of numbers, or None, not {self.density!r}")
            within(within(0, 1, "density[0]", self.density[0]), 1, "density[1]", self.density[1])

    def start(self, replica: Replica) -> Sharing:
        """A solver calls this: see `Exchange`."""
        return _Encoding(self, replica)


class Encoder:
    """One rank's residual and messages. A message's `room` is in entries, and 0 for a bitmap."""

    def __init__(self, stream: Stream, weights: Buffer) -> None:
        if weights.size > _MOST_WEIGHTS:
            raise ValueError(f"at most {_MOST_WEIGHTS} weights can be encoded, not {weights.size}")
        self._stream, self._weights, device = stream, weights, stream.device
        self._quads, self.words = weights.size // 4, weights.size // 16
        self._tile = -(-self._quads // (_MOST_TILES * THREADS)) * THREADS
        self.before = device.empty(weights.shape, weights.dtype, stream)
        self.residual = device.zeros(weights.shape, weights.dtype, stream)
        self.state = device.zeros(4, "float64", stream)
        self._bitmap, self._sparse = (device.zeros(HEADER + self.words, "int32", stream) for _ in range(2))
        self._counts = device.empty(-(-self._quads // self._tile), "int32", stream)
        self._encode, self._pack, self._decode = loaded = [
            each[weights.dtype.name] for each in (kernels.ENCODE, kernels.PACK, kernels.DECODE)
        ]
        for kernel in loaded:
            kernel.load(device)

    def encode(self, share: Buffer, room: int) -> Buffer:
        """Take the weights back to `before`, and return the message for `share` of their change."""
        launch, tiles, shape = self._stream.launch, self._counts.size, (self._quads, self._tile)
        message = self._sparse[: HEADER + room] if room else self._bitmap
        launch(
            *(self._encode, tiles, THREADS, self._weights, self.before, self.residual),
            *(self._bitmap, self._counts, share, self.state, *shape),
        )
        launch(
            *(self._pack, tiles if room else 1, THREADS, message, self._bitmap, self._counts),
            *(self.residual, self.state, *shape, tiles, room),
        )
        return message

    def decode(self, message: Buffer, room: int) -> None:
        blocks = -(-(room or self._quads) // THREADS)
        self._stream.launch(self._decode, blocks, THREADS, self._weights, message, self._quads, room)


class _Encoding(Sharing):
    """A collective's size is fixed when it is enqueued. So now and then the host waits, and sizes the next
    steps' messages by the fullest of the last ones, which all ranks have seen."""

    def __init__(self, settings: EncodedUpdates, replica: Replica) -> None:
        self._settings, self._replica = settings, replica
        stream, weights = replica.stream, replica.parameters.weights
        self._encoder = encoder = Encoder(stream, weights)
        self._inbox = stream.device.empty(replica.comm.size * (HEADER + encoder.words), "int32", stream)
        kernels.ADAPT.load(stream.device)
        count = sum(map(math.prod, replica.parameters.shapes.values()))
        bounds = [count * part for part in settings.density] if settings.density else [0, math.inf]
        self._adapting = *bounds, count * _CROWDED, settings.decay, settings.threshold * _DEEPEST_FALL
        replica.keep("residual", encoder.residual, by_parameter=True)
        replica.keep("encoder", encoder.state)
        replica.keep_optimizer_state()
        self.reset()

    def reset(self) -> None:
        fill, encoder = self._replica.stream.fill, self._encoder
        fill(encoder.residual, 0)
        fill(encoder.state, 0)
        fill(encoder.state[THRESHOLD], self._settings.threshold)
        fill(encoder.state[PEAK], encoder.words)
        self._room: int | None = None

    def step(self) -> None:
        replica, state = self._replica, self._encoder.state
        if self._room is None and self._settings.density is None:  # a snapshot may have brought another
            replica.stream.fill(state[THRESHOLD], self._settings.threshold)
        if not replica.iteration % _STEPS_BETWEEN_CHOICES:
            self._room = self._room_for(replica.stream.download(state, replica.timeout)[PEAK])
            replica.stream.fill(state[ROOM], self._room)
            replica.stream.fill(state[PEAK], 0)
        elif self._room is None:
            self._room = int(replica.stream.download(state, replica.timeout)[ROOM])
        replica.run(self._room, partial(self._enqueue, self._room))

    def _room_for(self, entries: float) -> int:
        """In steps of half an octave, so that few graphs serve."""
        room = math.ceil(2 ** (math.ceil(2 * math.log2(max(_HEADROOM * entries, _LEAST_ROOM))) / 2))
        return room if room < self._encoder.words else 0

    def _enqueue(self, room: int) -> None:
        replica, encoder = self._replica, self._encoder
        stream, size = replica.stream, replica.comm.size
        stream.copy(encoder.before, replica.parameters.weights)
        replica.update()
        message = encoder.encode(replica.share, room)
        messages = self._inbox[: size * message.size].view((size, message.size))
        replica.all_gather(message, out=messages)
        for rank in range(size):
            encoder.decode(messages[rank], room)
        stream.launch(kernels.ADAPT, 1, 1, encoder.state, messages, message.size, size, *self._adapting)
