"""Trains an MLP on handwritten digits, with gemm, three kernels and no framework."""

import itertools
import math
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import cudabind as cb
from command_line import choose_devices, data_and_epochs, digits_parser
from cudabind import train
from digit_data import Split

Floats = NDArray[np.float32]

# Each kernel has a NumPy twin, which host devices run in its place.


def add_bias(x: Floats, bias: Floats, rows: int, width: int, relu: bool) -> None:
    x += bias
    if relu:
        np.maximum(x, 0, out=x)


ADD_BIAS = cb.Kernel(
    """
    __global__ void add_bias(float* x, const float* bias, int rows, int width, bool relu) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= rows * width) return;
        float sum = x[i] + bias[i % width];
        x[i] = relu ? fmaxf(sum, 0) : sum;
    }
    """,
    twin=add_bias,
)


def softmax_loss(
    logits: Floats, labels: NDArray[np.int32], delta: Floats, loss: Floats, rows: int, classes: int
) -> None:
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    loss[0] = -log_p[np.arange(rows), labels].mean()
    delta[...] = (np.exp(log_p) - np.eye(classes)[labels]) / rows


SOFTMAX_LOSS = cb.Kernel(
    """
    // One block of 256 threads, which take rows in turn.
    __global__ void softmax_loss(const float* logits, const int* labels, float* delta, float* loss,
                                 int rows, int classes) {
        __shared__ float losses[256];
        float mine = 0;
        for (int row = threadIdx.x; row < rows; row += 256) {
            const float* z = logits + row * classes;
            float top = z[0], sum = 0;
            for (int c = 1; c < classes; c++) top = fmaxf(top, z[c]);
            for (int c = 0; c < classes; c++) sum += expf(z[c] - top);
            for (int c = 0; c < classes; c++)
                delta[row * classes + c] = (expf(z[c] - top) / sum - (c == labels[row])) / rows;
            mine += logf(sum) - (z[labels[row]] - top);
        }
        losses[threadIdx.x] = mine;
        for (int half = 128; half; half /= 2) {
            __syncthreads();
            if (threadIdx.x < half) losses[threadIdx.x] += losses[threadIdx.x + half];
        }
        if (threadIdx.x == 0) *loss = losses[0] / rows;
    }
    """,
    twin=softmax_loss,
)


def bias_backward(delta: Floats, y: Floats, bias_grad: Floats, rows: int, width: int, relu: bool) -> None:
    if relu:
        delta *= y > 0
    bias_grad += delta.sum(axis=0)


BIAS_BACKWARD = cb.Kernel(
    """
    // A block of 8 by 64 threads takes 8 columns back through the ReLU, and sums each of them.
    __global__ void bias_backward(float* delta, const float* y, float* bias_grad, int rows, int width,
                                  bool relu) {
        __shared__ float sums[64][8];
        int x = threadIdx.x, column = blockIdx.x * 8 + x;
        float mine = 0;
        for (int row = threadIdx.y; row < rows && column < width; row += 64) {
            int i = row * width + column;
            if (relu && y[i] <= 0) delta[i] = 0;
            mine += delta[i];
        }
        sums[threadIdx.y][x] = mine;
        for (int half = 32; half; half /= 2) {
            __syncthreads();
            if (threadIdx.y < half) sums[threadIdx.y][x] += sums[threadIdx.y + half][x];
        }
        if (threadIdx.y == 0 && column < width) bias_grad[column] += sums[0][x];
    }
    """,
    twin=bias_backward,
)


class MLP:
    """Dense layers with ReLUs between them, and a softmax loss. `widths` runs from inputs to classes."""

    replayable = True  # every pass enqueues the same work

    def __init__(self, stream: cb.Stream, widths: Sequence[int], batch_size: int, seed: int = 0) -> None:
        device = stream.device
        self.layers = range(len(widths) - 1)
        shapes: dict[str, tuple[int, ...]] = {}
        for i, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            shapes |= {f"w{i}": (inputs, outputs), f"b{i}": (outputs,)}
        self.parameters = train.Parameters(device, shapes)
        self.blas = cb.Blas(stream)
        self.outputs = [device.empty((batch_size, width), "float32") for width in widths[1:]]
        self.deltas = [device.empty((batch_size, width), "float32") for width in widths[1:]]
        self.loss = device.empty(1, "float32")
        with cb.Random(stream, seed) as random:
            for i in self.layers:
                random.normal(self.parameters.weight(f"w{i}"), std=math.sqrt(2 / widths[i]))

    def forward(self, stream: cb.Stream, x: cb.Buffer) -> list[cb.Buffer]:
        """Return the input, followed by each layer's output."""
        weight, values = self.parameters.weight, [x]
        for i in self.layers:
            y, relu = self.outputs[i][: len(x)], i != self.layers[-1]
            self.blas.gemm(values[i], weight(f"w{i}"), y)
            stream.launch(ADD_BIAS, math.ceil(y.size / 256), 256, y, weight(f"b{i}"), *y.shape, relu)
            values.append(y)
        return values

    def forward_backward(self, stream: cb.Stream, batch: Sequence[cb.Buffer]) -> cb.Buffer:
        x, labels = batch
        weight, grad = self.parameters.weight, self.parameters.grad
        values = self.forward(stream, x)
        deltas = [delta[: len(x)] for delta in self.deltas]
        stream.launch(SOFTMAX_LOSS, 1, 256, values[-1], labels, deltas[-1], self.loss, *values[-1].shape)
        for i in reversed(self.layers):
            delta, y, relu = deltas[i], values[i + 1], i != self.layers[-1]
            stream.launch(
                BIAS_BACKWARD, math.ceil(y.shape[1] / 8), (8, 64), delta, y, grad(f"b{i}"), *y.shape, relu
            )
            self.blas.gemm(values[i], delta, grad(f"w{i}"), transpose_a=True, beta=1)
            self.parameters.ready(f"w{i}", f"b{i}")
            if i:
                self.blas.gemm(delta, weight(f"w{i}"), deltas[i - 1], transpose_b=True)
        return self.loss


def accuracy(model: MLP, stream: cb.Stream, test: Split, batch_size: int) -> float:
    with train.Prefetcher(train.ArraySource((test.images,), batch_size, epochs=1), stream) as batches:
        logits = np.concatenate([stream.download(model.forward(stream, x)[-1]) for (x,) in batches])
    return float(np.mean(logits.argmax(axis=1) == test.labels))


def fit(worker: train.Worker, training: Split, test: Split, epochs: int) -> float | None:
    """One worker's share of the training. Rank 0 shows progress, and returns the test accuracy."""
    stream, batch_size = worker.stream, math.ceil(128 / worker.size)
    classes = int(max(training.labels.max(), test.labels.max())) + 1
    model = MLP(stream, [training.images.shape[1], 512, 512, classes], batch_size)
    source = train.ArraySource(training, batch_size, shuffle=True, rank=worker.rank, size=worker.size)
    steps = epochs * source.batches_per_epoch
    optimizer = train.SGD(train.schedules.Poly(0.05, power=1, max_iter=steps), momentum=0.9)
    with (
        train.Prefetcher(source, stream) as batches,
        train.Solver(
            model,
            batches,
            optimizer,
            stream=stream,
            comm=worker.comm,
            max_iter=steps,
            callbacks=[train.Progress()],
        ) as solver,
    ):
        solver.solve()
    return accuracy(model, stream, test, batch_size) if worker.rank == 0 else None


def main(argv: Sequence[str] | None = None) -> None:
    args = digits_parser(__doc__, workers=1).parse_args(argv)
    try:
        devices = choose_devices(args.device, args.workers)
        (training, test), epochs = data_and_epochs(args)
        where = "the GPU" if devices[0].kind == "cuda" else "host devices"
        print(
            f"training on {where} ({', '.join(map(str, devices))}) with {len(training.labels)} images",
            flush=True,
        )
        results = train.run_workers(devices, lambda worker: fit(worker, training, test, epochs))
    except (cb.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"test accuracy {results[0]:.4f}")


if __name__ == "__main__":
    main()
