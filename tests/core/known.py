"""A network whose output is its first input, so that tests can state the true noise exactly."""

import torch
from torch import nn

import gapa_lightning as gl
from tests.support import loader, trainer


class Known(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.shape, self.hidden, self.head = shape or (1,), nn.Linear(3, 8), nn.Linear(8, (shape or (1,))[-1])

    def forward(self, x):
        hidden = self.hidden(x).tanh()
        for size in reversed(self.shape[:-1]):
            hidden = hidden[:, None].expand(-1, size, *hidden.shape[1:])
        return 1e-3 * self.head(hidden) + x[:, 0].view(-1, *[1] * len(self.shape))


def rows(truth, count):
    x = torch.randn(count, 3)
    return x, truth(x)


def fitted(truth, count, *shape, **options):
    return gl.fit(Known(*shape), [rows(truth, 300)], [rows(truth, count)], stored_vectors=50, **options)


METHODS = ["free", "variational", "nngp", "laplace"]


def fit_with(method, train, val, model=None, **options):
    if method == "nngp":
        return gl.NNGP(gl.NNGPKernel(), noise_variance=0.1, **options).fit(*train, validation=val)
    model, data = model or Known(), (loader(*train, batch_size=150), loader(*val, batch_size=147))
    if method == "laplace":
        module = gl.LaplaceModule(model, method="last_layer", **options)
        trainer(enable_checkpointing=False, limit_val_batches=1.0).fit(module, *data)
        return module
    return gl.fit(model, *data, method=method, **options, **{"steps": 10} if method == "variational" else {})


def covered(prediction, y, level=0.9, **options):
    lower, upper = prediction.interval(level, **options)
    return ((lower <= y) & (y <= upper)).float()


def width(prediction, **options):
    lower, upper = prediction.interval(0.9, **options)
    return float((upper - lower).mean())


def plain(x):
    return x[:, :1] + 0.3 * torch.randn(len(x), 1)
