from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import gapa_lightning as gl
from gapa_lightning.metrics import NLL
from tests.support import (
    Regressor,
    assert_same_prediction,
    loader,
    loaders,
    mlp,
    needs_cuda,
    propagated,
    trainer,
)

X = torch.linspace(-2, 2, 30).reshape(10, 3)


def fitted(module, data, **options):
    run = trainer(**{"max_epochs": -1, "num_sanity_val_steps": 1} | options)
    run.fit(module, *data)
    return run


def test_our_own_checkpoint_is_the_backbone_and_is_not_needed_afterwards():
    backbone, data = gl.BackboneModule(width=8, steps=20), loaders(mlp())
    fitted(backbone, data, enable_checkpointing=False).save_checkpoint("backbone.ckpt")
    module = gl.GAPAModule(backbone_checkpoint=Path("backbone.ckpt"), steps=30)
    path = fitted(module, data).checkpoint_callback.best_model_path
    Path("backbone.ckpt").unlink()
    assert torch.equal(module(X).mean, backbone(X))
    assert_same_prediction(gl.GAPAModule.load_from_checkpoint(path, weights_only=True)(X), module(X), rtol=0)
    x, y = data[1].dataset.tensors
    scores = trainer().test(gl.GAPAModule(), data[1], ckpt_path=path, verbose=False)[0]
    assert scores["test_nll"] == pytest.approx(float(NLL()(module(x), y)))
    assert scores["test_nll_constant"] == pytest.approx(float(NLL()(module(x).baseline, y)))
    assert_same_prediction(trainer().predict(gl.GAPAModule(), loader(X), ckpt_path=path)[0], module(X))
    module.gapa.save("uncertainty.pt")
    assert_same_prediction(gl.load("uncertainty.pt", backbone)(X), module(X))


@pytest.mark.parametrize("form", ["checkpoint", "state dict"])
def test_the_users_class_is_filled_from_their_file(form):
    trained, blank, data = Regressor(), Regressor(), loaders(mlp())
    fitted(trained, data, max_epochs=1, enable_checkpointing=False).save_checkpoint("theirs.pt")
    if form == "state dict":
        torch.save(trained.state_dict(), "theirs.pt")
    module = gl.GAPAModule(blank, "theirs.pt", steps=10)
    path = fitted(module, data).checkpoint_callback.best_model_path
    assert torch.equal(module(X).mean, trained(X))
    assert not torch.equal(blank(X), trained(X)) and all(p.requires_grad for p in blank.parameters())
    assert_same_prediction(gl.GAPAModule.load_from_checkpoint(path, backbone=Regressor())(X), module(X))
    with pytest.raises(gl.GAPAError, match="Pass the network again"):
        gl.GAPAModule.load_from_checkpoint(path)
    with pytest.raises(gl.GAPAError, match="does not fit Regressor"):
        gl.GAPAModule.load_from_checkpoint(path, backbone=Regressor(mlp(width=5)))
    with pytest.raises(gl.GAPAError, match=r"does not fit Regressor.*size mismatch"):
        fitted(gl.GAPAModule(Regressor(mlp(width=5)), "theirs.pt"), data)
    with pytest.raises(gl.GAPAError, match="class is unknown"):
        fitted(gl.GAPAModule(backbone_checkpoint="theirs.pt"), data)


def test_a_resumed_run_ends_where_an_unbroken_one_does():
    net = mlp()
    data = loaders(net, train=640)
    torch.save(net.state_dict(), "net.pt")
    whole, saver = gl.GAPAModule(mlp(), "net.pt", steps=40), ModelCheckpoint(save_top_k=-1)
    fitted(whole, data, callbacks=[saver])
    Path("net.pt").unlink()
    for name in ("epoch=1-step=20.ckpt", "epoch=3-step=40.ckpt"):
        resumed, run = (
            gl.GAPAModule(mlp(), "net.pt", steps=40),
            trainer(max_epochs=-1, enable_checkpointing=False),
        )
        run.fit(resumed, *data, ckpt_path=Path(saver.dirpath) / name)
        assert run.global_step == 40
        assert_same_prediction(resumed(X), whole(X))
    assert not torch.allclose(whole(X).variance, gl.fit(net, *data)(X).variance, rtol=0.05)


@pytest.mark.parametrize("resume", [False, True])
def test_a_later_fit_is_calibrated_on_its_own_validation_data_even_if_training_gains_nothing(
    resume, monkeypatch
):
    monkeypatch.setattr("gapa_lightning.methods.gapa.variational_search._is_better", lambda *_: False)
    net = mlp()
    (train, val), module = loaders(net), gl.GAPAModule(net, steps=2)
    path = fitted(module, (train, val)).checkpoint_callback.best_model_path
    assert module(X).std.median() < 3
    x, y = val.dataset.tensors
    trainer(max_epochs=1).fit(
        module, train, loader(x, y + 30 * torch.randn_like(y)), ckpt_path=path if resume else None
    )
    assert module(X).std.median() == pytest.approx(30, rel=0.25)


def test_a_second_fit_has_its_patience_again():
    net = mlp()
    data, module = loaders(net), gl.GAPAModule(net, patience=2, learning_rate=1e-9)
    first, second = (fitted(module, data, enable_checkpointing=False).global_step for _ in range(2))
    assert first == second > 1


def test_it_stops_after_its_patience_and_keeps_the_best_gps(monkeypatch):
    scores, seen = iter([5, 4, 3, 4, 3.5, 4]), []

    def scripted(task, rows, robust):
        seen.append(rows.raw)
        return torch.full((9,), float(next(scores)))

    monkeypatch.setattr("gapa_lightning.methods.gapa.variational_search.validation_nll", scripted)
    net = mlp()
    data, module = loaders(net), gl.GAPAModule(net, patience=3)
    assert fitted(module, data, enable_checkpointing=False).global_step == 50
    kept = propagated(module.gapa, data[1].dataset.tensors[0])
    assert [bool(torch.isin(values, kept).all()) for values in seen] == [
        False,
        False,
        True,
        False,
        False,
        False,
    ]


def test_batch_norm_and_dropout_stay_frozen():
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1))
    data, expected = loaders(net.eval()), net(X)
    module = gl.GAPAModule(net.train(), steps=10).train()
    fitted(module, data)
    assert torch.equal(module.train()(X).mean, expected)


def test_misuse_gets_its_cause():
    data = loaders(mlp())
    run = fitted(Regressor(), data, max_epochs=1)
    faults = {
        "no validation data": lambda: fitted(gl.GAPAModule(mlp()), data[:1]),
        "has no backbone": lambda: fitted(gl.GAPAModule(), data),
        "no file at gone.ckpt": lambda: fitted(gl.GAPAModule(backbone_checkpoint="gone.ckpt"), data),
        "not fitted": lambda: gl.GAPAModule(mlp())(X),
        "as backbone_checkpoint": lambda: gl.GAPAModule.load_from_checkpoint(
            run.checkpoint_callback.best_model_path
        ),
        "Remove GAPACallback": lambda: fitted(gl.GAPAModule(mlp()), data, callbacks=[gl.GAPACallback()]),
    }
    for message, attempt in faults.items():
        with pytest.raises(gl.GAPAError, match=message):
            attempt()


@needs_cuda
def test_a_gpu_fit_follows_the_cpu_fit():
    net = mlp()
    modules = {device: gl.GAPAModule(net, steps=20) for device in ("cpu", "cuda")}
    for device, module in modules.items():
        fitted(module, loaders(net), accelerator=device, devices=1, enable_checkpointing=False)
    assert_same_prediction(modules["cuda"](X), modules["cpu"](X), rtol=1e-2)


def test_every_training_row_places_the_inducing_points_however_few_the_steps():
    net = mlp()
    data, module = loaders(net, batch_size=4), gl.GAPAModule(net)
    fitted(module, data, max_steps=3)
    inducing = module.gapa._fitted.posterior.gps[0].inducing
    torch.testing.assert_close(inducing[:, 0].float(), net[0](data[0].dataset.tensors[0]).amin(0))


class Idiomatic(Regressor):
    def __init__(self):
        super().__init__()
        self.call = lambda x: self.net(x)

    def forward(self, x):
        return self.call(x)

    def train(self, mode=True):
        super().train(mode)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch[0].to(device) + 0 * self.trainer.training, batch[2].to(device)


def test_a_backbones_lambdas_train_override_and_batch_hooks_follow_its_copy():
    trained = Idiomatic()
    data = [loader(x, x, y) for x, y in (part.dataset.tensors for part in loaders(trained))]
    torch.save(trained.state_dict(), "theirs.pt")
    module = gl.GAPAModule(Idiomatic(), "theirs.pt", steps=5)
    fitted(module, data)
    assert torch.equal(module(X).mean, trained(X))
    assert_same_prediction(gl.fit(trained, *data)(X), gl.fit(trained.net, *loaders(trained))(X))
