import copy

import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.metrics import Coverage
from tests.methods.nngp.test_model import blobs, curve
from tests.support import loader, trainer


def fitted(train, validation=None, **options):
    return gl.NNGP(gl.NNGPKernel(), **options).fit(*train, validation)


@pytest.mark.parametrize("noise", ["learned", "gaussian"])
def test_drift_is_repaired_and_the_noise_law_and_the_mean_stay(noise):
    fitted(curve(150), curve(200), noise=noise).save("gp.pt")
    gp, drifted, (x, y) = gl.NNGP.load("gp.pt"), curve(400, 0.6), curve(1500, 0.6)
    repaired = gp.recalibrate(drifted)
    assert Coverage()(gp(x), y) < 0.6
    assert float(Coverage()(repaired(x), y)) == pytest.approx(0.9, abs=0.04)
    assert type(repaired._fitted.fitted.calibration.noise) is type(gp._fitted.fitted.calibration.noise)
    assert torch.equal(repaired(x).mean, gp(x).mean) and torch.equal(repaired(x).novelty, gp(x).novelty)
    torch.testing.assert_close(gp.recalibrate(loader(*drifted, shuffle=True))(x).std, repaired(x).std)


def test_a_gp_without_validation_data_gets_the_calibration_of_a_fit_with_it():
    train, validation, x = blobs(60), blobs(120), blobs(9)[0]
    later = fitted(train).recalibrate([part.numpy() for part in validation])
    torch.testing.assert_close(later(x).probs, fitted(train, validation)(x).probs)


def test_training_rows_are_refused_also_after_loading():
    train = curve(60)
    fitted(train, noise="gaussian").save("gp.pt")
    with pytest.raises(gl.GAPAError, match="60 of 60 validation rows are also training rows"):
        gl.NNGP.load("gp.pt").recalibrate(train)


class Halving(gl.NNGPModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0], batch[1] / 2


class Shifting(gl.NNGPModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 2, batch[1] / 2


def test_a_modules_hooks_also_reach_the_rows_of_an_update_and_of_a_pool():
    module, (x, y) = Shifting(depth=1, weight_variance=1.0, noise="gaussian"), curve(50)
    trainer().fit(module, loader(*curve(60)), loader(*curve(40)))
    expected = module.nngp.update((x + 2, y / 2))(x)
    torch.testing.assert_close(module.update(loader(x, y))(x).bias, expected.bias)
    assert module.select(loader(x, y), 5).equal(module.nngp.select(x + 2, 5))
    chosen = module.select(loader(x, y), 5, labelled=loader(x[:9], y[:9]))
    assert chosen.equal(module.nngp.select(x + 2, 5, labelled=x[:9] + 2))


def test_a_module_reads_new_rows_as_its_fit_did_and_refuses_another_gps_file():
    module, (x, y) = Halving(depth=1, weight_variance=1.0, noise="gaussian"), curve(100, 0.6)
    trainer().fit(module, loader(*curve(60)), loader(*curve(40)))
    before, repaired = module(x).std, module.recalibrate(loader(x, y))
    torch.testing.assert_close(repaired(x).std, module.nngp.recalibrate((x, y / 2))(x).std)
    assert torch.equal(module(x).std, before) and (repaired(x).std > before).all()
    repaired.nngp.save("own.pt")
    torch.testing.assert_close(module.nngp._opened("own.pt")(x).std, repaired(x).std)
    fitted(curve(60)).save("other.pt")
    with pytest.raises(gl.GAPAError, match="other weights"):
        module.nngp._opened("other.pt")
    torch.testing.assert_close(copy.deepcopy(repaired.nngp)(x).std, repaired(x).std)
