from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import gapa_lightning as gl
from tests.support import loaders, mlp


def checkpointed():
    return checkpoint(torch.sin, torch.ones(2, requires_grad=True), use_reentrant=True)


class Watching(nn.Module):
    """Runs `look` in the middle of each forward pass."""

    def __init__(self, look):
        super().__init__()
        self.net, self.look = mlp(), look

    def forward(self, x):
        self.look()
        return self.net(x)


def test_another_thread_keeps_its_checkpointing_while_a_model_is_traced():
    kinds = set()
    with ThreadPoolExecutor(1) as pool:
        model = Watching(lambda: kinds.add(type(pool.submit(checkpointed).result().grad_fn).__name__))
        gl.fit(model, *loaders(model.net))
    assert kinds == {"CheckpointFunctionBackward"}


def test_a_patch_of_the_users_is_restored_also_after_an_error(monkeypatch):
    model = Watching(lambda: None)
    gapa, patch = gl.fit(model, *loaders(model)), staticmethod(lambda *_: "patched")
    assert "apply" not in vars(CheckpointFunction)
    monkeypatch.setattr(CheckpointFunction, "apply", patch)
    gapa(torch.randn(2, 3))
    with pytest.raises(RuntimeError):
        gapa(torch.randn(2, 4))
    assert vars(CheckpointFunction)["apply"] is patch
