"""Threshold-encoded updates.

A message is int32. Its header has how many elements were at the threshold or past it, and the threshold's
float32 bits. A bitmap follows with two bits an element, 1 for plus and 2 for minus, from the low bits up.
A sparse message instead has ±(index + 1) for the first so many of those elements as it has room for.
"""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Kernel, Stream
from cudabind.train.checks import within
from cudabind.train.distributed.exchanges.replica import Replica, Sharing
from cudabind.train.optim.parameters import for_each_real

THREADS, HEADER = 256, 4
WANTED, STEP = range(2)  # in the header
THRESHOLD, PEAK, ROOM, LATELY = range(4)  # in the state, which is float64
_MOST_WEIGHTS = 2**31 - 2**20  # an entry of a sparse message is an int32
_MOST_TILES = 1024
_STEPS_BETWEEN_CHOICES = 16
_HEADROOM, _LEAST_ROOM = 1.25, 16
# With this part of the weights at the threshold, it doubles. They would lag, and the residuals wind up.
_CROWDED = 0.25
_DEEPEST_FALL = 2.0**-16  # of the threshold, so that it is soon back after steps that changed nothing

# A threshold is cut to 8 significant bits, so that taking it from up to 65,536 times as much is exact.
_PRELUDE = f"""
enum {{ WANTED, STEP }};
enum {{ THRESHOLD, PEAK, ROOM, LATELY }};
constexpr int THREADS = {THREADS}, HEADER = {HEADER};
struct alignas(16) Quad {{ REAL lane[4]; }};

__device__ float step_of(const double* state) {{
    return __uint_as_float(__float_as_uint(state[THRESHOLD]) + 0x8000 & 0xffff0000);
}}

// Returns the sum over the block's earlier threads.
__device__ int scan(int mine, int& total) {{
    __shared__ int warps[THREADS / 32];
    int sum = mine, lane = threadIdx.x % 32;
    for (int shift = 1; shift < 32; shift *= 2) {{
        int earlier = __shfl_up_sync(~0u, sum, shift);
        if (lane >= shift) sum += earlier;
    }}
    __syncthreads();
    if (lane == 31) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    total = 0;
    for (int warp = 0; warp < THREADS / 32; warp++) {{
        if (warp == threadIdx.x / 32) sum += total;
        total += warps[warp];
    }}
    return sum - mine;
}}
"""

_ENCODE = """
// Moves the step's update from the weights to the residual, and from there to the bitmap. A block has a tile.
__global__ void encode(REAL* __restrict__ weights, const REAL* __restrict__ before,
                       REAL* __restrict__ residual, int* __restrict__ bitmap, int* counts,
                       const REAL* share, const double* state, int quads, int tile) {
    REAL step = step_of(state), factor = *share;
    int count = 0, end = min((blockIdx.x + 1) * tile, quads), total;
    #pragma unroll 2
    for (int i = blockIdx.x * tile + threadIdx.x; i < end; i += THREADS) {
        Quad now = ((Quad*)weights)[i], old = ((const Quad*)before)[i], rest = ((Quad*)residual)[i];
        unsigned codes = 0;
        #pragma unroll
        for (int k = 0; k < 4; k++) {
            REAL value = rest.lane[k] + factor * (now.lane[k] - old.lane[k]);
            int up = value >= step, down = value <= -step;
            rest.lane[k] = value - (up - down) * step;
            codes |= (up | down << 1) << 2 * k;
        }
        ((Quad*)weights)[i] = old;
        ((Quad*)residual)[i] = rest;
        ((unsigned char*)(bitmap + HEADER))[i] = codes;
        count += __popc(codes);
    }
    scan(count, total);
    if (!threadIdx.x) counts[blockIdx.x] = total;
}
"""

_PACK = """
// Writes the header. With room, it lists the bitmap in order, and gives back what does not fit.
__global__ void pack(int* message, const int* bitmap, const int* counts, REAL* residual,
                     const double* state, int quads, int tile, int tiles, int room) {
    int earlier = 0, all = 0, place, wanted, total;
    for (int other = threadIdx.x; other < tiles; other += THREADS) {
        all += counts[other];
        if (other < blockIdx.x) earlier += counts[other];
    }
    scan(earlier, place);
    scan(all, wanted);
    float step = step_of(state);
    if (!blockIdx.x && !threadIdx.x) *(int4*)message = make_int4(wanted, __float_as_int(step), 0, 0);
    if (!room) return;
    // A thread takes 8 quads at a time, which every length is a multiple of.
    const unsigned long long* words = (const unsigned long long*)(bitmap + HEADER);
    int end = min((blockIdx.x + 1) * tile, quads) / 8;
    for (int first = blockIdx.x * tile / 8; first < end; first += THREADS, place += total) {
        int word = first + threadIdx.x;
        unsigned long long codes = word < end ? words[word] : 0;
        for (int at = place + scan(__popcll(codes), total); codes; codes &= codes - 1, at++) {
            int bit = __ffsll(codes) - 1, index = word * 32 + bit / 2, sign = bit % 2 ? -1 : 1;
            if (at < room) message[HEADER + at] = sign * (index + 1);
            else residual[index] += sign * (REAL)step;
        }
    }
}
"""

_DECODE = """
// One message a launch, so that all ranks add in the same order.
__global__ void decode(REAL* weights, const int* message, int quads, int room) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    REAL step = __int_as_float(message[STEP]);
    if (room) {
        if (i >= min(message[WANTED], room)) return;
        int entry = message[HEADER + i];
        weights[abs(entry) - 1] += entry > 0 ? step : -step;
    } else if (int codes = i < quads ? ((const unsigned char*)(message + HEADER))[i] : 0) {
        Quad quad = ((Quad*)weights)[i];
        for (int k = 0; k < 4; k++) quad.lane[k] += ((codes >> 2 * k & 1) - (codes >> 2 * k + 1 & 1)) * step;
        ((Quad*)weights)[i] = quad;
    }
}
"""

_ADAPT = """
// By the fullest message, so that all ranks keep the same threshold. Each rise makes the next steps quiet
// for a while, and falling at once for that would leave it swinging, with every other message full.
__global__ void adapt(double* state, const int* messages, int length, int size, double fewest, double most,
                      double crowded, double decay, double least_threshold) {
    int wanted = 0;
    for (int rank = 0; rank < size; rank++) wanted = max(wanted, messages[(size_t)rank * length + WANTED]);
    state[PEAK] = fmax(state[PEAK], (double)wanted);
    state[LATELY] = fmax(0.75 * state[LATELY], (double)wanted);
    if (state[LATELY] < fewest) state[THRESHOLD] = fmax(state[THRESHOLD] * decay, least_threshold);
    if (wanted > most) state[THRESHOLD] /= wanted > crowded ? 0.5 : decay;
}
"""

Array = NDArray[Any]
_SHIFTS = np.arange(0, 8, 2, dtype=np.uint8)
_SIGNS = np.array([0, 1, -1, 0], np.int8)[np.arange(256)[:, None] >> _SHIFTS & 3]  # of each byte's elements


def _step_of(state: Array) -> np.float32:
    bits = state[THRESHOLD : THRESHOLD + 1].astype(np.float32).view(np.uint32)
    return np.float32((bits + 0x8000 & 0xFFFF0000).view(np.float32)[0])


def _signs_in(bitmap: Array) -> Array:
    return np.take(_SIGNS, bitmap[HEADER:].view(np.uint8), axis=0).reshape(-1)


def _encode(
    weights: Array, before: Array, residual: Array, bitmap: Array, counts: Array, share: Array, state: Array,
    quads: int, tile: int,
) -> None:  # fmt: skip
    residual += share * (weights - before)
    weights[...] = before
    step = _step_of(state)
    up, down = residual >= step, residual <= -step
    residual -= (up.view(np.int8) - down.view(np.int8)) * step
    bitmap[HEADER:] = np.packbits(np.stack([up, down], axis=1), bitorder="little").view(np.int32)
    counts[...] = [
        np.count_nonzero(part) for part in np.split(up | down, range(4 * tile, 4 * quads, 4 * tile))
    ]


def _pack(
    message: Array, bitmap: Array, counts: Array, residual: Array, state: Array, quads: int, tile: int,
    tiles: int, room: int,
) -> None:  # fmt: skip
    step = _step_of(state)
    message[:HEADER] = counts.sum(), step.view(np.int32), 0, 0
    if room:
        signs = _signs_in(bitmap)
        sent, rest = np.split(np.flatnonzero(signs), [room])
        message[HEADER : HEADER + len(sent)] = signs[sent] * (sent + 1)
        residual[rest] += signs[rest] * step


def _decode(weights: Array, message: Array, quads: int, room: int) -> None:
    step = message[STEP].view(np.float32)
    if room:
        entries = message[HEADER:][: message[WANTED]]
        weights[abs(entries) - 1] += np.where(entries > 0, step, -step)
    else:
        weights += _signs_in(message) * step


def _adapt(
    state: Array, messages: Array, length: int, size: int, fewest: float, most: float, crowded: float,
    decay: float, least_threshold: float,
) -> None:  # fmt: skip
    wanted = messages[:, WANTED].max()
    state[PEAK] = max(state[PEAK], wanted)
    state[LATELY] = max(0.75 * state[LATELY], wanted)
    if state[LATELY] < fewest:
        state[THRESHOLD] = max(state[THRESHOLD] * decay, least_threshold)
    if wanted > most:
        state[THRESHOLD] /= 0.5 if wanted > crowded else decay


ENCODE = for_each_real(_PRELUDE + _ENCODE, _encode)
PACK = for_each_real(_PRELUDE + _PACK, _pack)
DECODE = for_each_real(_PRELUDE + _DECODE, _decode)
ADAPT = Kernel((_PRELUDE + _ADAPT).replace("REAL", "float"), twin=_adapt)


@dataclass(frozen=True)
class EncodedUpdates:
    """An exchange that sends only the large parts of each rank's update, as signs.

    Each rank adds its own update, weighted by its count, to a residual. Where that has reached the threshold,
    the rank sends plus or minus the threshold, which all ranks add to their weights. Every 16 steps the host
    waits for the device, to size the messages.

    Args:
        threshold: Its first value. It is rounded to 8 significant bits.
        density: The least and the most of the weights, as fractions, that should reach the threshold in the
            fullest message. None keeps the threshold fixed.
        decay: The threshold is divided by this after a step above `density[1]`, or doubled if over a quarter
            of the weights reached it. It is multiplied by this while recent steps were below `density[0]`,
            down to 1/65,536 of its first value.

    Raises:
        ValueError: A setting is out of range.
        TypeError: `density` is neither a pair nor None.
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
        self._encode, self._pack, self._decode = (it[weights.dtype.name] for it in (ENCODE, PACK, DECODE))
        for kernel in (self._encode, self._pack, self._decode):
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
        ADAPT.load(stream.device)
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
        stream.launch(ADAPT, 1, 1, encoder.state, messages, message.size, size, *self._adapting)
