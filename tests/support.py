"""Small models, data and independent references that many tests share."""

import multiprocessing
import sys

import gpytorch
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities.core.imports import RequirementCache
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gapa_lightning.core.minimise import minimise
from gapa_lightning.core.noise import channel_fit, learned, network
from gapa_lightning.core.rows import Inputs
from gapa_lightning.methods.gapa.plan import trace
from gapa_lightning.observe.tracing.borrowing import borrowed

PAPER = {"layers": "first", "noise": "gaussian", "joint": False}
# A forked worker skips the imports, which take most of a spawned one's time.
QUICK = "ddp_fork" if sys.platform == "linux" and not torch.cuda.is_available() else "ddp_spawn"
RECENT_LIGHTNING = bool(RequirementCache("lightning>=2.6"))
needs_recent_lightning = pytest.mark.skipif(not RECENT_LIGHTNING, reason="needs Lightning 2.6")
SAFELY = {"weights_only": True} if RECENT_LIGHTNING else {}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def shorten_the_noise_fit(patch=setattr):
    """The default law, with a few steps of each optimiser. In full it takes most of a small `gl.fit`."""
    patch(channel_fit, "minimise", lambda loss, start, **_: minimise(loss, start, steps=4))
    patch(learned, "TRIALS", learned.TRIALS[:3])
    patch(network, "STEPS", 30)


def started(function, *args):
    """A process for what cannot be undone. It is forked where it can be, and so imports nothing again."""
    process = multiprocessing.get_context(QUICK.removeprefix("ddp_")).Process(target=function, args=args)
    process.start()
    return process


def exit_codes(*processes):
    try:
        for process in processes:
            process.join(200)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def mlp(inputs=3, outputs=1, width=8, activation=nn.Tanh):
    return nn.Sequential(
        nn.Linear(inputs, width),
        activation(),
        nn.Linear(width, width),
        activation(),
        nn.Linear(width, outputs),
    )


def noisy(model, rows, inputs=3, seed=0):
    """Targets that the model explains, up to noise that grows with the first input."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, inputs, generator=generator).to(next(model.parameters()).dtype)
    with torch.no_grad():
        y = model(x)
    scale = (0.05 + 0.2 * x[:, 0].abs()).reshape(-1, *[1] * (y.ndim - 1))
    return x, y + scale * torch.randn(y.shape, generator=generator)


def loader(*tensors, batch_size=64, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def loaders(model, train=301, val=203, **options):
    return loader(*noisy(model, train, seed=1), **options), loader(*noisy(model, val, seed=2))


def trainer(**options):
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**{"max_epochs": 2, "logger": False, **quiet, **options})


class Regressor(LightningModule):
    """A user's module, which knows nothing of GAPA."""

    def __init__(self, net=None, lr=0.01):
        super().__init__()
        self.net, self.lr = mlp() if net is None else net, lr

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    def predict_step(self, batch, batch_idx=0, dataloader_idx=0):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def gpytorch_variance(inducing, lengthscale, signal, noise, h):
    """The exact posterior variance at `h` of one neuron's GP."""

    class GP(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)).double(), kernel(x))

    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel()).double()
    kernel.outputscale, kernel.base_kernel.lengthscale = signal, lengthscale
    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    likelihood.noise = noise * signal
    gp = GP(inducing, torch.zeros_like(inducing), likelihood).eval()
    with (
        torch.no_grad(),
        gpytorch.settings.fast_computations(False, False, False),
        gpytorch.settings.debug(False),
    ):
        return gp(h).variance


def traced(gapa, *args, **kwargs):
    with borrowed(gapa.model) as names:
        return trace(gapa._network, names, gapa._fitted.posterior.plan, Inputs(args, kwargs))


def propagated(gapa, *args, **kwargs):
    """`V`, before the weights θ."""
    with borrowed(gapa.model):
        return gapa._fitted.posterior.measure(traced(gapa, *args, **kwargs), pooled=False).raw


def neuron_variances(gps, h):
    """Untabulated `v` for pre-activations `(..., neurons)`."""
    return gps.variance(h.detach().double().reshape(-1, h.shape[-1]).T).T.reshape(h.shape)


def assert_same_prediction(first, second, rtol=1e-5):
    torch.testing.assert_close(first.mean, second.mean, rtol=rtol, atol=1e-6)
    torch.testing.assert_close(first.variance, second.variance, rtol=rtol, atol=1e-9)
