"""What is written once for all methods."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.core.noise import LAWS
from gapa_lightning.core.noise.law import GAUSSIAN, Distribution, NoiseLaw
from gapa_lightning.core.noise.mixture import GaussianMixture
from gapa_lightning.methods.pipeline import repair_request
from gapa_lightning.storage.schemas import SCHEMAS, Schema
from tests.support import loaders, mlp, noisy

FORMATS = Path(__file__).parents[1] / "formats"


def test_a_recalibration_keeps_a_third_noise_law(monkeypatch):
    monkeypatch.setitem(SCHEMAS, "counting", Schema("fits"))

    class Counting(NoiseLaw, Distribution, schema="counting"):
        name = "counting"
        fits: int
        log_prob, score, at, crps = GAUSSIAN.log_prob, GAUSSIAN.score, GAUSSIAN.at, GAUSSIAN.crps

        @classmethod
        def fit(cls, rows, total, censored, start):
            return cls(1 if start is None else start.fits + 1), 1.0

    monkeypatch.setitem(LAWS, "third", Counting)
    model = mlp()
    gapa = gl.fit(model, *loaders(model), noise="third")
    law = gapa.recalibrate([noisy(model, 100, seed=3)])._fitted.calibration.noise
    assert type(law) is Counting and law.fits == 2


def test_a_recalibration_of_a_version_1_mixture_goes_on_from_its_shape():
    model = mlp(inputs=1, width=4)
    model.load_state_dict(torch.load(FORMATS / "calibration_v1_weights.pt")["regression"])
    stored = gl.load(FORMATS / "calibration_v1_regression.pt", model)
    assert isinstance(stored._fitted.calibration.noise, GaussianMixture)
    assert repair_request(stored._fitted.calibration).noise == "learned"
    # Tails that 40 rows could not show again: a Gaussian's ratio of these widths is 3.8.
    parts = torch.tensor([[[0.9, 0.1]], [[0.0, 0.0]], [[0.4, 2.926]]]).double()
    gapa, x = (
        stored._with(replace(stored._fitted.calibration, noise=GaussianMixture(*parts))),
        torch.randn(40, 1),
    )

    def tail(prediction):
        wide, narrow = (torch.sub(*prediction.interval(level)) for level in (0.99, 0.5))
        return float((wide / narrow).median())

    assert tail(gapa(x)) > 15
    assert tail(gapa.recalibrate([(x, gapa(x).sample(1)[0])])(x)) == pytest.approx(tail(gapa(x)), rel=0.3)
