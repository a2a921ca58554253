"""What validation rows add to the posterior: a noise law or a temperature, novelty and conformal scores."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from gapa_lightning.conformal import Conformal, is_reserved
from gapa_lightning.noise import NoiseLaw, fit_noise_law
from gapa_lightning.prediction import ClassPrediction, Prediction, RegressionPrediction
from gapa_lightning.records import Record
from gapa_lightning.scales import fit_temperature_weights
from gapa_lightning.targets import aligned


@dataclass(frozen=True, eq=False)
class Calibration(Record):
    """Fitted on the validation rows that are not reserved.

    Attributes:
        familiar: Their epistemic variances, sorted.
        constant: The baseline's variance for each output, or its temperature.
        scale: For regression, the factor on each output's variance. For classes, `(θ₂, θ₁)` of the squared
            temperature `θ₂ + θ₁ · epistemic`.
    """

    familiar: Tensor
    constant: Tensor
    scale: Tensor
    noise: NoiseLaw | None = None
    conformal: Conformal | None = None

    def __call__(self, plain: Prediction) -> Prediction:
        epistemic = _per_row(plain.epistemic)
        novelty = torch.searchsorted(self.familiar, epistemic).double() / len(self.familiar)
        common = {"_novelty": novelty, "_conformal": self.conformal, "_constant": self.constant}
        if isinstance(plain, ClassPrediction):
            temperature = (self.scale[0] + self.scale[1] * epistemic[:, None]).sqrt()
            return dataclasses.replace(plain, _temperature=temperature, **common)  # type: ignore[arg-type]
        variances = plain.variance * self.scale, plain.epistemic * self.scale
        return RegressionPrediction(plain.mean, *variances, _noise=self.noise, **common)  # type: ignore[arg-type]


def calibrate(plain: Prediction, y: Tensor, learn_noise: bool) -> Calibration:
    """`plain` is the GP's own prediction for all validation rows."""
    classes = isinstance(plain, ClassPrediction)
    y = aligned(y, plain.mean.shape[:1]).long() if classes else aligned(y, plain.mean.shape).double()
    reserved = is_reserved(torch.arange(len(y), device=y.device))
    fitting, targets = plain[~reserved], y[~reserved]
    epistemic = _per_row(fitting.epistemic)
    familiar = epistemic.sort().values
    if classes:
        terms = torch.stack([torch.ones_like(epistemic), epistemic], 1)
        constant = _temperature_weights(terms[:, :1], fitting.mean, targets)[0].sqrt()
        calibration = Calibration(familiar, constant, _temperature_weights(terms, fitting.mean, targets))
    else:
        residuals = targets - fitting.mean
        # Targets that are fitted perfectly still leave the baseline a positive variance.
        constant = residuals.square().mean(0).maximum(1e-12 * fitting.variance.mean(0))
        calibration = Calibration(familiar, constant, torch.ones_like(constant))
        if learn_noise:
            law, scale = fit_noise_law(residuals / fitting.variance.sqrt())
            calibration = Calibration(familiar, constant, scale, law)
    scores = calibration(plain[reserved])._nonconformity(y[reserved])
    return dataclasses.replace(calibration, conformal=Conformal.from_scores(scores))


def _per_row(epistemic: Tensor) -> Tensor:
    """The outputs share one kernel, so their variances are proportional and the first stands for all."""
    return epistemic.reshape(len(epistemic), epistemic.shape[1:].numel())[:, 0].contiguous()


@torch.inference_mode(False)
def _temperature_weights(terms: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """`θ > 0` that minimises the NLL of `scores / √(terms · θ)`, for terms `(rows, count)`."""
    # The fit starts at a temperature of 1, and scores are far smaller than logits.
    unit = scores.square().mean().clamp_min(1e-300) / 8
    terms, labels = terms.T[..., None].clone(), labels[:, None].clone()
    return unit * fit_temperature_weights(
        terms, scores / unit.sqrt(), labels, torch.zeros_like(terms[0]), False
    )
