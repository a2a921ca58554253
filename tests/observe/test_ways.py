"""Each way of writing a step gives the error bars of the clean problem behind it."""

import pytest
import torch
from torch.utils.data import DataLoader

import gapa_lightning as gl
from gapa_lightning.metrics import NLL
from tests.observe import ways
from tests.support import assert_same_prediction, trainer

pytestmark = pytest.mark.filterwarnings("error::gapa_lightning.GAPAWarning")
WAYS = ways.all_ways()


def problem(kind):
    """The module, its own loaders, and clean ones with NaN or -100 where it has no label."""
    way, own, clean = kind().eval(), [], []
    with torch.no_grad():
        way.net[0].weight *= 2
        way.net[4].weight *= 4
        way.net[4].bias -= way.net(torch.randn(500, 3)).mean(0)
        for _ in range(3):
            x = torch.randn(192, 3)
            output = ways.Clean(way)(*way.arguments(x))
            y = output + output.std(0) * (0.1 + 0.1 * torch.rand_like(output)) * torch.randn_like(output)
            y = {"regression": y, "classification": y.argmax(-1), "binary": (y > 0).long()}[way.task]
            y = y.clamp(0, 1) if kind is ways.FractionsUnderCrossEntropy else y
            batches = list(zip(x.split(64), y.split(64), strict=True))
            own.append(DataLoader([way.batch(*batch) for batch in batches], batch_size=None))
            missing = torch.nan if y.is_floating_point() else -100
            for x, y in batches:
                y[~way.labelled(x)] = missing
            clean.append([(way.arguments(x), y) for x, y in batches])
    return way, own, clean


def reference(way, clean, **options):
    return gl.fit(ways.Clean(way), *clean[:2], task=way.task, target=lambda batch: batch[1], **options)


@pytest.mark.parametrize("kind", WAYS)
def test_the_callback_calibrates_scores_and_predicts_the_clean_problem(kind):
    way, own, clean = problem(kind)
    callback, expected = gl.GAPACallback(noise="gaussian"), reference(way, clean, noise="gaussian")
    run = trainer(callbacks=[callback], max_epochs=1)
    run.fit(way, *own[:2])
    arguments = clean[2][0][0]
    prediction = callback.gapa(*arguments)
    assert_same_prediction(prediction, expected(*arguments), rtol=2e-3)
    torch.testing.assert_close(prediction.novelty, expected(*arguments).novelty, rtol=0, atol=0.02)
    whole = gl.load(callback.path, way).predict(own[2])
    assert_same_prediction(whole[:64], prediction, rtol=1e-4)
    score = float(NLL()(whole, torch.cat([y for _, y in clean[2]])))
    assert run.test(way, own[2], verbose=False)[0]["test_gapa_nll"] == pytest.approx(score, abs=1e-3)


@pytest.mark.parametrize("kind", [ways.LogTarget, ways.UnscaledInEval, ways.SentinelMask, ways.InPieces])
def test_a_variational_fit_follows_the_step_too(kind):
    way, own, clean = problem(kind)
    options = {"method": "variational", "steps": 12, "noise": "gaussian"}
    arguments = clean[2][0][0]
    found, expected = gl.fit(way, *own[:2], **options), reference(way, clean, **options)
    assert_same_prediction(found(*arguments), expected(*arguments), rtol=1e-2)
