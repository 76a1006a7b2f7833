"""A linear model, and the same training in float64 NumPy as its reference."""

import numpy as np

import cudabind as cb
from cudabind import train

FEATURES = 5


def _half_mean_square(error, loss, rows):
    loss[0] = np.mean(error**2) / 2


LOSS = cb.Kernel(
    """
    __global__ void half_mean_square(const float* error, float* loss, int rows) {
        float sum = 0;
        for (int row = 0; row < rows; row++) sum += error[row] * error[row];
        *loss = sum / rows / 2;
    }
    """,
    twin=_half_mean_square,
)


def data(rows):
    random = np.random.default_rng(rows)
    return random.normal(size=(rows, FEATURES)).astype("float32"), random.normal(size=(rows, 1)).astype(
        "float32"
    )


class LeastSquares:
    replayable = True

    def __init__(self, stream, start=1.0):
        self.parameters = train.Parameters(stream.device, {"w": (FEATURES, 1)})
        stream.fill(self.parameters.weight("w"), start)
        self.blas = cb.Blas(stream)
        self.errors = stream.device.empty((64, 1), "float32")
        self.loss = stream.device.empty(1, "float32")
        self.calls = 0

    def forward_backward(self, stream, batch):
        self.calls += 1
        x, y = batch
        error = self.errors[: len(x)]
        stream.copy(error, y)
        self.blas.gemm(x, self.parameters.weight("w"), error, beta=-1)
        stream.launch(LOSS, 1, 1, error, self.loss, len(x))
        self.blas.gemm(x, error, self.parameters.grad("w"), transpose_a=True, alpha=1 / len(x), beta=1)
        return self.loss

    def weights(self, stream):
        return stream.download(self.parameters.weight("w"))


def reference(batches, lr, momentum=0.0):
    """Return the weights and the last loss."""
    w, history = np.ones((FEATURES, 1)), 0
    for step, (x, y) in enumerate(batches):
        error = x @ w - y
        history = momentum * history + (lr(step) if callable(lr) else lr) * x.T @ error / len(x)
        w = w - history
    return w, np.mean(error**2) / 2


def train_share(comm, stream, rows, batch_size, epochs):
    """One rank's part of a data-parallel run. Only rank 0 starts from the reference's weights."""
    model = LeastSquares(stream, start=1 + comm.rank)
    source = train.ArraySource(data(rows), batch_size, True, 7, comm.rank, comm.size, epochs)
    with (
        train.Prefetcher(source, stream) as batches,
        train.Solver(model, batches, train.SGD(0.02, 0.9), stream=stream, comm=comm) as solver,
    ):
        solver.solve()
    return model.weights(stream)


def combined_reference(rows, batch_size, epochs):
    return reference(train.ArraySource(data(rows), batch_size, True, 7, epochs=epochs), 0.02, 0.9)[0]
