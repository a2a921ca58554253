import dataclasses
import inspect

import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.methods.options import GAPAOptions
from tests.support import assert_same_prediction, loaders, mlp, trainer


@pytest.mark.parametrize("public", [gl.fit, gl.GAPACallback, gl.GAPAModule])
def test_the_shared_options_are_spelt_out_with_their_defaults(public):
    parameters = inspect.signature(public).parameters
    for field in dataclasses.fields(GAPAOptions):
        assert parameters[field.name].default == field.default


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="nois"):
        gl.GAPACallback(nois="gaussian")


class Preset(gl.GAPAModule):
    def __init__(self, label, **options):
        super().__init__(**options)


def test_a_checkpoint_holds_every_option_and_a_subclasss_own_but_no_code():
    module = Preset("mine", backbone=None, joint=False, steps=3)
    assert module.hparams.label == "mine" and module.hparams.noise == "learned" and not module.hparams.joint
    net = mlp()
    run = trainer()
    run.fit(gl.GAPAModule(net, unpack=lambda batch: batch, steps=3), *loaders(net))
    stored = torch.load(run.checkpoint_callback.best_model_path, weights_only=True)["hyper_parameters"]
    assert (stored["unpack"], stored["backbone"], stored["inducing_points"]) == (None, None, 20)


def test_steps_bounds_a_variational_fit():
    net, x = mlp(), torch.randn(9, 3)
    data, module = loaders(net), gl.GAPAModule(net, steps=20)
    trainer(max_epochs=-1).fit(module, *data)
    assert_same_prediction(gl.fit(net, *data, method="variational", steps=20)(x), module(x))
    assert not torch.allclose(gl.fit(net, *data, method="variational", steps=2)(x).std, module(x).std)
    with pytest.raises(gl.GAPAError, match="Leave out steps"):
        gl.fit(net, *data, steps=20)
