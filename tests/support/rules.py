"""Least squares in two parameters, and Caffe's solver for it in float64 NumPy, as a reference."""

import numpy as np

import cudabind as cb
from cudabind import train

FEATURES = 70  # so that a parameter spans several chunks, and ends inside a vector
START = {"w": np.random.default_rng(1).normal(size=FEATURES), "b": np.array([0.5])}

_SOURCE = """
__global__ void fit(const REAL* x, const REAL* y, const REAL* w, const REAL* b, REAL* dw, REAL* db,
                    REAL* loss, int rows, int features) {
    *loss = 0;
    for (int row = 0; row < rows; row++) {
        REAL error = *b - y[row];
        for (int k = 0; k < features; k++) error += x[row * features + k] * w[k];
        *loss += error * error / rows / 2;
        if (!dw) continue;
        for (int k = 0; k < features; k++) dw[k] += error * x[row * features + k] / rows;
        *db += error / rows;
    }
}
"""


@np.errstate(all="ignore")
def _fit(x, y, w, b, dw, db, loss, rows, features):
    error = x @ w + b - y
    loss[0] = np.mean(error**2) / 2
    if dw is not None:
        dw += x.T @ error / rows
        db += error.mean()


FIT = {
    dtype: cb.Kernel(_SOURCE.replace("REAL", real), twin=_fit)
    for dtype, real in (("float32", "float"), ("float64", "double"))
}


class Regression:
    replayable = True

    def __init__(self, stream, dtype="float64", **multipliers):
        shapes = {name: value.shape for name, value in START.items()}
        self.parameters = train.Parameters(stream.device, shapes, dtype=dtype, **multipliers)
        for name, value in START.items():
            stream.copy(self.parameters.weight(name), value.astype(dtype))
        self.loss, self.kernel = stream.device.empty(1, dtype), FIT[dtype]
        self.kernel.load(stream.device)

    def _launch(self, stream, batch, grads):
        weights = map(self.parameters.weight, START)
        stream.launch(self.kernel, 1, 1, *batch, *weights, *grads, self.loss, *batch[0].shape)
        return self.loss

    def forward_backward(self, stream, batch):
        return self._launch(stream, batch, map(self.parameters.grad, START))

    def evaluate(self, stream, batch):
        return {"loss": self._launch(stream, batch, (None, None))}

    def weights(self, stream):
        return np.concatenate([stream.download(self.parameters.weight(name)) for name in START])


def samples(rows, dtype="float64"):
    random = np.random.default_rng(rows)
    return random.normal(size=(rows, FEATURES)).astype(dtype), random.normal(size=rows).astype(dtype)


def uploaded(stream, batches):
    return [tuple(map(stream.upload, batch)) for batch in batches]


def loss_of(weights, x, y):
    return np.mean((x @ weights[:-1] + weights[-1] - y) ** 2) / 2


def caffe(batches, rule, rate, *, decay=0, l1=False, clip=None, lr_mult=(1, 1), decay_mult=(1, 1), **given):
    """Returns the weights, and each step's loss and gradient norm."""
    mu, beta, delta = given.get("mu", 0), given.get("beta", 0.999), given.get("delta", 1e-8)
    w = np.concatenate(list(START.values()))
    lr_mult, decay_mult = (np.repeat(each, [FEATURES, 1]) for each in (lr_mult, decay_mult))
    h, s, losses, norms = 0, 0, [], []
    for i, (x, y) in enumerate(batches):
        error = x @ w[:-1] + w[-1] - y
        g = np.append(x.T @ error, error.sum()) / len(x)
        losses.append(np.mean(error**2) / 2)
        norms.append(np.linalg.norm(g))
        if clip is not None and norms[-1] > clip:
            g = g * clip / norms[-1]
        a, t = (rate(i) if callable(rate) else rate) * lr_mult, i + 1
        pull = decay * decay_mult * (np.sign(w) if l1 else w)
        g = g + (0 if rule == "AdamW" else pull)
        match rule:
            case "SGD":
                u = h = mu * h + a * g
            case "Nesterov":
                old, h = h, mu * h + a * g
                u = (1 + mu) * h - mu * old
            case "AdaGrad" | "RMSProp":
                h = h + g**2 if rule == "AdaGrad" else mu * h + (1 - mu) * g**2
                u = a * g / (np.sqrt(h) + delta)
            case "AdaDelta":
                h = mu * h + (1 - mu) * g**2
                d = g * np.sqrt((s + delta) / (h + delta))
                s, u = mu * s + (1 - mu) * d**2, a * d
            case "Adam":
                h, s = mu * h + (1 - mu) * g, beta * s + (1 - beta) * g**2
                u = a * np.sqrt(1 - beta**t) / (1 - mu**t) * h / (np.sqrt(s) + delta)
            case "AdamW":
                h, s = mu * h + (1 - mu) * g, beta * s + (1 - beta) * g**2
                u = a * (h / (1 - mu**t) / (np.sqrt(s / (1 - beta**t)) + delta) + pull)
        w = w - u
    return w, losses, norms
