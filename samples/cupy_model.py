"""Trains a two-layer network that is written in CuPy, on handwritten digits. Needs a GPU."""

import sys
from collections.abc import Mapping, Sequence

import cupy as cp

import cudabind as cb
from cudabind import train
from digit_data import bundled_digits

BATCH_SIZE, HIDDEN, CLASSES = 64, 128, 10


class CupyNetwork:
    """CuPy refuses to call cuBLAS in a capture, so the products go through `cb.Blas`."""

    replayable = True  # every pass enqueues the same work

    def __init__(self, stream: cb.Stream, inputs: int) -> None:
        device = stream.device
        shapes = {"w1": (inputs, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, CLASSES), "b2": (CLASSES,)}
        self.parameters = train.Parameters(device, shapes, decay_mult={"b*": 0})
        self.blas = cb.Blas(stream)
        self.theirs = cp.cuda.Stream.from_external(stream)
        # A graph goes on using the temporary arrays of its capture, so they must be nobody else's.
        self.pool = cp.cuda.MemoryPool()
        self.hidden, self.back = (device.empty((BATCH_SIZE, HIDDEN), "float32") for _ in range(2))
        self.logits = device.empty((BATCH_SIZE, CLASSES), "float32")
        self.means = {name: device.empty(1, "float32") for name in ("loss", "accuracy")}
        with cb.Random(stream, seed=0) as random:
            random.normal(self.parameters.weight("w1"), std=(2 / inputs) ** 0.5)
            random.normal(self.parameters.weight("w2"), std=HIDDEN**-0.5)

    def run(self, batch: Sequence[cb.Buffer], learn: bool) -> None:
        weight, grad, gemm, view = (
            self.parameters.weight,
            self.parameters.grad,
            self.blas.gemm,
            cp.from_dlpack,
        )
        x, rows = batch[0], len(batch[0])
        hidden, logits, back = self.hidden[:rows], self.logits[:rows], self.back[:rows]
        with self.theirs, cp.cuda.using_allocator(self.pool.malloc):
            h, z, labels = view(hidden), view(logits), view(batch[1])
            gemm(x, weight("w1"), hidden)
            cp.maximum(h + view(weight("b1")), 0, out=h)
            gemm(hidden, weight("w2"), logits)
            z += view(weight("b2"))
            z -= z.max(axis=1, keepdims=True)
            z -= cp.log(cp.exp(z).sum(axis=1, keepdims=True))
            right = labels[:, None] == cp.arange(CLASSES)
            view(self.means["loss"])[...] = -(z * right).sum() / rows
            if not learn:
                view(self.means["accuracy"])[...] = (z.argmax(axis=1) == labels).mean()
                return
            z[...] = (cp.exp(z) - right) / rows
            view(grad("b2"))[...] += z.sum(axis=0)
            gemm(hidden, logits, grad("w2"), transpose_a=True, beta=1)
            gemm(logits, weight("w2"), back, transpose_b=True)
            view(back)[...] *= h > 0
            view(grad("b1"))[...] += view(back).sum(axis=0)
            gemm(x, back, grad("w1"), transpose_a=True, beta=1)

    def forward_backward(self, stream: cb.Stream, batch: Sequence[cb.Buffer]) -> cb.Buffer:
        stream.submit(self.run, batch, True, writes=[self.parameters.grads, *self.means.values()])
        return self.means["loss"]

    def evaluate(self, stream: cb.Stream, batch: Sequence[cb.Buffer]) -> Mapping[str, cb.Buffer]:
        stream.submit(self.run, batch, False, writes=self.means.values())
        return self.means


def main(graphs: bool = True) -> None:
    training, test = bundled_digits()
    stream, steps = cb.Device("cuda").stream(), 600
    model = CupyNetwork(stream, training.images.shape[1])
    rate = train.schedules.Warmup(train.schedules.Cosine(0.01, steps), 20)
    with (
        train.Prefetcher(train.ArraySource(training, BATCH_SIZE, shuffle=True), stream) as batches,
        train.Prefetcher(train.ArraySource(test, BATCH_SIZE), stream) as tests,
        train.Solver(
            model,
            batches,
            train.AdamW(rate, clip_norm=1),
            stream=stream,
            max_iter=steps,
            average_loss=20,
            callbacks=[train.Log(200), train.Evaluate(tests, 200)],
            graphs=graphs,
        ) as solver,
    ):
        solver.solve()


if __name__ == "__main__":
    try:
        main()
    except cb.Unavailable as error:
        sys.exit(f"error: {error}")
