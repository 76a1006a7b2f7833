"""A model whose loss counts what its batch says, with a gradient that is easy to work out."""

import numpy as np

import cudabind as cb
from cudabind import train

SHAPES = {"a": 70, "idle": 3, "b": 5}


@np.errstate(all="ignore")
def _pull(batch, weight, grad, size, loss, count):
    mean = np.float64(batch[:, 0] @ batch[:, 1]) / batch[:, 1].sum()
    loss[0], count[0] = mean, batch[:, 1].sum()
    if grad is not None:
        grad += weight - mean


PULL = cb.Kernel(
    """
    __global__ void pull(const double* batch, const double* weight, double* grad, int size, double* loss,
                         long long* count) {
        double counted = batch[1] + batch[3], mean = (batch[0] * batch[1] + batch[2] * batch[3]) / counted;
        *loss = mean, *count = counted;
        for (int k = 0; grad && k < size; k++) grad[k] += weight[k] - mean;
    }
    """,
    twin=_pull,
)


class Pulled:
    """Each weight is drawn to the weighted mean of a batch's two values. Rows are (value, count)."""

    replayable = True

    def __init__(self, stream):
        self.parameters = train.Parameters(stream.device, SHAPES, dtype="float64")
        stream.fill(self.parameters.weight("idle"), 1)
        self.loss, self.loss_count = stream.device.empty(1, "float64"), stream.device.empty(1, "int64")
        self._again = stream.device.empty(1, "float64"), stream.device.empty(1, "int64")
        PULL.load(stream.device)

    def forward_backward(self, stream, batch):
        for name, outputs in (("b", (self.loss, self.loss_count)), ("a", self._again)):
            weight, grad = self.parameters.weight(name), self.parameters.grad(name)
            stream.launch(PULL, 1, 1, batch[0], weight, grad, weight.size, *outputs)
            self.parameters.ready(name)
        return self.loss

    def evaluate(self, stream, batch):
        stream.launch(PULL, 1, 1, batch[0], None, None, 0, *self._again)
        return {"loss": train.Mean(*self._again)}


def batches(count, seed=0):
    """About a third count nothing, and so give a mean and a gradient of NaN."""
    random = np.random.default_rng(seed)
    counts = random.integers(0, 9, (count, 2)) * (random.random((count, 1)) > 0.3)
    return [(each,) for each in np.stack([random.normal(size=(count, 2)), counts], axis=2)]


def mean_of(some):
    values, counts = np.concatenate([batch for (batch,) in some]).T
    return values @ counts / counts.sum() if counts.sum() else None


def reference(steps, lr, decay):
    """SGD on each step's batches as one. A step that counts nothing changes nothing."""
    weight = 0
    for step in steps:
        if (mean := mean_of(step)) is not None:
            weight -= lr * (weight - mean + decay * weight)
    return weight
