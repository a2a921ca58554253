"""Two CPU ranks held to NCCL's rules, which gloo does not enforce. Forked workers inherit the patches."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.loops import utilities as loop_utilities

import gapa_lightning as gl
from gapa_lightning.callbacks import PredictionWriter, ReportWriter
from tests.support import QUICK, Regressor, loader, loaders, mlp, noisy, trainer

pytestmark = pytest.mark.skipif(QUICK != "ddp_fork", reason="needs forked workers")


@pytest.fixture(autouse=True)
def _nccl_rules(monkeypatch):
    def for_tensors(collective):
        def checked(tensor, *args, **kwargs):
            if not tensor.is_contiguous():
                raise ValueError("NCCL takes contiguous tensors only")
            # NCCL writes to memory that autograd knows nothing of. gloo needs an ordinary tensor for that.
            with torch.inference_mode(False):
                buffer = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
                collective(buffer, *args, **kwargs)
            tensor.detach().copy_(buffer)

        return checked

    def noting_size(outcomes, payload, *args, gather=dist.all_gather_object, **kwargs):
        with Path(f"gathered{dist.get_rank()}").open("a") as sizes, torch.inference_mode(False):
            print(len(pickle.dumps(payload)), file=sizes)
            gather(outcomes, payload, *args, **kwargs)

    for name in ("all_reduce", "broadcast"):
        monkeypatch.setattr(dist, name, for_tensors(getattr(dist, name)))
    monkeypatch.setattr(dist, "all_gather_object", noting_size)
    monkeypatch.setattr(
        dist, "broadcast_object_list", torch.inference_mode(False)(dist.broadcast_object_list)
    )
    # Lightning runs its loops in inference mode for every backend but gloo.
    monkeypatch.setattr(loop_utilities, "dist", SimpleNamespace(get_backend=lambda: "nccl"))


class InInferenceMode(Callback):
    def on_test_batch_start(self, *_):
        assert torch.is_inference_mode_enabled()


SHELLS = {
    "callback": lambda net: (Regressor(net), [gl.GAPACallback()]),
    "variational": lambda net: (gl.GAPAModule(net, steps=4), []),
    "nngp": lambda net: (gl.NNGPModule(depth=2, weight_variance=1.5, bias_variance=0.1), []),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_two_ranks_fit_and_then_test_and_predict_as_one_does(shell):
    net = mlp()
    module, callbacks = SHELLS[shell](net)
    extra = [InInferenceMode(), PredictionWriter("two.csv"), ReportWriter("report.html")]
    two = trainer(callbacks=callbacks + extra, devices=2, strategy=QUICK)
    two.fit(module, *loaders(net))
    rows, path = loader(*noisy(net, 129)), two.checkpoint_callback.best_model_path
    one = trainer(callbacks=[*SHELLS[shell](net)[1], PredictionWriter("one.csv")])
    scores = [run.test(module, rows, path, verbose=False)[0] for run in (two, one)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    for run in (two, one):
        run.predict(module, rows, return_predictions=False, ckpt_path=path)
    pd.testing.assert_frame_equal(pd.read_csv("two.csv"), pd.read_csv("one.csv"), rtol=1e-4)


def test_weights_are_never_gathered_on_every_rank():
    module = Regressor()
    module.net[0].register_buffer("large", torch.randn(1_000_000))
    trainer(callbacks=[gl.GAPACallback()], devices=2, strategy=QUICK).fit(module, *loaders(mlp()))
    assert max(map(int, Path("gathered0").read_text().split())) < 1_000_000
