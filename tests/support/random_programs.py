"""Random programs of streams, events, copies, drops and collectives, with their own account of what races.

That account is reachability in the graph of a program's steps, and shares nothing with the checker's clocks.
"""

import random
from dataclasses import dataclass

import numpy as np

from support.kernels import axpy

LENGTH, STREAMS, EVENTS, ON_DEVICE, PINNED = 12, 3, 2, 3, 2
ACTIONS = (
    "copy", "copy", "fill", "launch", "replay", "upload", "download", "numpy", "collective", "collective",
    "record", "wait for event", "drop buffer", "drop stream",
)  # fmt: skip


@dataclass(frozen=True)
class View:
    buffer: tuple  # a rank, or "pinned", and a number
    start: int = 0
    stop: int = LENGTH

    def meets(self, other):
        return self.buffer == other.buffer and max(self.start, other.start) < min(self.stop, other.stop)


@dataclass(frozen=True)
class Part:
    """What a step does on one stream or, without one, on the host. A stream is a rank and a number."""

    stream: tuple | None
    reads: tuple = ()
    writes: tuple = ()

    def conflicts(self, other):
        pairs = [(self.writes, other.reads + other.writes), (self.reads, other.writes)]
        return any(one.meets(two) for ours, theirs in pairs for one in ours for two in theirs)


@dataclass(frozen=True)
class Step:
    action: str
    parts: tuple = ()
    value: object = None  # a number, or the stream, event or buffer that is meant

    @property
    def is_wait(self):
        return "wait" in self.action or "synchronize" in self.action


class Order:
    """For each stream, event and the host, the set of the earlier parts that it is behind."""

    def __init__(self):
        self.parts, self.behind, self.host = [], {}, frozenset()

    def _of(self, place):
        return self.behind.get(place, frozenset())

    def unordered(self, step):
        """Pairs of one of the step's parts and an earlier one that it races with."""
        return [
            (part, earlier)
            for part in step.parts
            for number, earlier in enumerate(self.parts)
            if number not in self.host | self._of(part.stream) and part.conflicts(earlier)
        ]

    def add(self, step):
        action, streams = step.action, [part.stream for part in step.parts]
        if action == "record":
            self.behind[step.value] = self._of(streams[0])
        elif action in ("wait for event", "wait for stream"):
            self.behind[streams[0]] = self._of(streams[0]) | self._of(step.value)
        elif action in ("synchronize event", "synchronize stream"):
            self.host |= self._of(step.value)
        elif action == "drop stream":
            self.behind[step.value] = frozenset()
            self.parts = [
                Part("gone", it.reads, it.writes) if it.stream == step.value else it for it in self.parts
            ]
        elif streams != [None]:
            sent = frozenset().union(*(self._of(part.stream) for part in step.parts if part.reads))
            for part in step.parts:
                self.behind[part.stream] = (
                    self._of(part.stream) | {len(self.parts)} | (sent if part.writes else set())
                )
                self.parts.append(part)
            if action == "download":
                self.host |= self._of(streams[0])

    def drop_buffer(self, buffer):
        def others(views):
            return tuple(view for view in views if view.buffer != buffer)

        self.parts = [Part(it.stream, others(it.reads), others(it.writes)) for it in self.parts]


def first_race(program):
    """The number of the step that races with an earlier one, or None."""
    order = Order()
    for number, step in enumerate(program):
        if step.action == "drop buffer":
            order.drop_buffer(step.value)
        if order.unordered(step):
            return number
        order.add(step)
    return None


class Writer:
    def __init__(self, seed, ranks):
        self._random, self._ranks, self._order, self.program = random.Random(seed), ranks, Order(), []

    def _stream(self, rank=None):
        return self._random.randrange(self._ranks) if rank is None else rank, self._random.randrange(STREAMS)

    def _event(self, rank):
        return "event", rank, self._random.randrange(EVENTS)

    def _view(self, owner, length):
        start = self._random.randint(0, LENGTH - length)
        return View(
            (owner, self._random.randrange(PINNED if owner == "pinned" else ON_DEVICE)), start, start + length
        )

    def _draw(self):
        pick, length, value = (
            self._random.choice,
            self._random.randint(1, LENGTH // 2),
            self._random.randint(1, 9),
        )
        rank, _ = stream = self._stream()
        one, two = (self._view(pick([rank, rank, "pinned"]), length) for _ in range(2))
        action = pick(ACTIONS)
        match action:
            case "copy" | "launch" | "replay" if not one.meets(two):
                return Step(action, (Part(stream, (one,), (two,)),))
            case "fill" | "upload":
                return Step(action, (Part(stream, (), (one,)),), value)
            case "download":
                return Step(action, (Part(stream, (one,)),))
            case "numpy":
                return Step(action, (Part(None, (), (self._view("pinned", length),)),), value)
            case "collective":
                views = [(self._stream(each), (self._view(each, length),)) for each in range(self._ranks)]
                if value % 2:
                    return Step("all_reduce", tuple(Part(on, view, view) for on, view in views))
                parts = (Part(on, view) if on[0] == rank else Part(on, (), view) for on, view in views)
                return Step("broadcast", tuple(parts), rank)
            case "record":
                return Step(action, (Part(stream),), self._event(rank))
            case "wait for event":
                return Step(action, (Part(stream),), self._event(self._stream()[0]))
            case "drop buffer":
                return Step(action, (Part(stream, (), (View(one.buffer),)),), one.buffer)
            case "drop stream":
                return Step(action, (), stream)
        return self._draw()

    def _append(self, step):
        self.program.append(step)
        self._order.add(step)

    def _order_after(self, waiting, awaited):
        by_event, on_host = self._random.random() < 0.5, waiting is None or self._random.random() < 0.15
        if by_event:
            self._append(Step("record", (Part(awaited),), awaited := self._event(awaited[0])))
        kind = "event" if by_event else "stream"
        self._append(
            Step(f"synchronize {kind}", (), awaited)
            if on_host
            else Step(f"wait for {kind}", (Part(waiting),), awaited)
        )

    def write(self, count):
        """A well-ordered program."""
        for _ in range(count):
            step = self._draw()
            if step.action == "drop buffer":
                self._order.drop_buffer(step.value)
            if step.action == "drop stream":  # or nothing could wait for its work any more
                self._order_after((step.value[0], (step.value[1] + 1) % STREAMS), step.value)
            while races := self._order.unordered(step):
                part, earlier = self._random.choice(races)
                self._order_after(part.stream, self._heir_of(earlier))
            self._append(step)
        return self.program

    def _heir_of(self, part):
        """A stream that is behind this part, which need not be its own."""
        number = next(number for number, each in enumerate(self._order.parts) if each is part)
        behind = self._order.behind.items()
        return self._random.choice([place for place, parts in behind if len(place) == 2 and number in parts])


def _buffers(ranks):
    return [(rank, number) for rank in range(ranks) for number in range(ON_DEVICE)] + [
        ("pinned", number) for number in range(PINNED)
    ]


def in_sequence(program, ranks):
    """What the host reads on the way, and all buffers at the end, if the steps run one at a time."""
    arrays, read = {name: np.ones(LENGTH, "float32") for name in _buffers(ranks)}, []
    for step in program:
        sources, targets = (
            [
                arrays[view.buffer][view.start : view.stop]
                for part in step.parts
                for view in getattr(part, side)
            ]
            for side in ("reads", "writes")
        )
        if step.action in ("download", "numpy"):
            read.append((sources + targets)[0].tolist())
        for target, total in zip(targets, [sum(sources)] * len(targets), strict=True):
            if step.action in ("launch", "replay"):
                target += total
            else:
                target[:] = total if sources else 0 if step.action == "drop buffer" else step.value
    return read + [array.tolist() for array in arrays.values()]


class Run:
    """A program's steps on real streams. `comms` has one for each rank."""

    def __init__(self, comms):
        self._comms, self._devices, self._read = comms, [comm.device for comm in comms], []
        self._buffers = {name: self._allocate(name, None) for name in _buffers(len(comms))}
        self._places = {}
        for rank, device in enumerate(self._devices):
            self._places |= {(rank, number): device.stream() for number in range(STREAMS)}
            self._places |= {("event", rank, number): device.event() for number in range(EVENTS)}
        for buffer in self._buffers.values():
            with buffer.device.stream() as stream:
                stream.fill(buffer, 1)
                stream.synchronize()

    def _allocate(self, name, stream):
        if name[0] == "pinned":
            return self._devices[0].pinned(LENGTH, "float32")
        return self._devices[name[0]].empty(LENGTH, "float32", stream)

    def _operands(self, part):
        return [self._buffers[view.buffer][view.start : view.stop] for view in part.writes + part.reads]

    def do(self, step):
        part = step.parts[0] if step.parts else Part(None)
        stream, operands, place = (
            self._places.get(part.stream),
            self._operands(part),
            self._places.get(step.value),
        )
        match step.action:
            case "copy":
                stream.copy(*operands)
            case "fill":
                stream.fill(*operands, step.value)
            case "launch":
                axpy(stream, *operands)
            case "replay":
                with stream.device.stream() as own, own.capture() as graph:
                    axpy(own, *operands)
                stream.replay(graph)
            case "upload":
                stream.copy(*operands, np.full(operands[0].size, step.value, "float32"))
            case "download":
                self._read.append(stream.download(*operands).tolist())
            case "numpy":
                self._read.append((array := operands[0].numpy()).tolist())
                array[:] = step.value
            case "all_reduce" | "broadcast":
                with self._comms[0].group():
                    for comm, own in zip(self._comms, step.parts, strict=True):
                        how = "sum" if step.action == "all_reduce" else step.value
                        getattr(comm, step.action)(
                            self._operands(own)[0], how, stream=self._places[own.stream]
                        )
            case "record":
                stream.record(place)
            case "wait for event" | "wait for stream":
                stream.wait(place)
            case "synchronize event" | "synchronize stream":
                place.synchronize()
            case "drop buffer":
                del operands, self._buffers[step.value]  # first, so that its memory can come back at once
                self._buffers[step.value] = self._allocate(step.value, stream)
                stream.fill(self._buffers[step.value], 0)
            case "drop stream":
                self._places[step.value] = place.device.stream()

    def finish(self):
        for device in self._devices:
            device.synchronize()
        buffers = (self._buffers[name] for name in _buffers(len(self._comms)))
        return self._read + [buffer.device.stream().download(buffer).tolist() for buffer in buffers]
