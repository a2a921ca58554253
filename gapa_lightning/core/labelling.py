"""What the error that rows share says of new rows: those with labels, and those that might get one."""

from dataclasses import replace

import torch
from torch import Tensor

from gapa_lightning.core.covariance import LARGEST_SCORE, Covariance
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.fitting import predicted_rows
from gapa_lightning.core.layout import OutputLayout
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.core.prediction import ClassPrediction


def updated(calibration: Calibration, layout: OutputLayout, rows: ValidationRows) -> Calibration:
    """Conditioned on labelled rows. A classifier only notes where they lie, for `select`."""
    has_classes = layout.task.has_classes
    covariance = calibration.covariance or (Covariance.plain() if has_classes else None)
    if covariance is None or rows.factors is None:
        return calibration
    rows = rows.distinct
    assert rows.factors is not None
    prediction, factors = predicted_rows(calibration.to("cpu"), layout, rows), rows.factors
    if has_classes:
        factors = factors * _doubt(prediction, len(factors)).sqrt()[:, None]
        residuals = torch.zeros(len(factors), 1)
    else:
        residuals = (rows.target - prediction.mean - prediction.bias) / prediction.std
        # A wild label must not drag its neighbours along, but all the rows may be far off together.
        middle = residuals.nanmedian(0).values
        reach = LARGEST_SCORE * (residuals - middle).abs().nanmedian(0).values.clamp_min(1)
        residuals = residuals.clamp(middle - reach, middle + reach)
    conditioned = covariance.to("cpu").conditioned(factors, residuals)
    return replace(calibration, covariance=conditioned.to(calibration.constant.device))


def label_loadings(covariance: Covariance, factors: Tensor, classes: ClassPrediction | None) -> Tensor:
    """`(rows, rank)`: what each row's label would tell. The output with most shared error stands for all."""
    loadings = covariance.loadings(factors)[:, int(covariance.scale.argmax()), : factors.shape[1]]
    return loadings if classes is None else loadings * _doubt(classes, len(factors)).sqrt()[:, None]


def _doubt(prediction: ClassPrediction, rows: int) -> Tensor:
    """`(rows,)`: the Fisher information that a label holds on the logits, summed over them."""
    probs = prediction.probs.reshape(rows, -1)
    return (probs * (1 - probs)).sum(1)
