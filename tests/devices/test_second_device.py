"""Every shell on a device other than the CPU, against the same work on the CPU.

`deterministic=True` only forbids operators, so what passes with it passes without.
"""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.callbacks import PredictionWriter, ReportWriter
from tests.devices import simulated
from tests.devices.simulated import trainer_options
from tests.support import Regressor, assert_same_prediction, loader, loaders, mlp, needs_cuda, noisy, trainer

X = torch.linspace(-2, 2, 30).reshape(10, 3)
SIMULATING = "GAPA_SIMULATED_DEVICE" in os.environ


class UsesOwnDevice(Regressor):
    def forward(self, x):
        return self.net(x + torch.ones(3, device=self.device))


class Classifier(Regressor):
    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])


def labelled(net, rows, seed):
    x, y = noisy(net, rows, seed=seed)
    return loader(x, y.argmax(1))


def written(path, column):
    return torch.tensor(pd.read_csv(path)[column].to_numpy(), dtype=torch.float32)


@pytest.fixture(params=[simulated.NAME] if SIMULATING else [pytest.param("cuda", marks=needs_cuda)])
def device(request):
    yield simulated.install() if SIMULATING else torch.device("cuda", 0)
    torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(SIMULATING or not simulated.AVAILABLE, reason="needs torch's Python backend")
def test_all_of_these_on_a_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={Path.cwd()}/inner", __file__]
    environment = os.environ | {"GAPA_SIMULATED_DEVICE": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-10_000:]


def test_the_device_refuses_what_cuda_does(device):
    there = torch.ones(3, 2, device=device)
    with pytest.raises(RuntimeError, match="device"):
        there + torch.ones(2)
    torch.use_deterministic_algorithms(True)
    with pytest.raises(RuntimeError, match="deterministic"):
        there.median(0)
    assert (there[torch.tensor([0, 1])] * torch.tensor(2.0)).cpu().tolist() == [[2, 2], [2, 2]]


def test_the_callback_its_writers_and_its_file(device):
    module, callback, data = Regressor(), gl.GAPACallback(), loaders(mlp())
    callbacks = [callback, PredictionWriter("out.csv"), ReportWriter("report.html")]
    run = trainer(callbacks=callbacks, deterministic=True, **trainer_options(device))
    run.fit(module, *data)
    alone, (x, y) = gl.fit(module, *data), noisy(module, 100)
    assert_same_prediction(callback.gapa(X), alone(X), rtol=1e-3)
    scores = run.test(module, loader(x, y), verbose=False)[0]
    assert scores["test_gapa_nll"] == pytest.approx(-float(alone(x).log_prob(y).mean()), abs=1e-3)
    assert Path("report.html").is_file()
    run.predict(module, loader(x, y))
    torch.testing.assert_close(written("out.csv", "std"), alone(x).std[:, 0], rtol=1e-3, atol=0)
    expected = alone(x).interval(0.9, conformal=True)
    loaded = gl.load(callback.path, copy.deepcopy(module).to(device))(x.to(device))
    ends = [end.cpu() for end in loaded.interval(0.9, conformal=True)]
    torch.testing.assert_close(ends, [*expected], rtol=1e-3, atol=1e-3)


def test_a_classifier(device):
    module, callback = Classifier(mlp(outputs=3)), gl.GAPACallback()
    data = labelled(module, 300, 1), labelled(module, 200, 2)
    run = trainer(callbacks=[callback, PredictionWriter("out.csv")], **trainer_options(device))
    run.fit(module, *data)
    alone = gl.fit(module, *data)
    run.test(module, data[1], verbose=False)
    run.predict(module, loader(X))
    torch.testing.assert_close(callback.predictions.probs, alone(X).probs, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("make", [Regressor, UsesOwnDevice])
def test_the_variational_module(device, make):
    net, modules = make(), {}
    for place, options in (("cpu", {}), ("device", trainer_options(device))):
        modules[place] = gl.GAPAModule(net, steps=10)
        run = trainer(callbacks=[PredictionWriter("out.csv")], deterministic=True, **options)
        run.fit(modules[place], *loaders(net))
    expected = modules["cpu"](X)
    assert_same_prediction(modules["device"](X), expected, rtol=2e-2)
    path = run.checkpoint_callback.best_model_path
    run.test(gl.GAPAModule(make()), loaders(net)[1], ckpt_path=path, verbose=False)
    run.predict(gl.GAPAModule(make()), loader(X), ckpt_path=path)
    torch.testing.assert_close(written("out.csv", "std"), expected.std[:, 0], rtol=2e-2, atol=0)


def test_a_calibration_moves_with_a_network_that_uses_its_own_device(device):
    net = UsesOwnDevice()
    gapa = gl.fit(net, *loaders(net))
    expected = gapa(X)
    assert_same_prediction(gapa.to(device)(X.to(device)).to("cpu"), expected, rtol=1e-3)


@pytest.mark.parametrize("kind", ["nngp", "convolutional", "laplace"])
def test_the_other_modules(device, kind, monkeypatch):
    if SIMULATING:
        # The simulated device has no random generator, and draws on the CPU's.
        monkeypatch.setattr("curvlinops.kfac.Generator", lambda device: torch.Generator())
    net, modules = mlp(), {}
    for place, options in (("cpu", {}), ("device", trainer_options(device))):
        layers = (
            {"image_shape": (1, 3), "kernel_size": 2, "padding": 1, "pool_size": 2}
            if kind == "convolutional"
            else {}
        )
        modules[place] = gl.LaplaceModule(net) if kind == "laplace" else gl.NNGPModule(depth=2, **layers)
        run = trainer(callbacks=[PredictionWriter("out.csv")], deterministic=True, **options)
        run.fit(modules[place], *loaders(net, 100, 100))
    expected, path = modules["cpu"](X), run.checkpoint_callback.best_model_path
    run.test(modules["device"], loaders(net)[1], ckpt_path=path, verbose=False)
    run.predict(modules["device"], loader(X), ckpt_path=path)
    torch.testing.assert_close(written("out.csv", "std"), expected.std[:, 0].float(), rtol=2e-2, atol=0)


def test_batches_that_leave_the_device_share_one_calibration(device):
    net = mlp()
    gapa = gl.fit(net, *loaders(net), noise="gaussian").to(device)
    first, second = (gapa(X.to(device)).to("cpu") for _ in range(2))
    assert first._conformal is second._conformal and first._conformal.scores.is_cpu


class TakesLengths(torch.nn.Module):
    """Like a model that packs its sequences, it needs their lengths on the CPU."""

    def __init__(self):
        super().__init__()
        self.net = mlp(outputs=1025)

    def forward(self, x, lengths):
        assert lengths.is_cpu
        return self.net(x / lengths.to(x.device)[:, None])


def test_a_variance_that_was_put_off_leaves_arguments_on_the_cpu(device):
    net, x, lengths = TakesLengths(), torch.randn(400, 3), torch.randint(1, 4, (400,))
    data = [[((x[rows], lengths[rows]), torch.arange(200))] for rows in (slice(200), slice(200, 400))]
    gapa, x, lengths = gl.fit(net, *data), x[:4], lengths[:4]
    assert gapa._fitted.posterior.plan.probes is not None
    expected, before = gapa(x, lengths).variance, gapa(x, lengths)
    there, after = (gapa.to(device)(x.to(device), lengths) for _ in range(2))
    found = [before.variance, there.variance.cpu()]
    gapa.cpu()
    torch.testing.assert_close([*found, after.variance.cpu()], [expected] * 3, rtol=1e-3, atol=1e-6)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)
        self.rnn = torch.nn.GRU(4, 4, batch_first=True)

    def forward(self, x):
        return self.head(self.rnn(self.first(x).tanh())[0][:, -1])


@needs_cuda
def test_cuda_differentiates_a_recurrent_layer_in_eval_mode():
    net, x = Recurrent(), torch.randn(200, 5, 3)
    y = net(x).detach() + 0.01 * torch.randn(200, 1)
    data = [(x[:100], y[:100])], [(x[100:], y[100:])]
    there = gl.fit(copy.deepcopy(net).cuda(), *data)(x.cuda()).to("cpu")
    torch.testing.assert_close(there.std, gl.fit(net, *data)(x).std, rtol=0.05, atol=0)
