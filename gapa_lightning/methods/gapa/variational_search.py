"""The state of a variational fit: the GPs being trained, and the best ones on validation data so far."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.fitting import validation_nll
from gapa_lightning.core.measured import ValidationRows
from gapa_lightning.methods.gapa.fitting import calibrated, check_data, check_fit, fit_posterior
from gapa_lightning.methods.gapa.measuring import GAPAMethod
from gapa_lightning.methods.gapa.plan import Plan
from gapa_lightning.methods.gapa.posterior import FittedGAPA, Posterior
from gapa_lightning.methods.gapa.setup import FitSetup
from gapa_lightning.methods.gapa.variational import VariationalPosterior
from gapa_lightning.methods.validation import read_validation
from gapa_lightning.observe.inspection import MIN_VALIDATION_ROWS
from gapa_lightning.observe.loading.reader import Reader
from gapa_lightning.observe.tracing.borrowing import device_of
from gapa_lightning.storage.records import Record

CHECKED_ROWS = 2**15


@dataclass
class VariationalSearch:
    current: VariationalPosterior
    best: Posterior
    # The NLL of each checked validation row under `best`.
    losses: Tensor
    # Checks since the best one.
    misses: int = 0
    # The calibration of `best`, once something has needed it.
    calibration: FittedGAPA | None = None
    # Whether a calibration has already said what it found in the validation rows.
    reported: bool = False
    # More of the training rows' hashes than a checkpoint holds.
    trained_on: Tensor | None = None

    @classmethod
    def start(cls, setup: FitSetup, train: Reader) -> "VariationalSearch":
        """Begin at GAPA-Free, which therefore stays the result if training never improves on it."""
        check_data(setup, setup.val, MIN_VALIDATION_ROWS)
        (free, trained_on), task = fit_posterior(setup, train), setup.plan.layout.task
        rows = _checked_rows(setup, free, True, trained_on)
        # Each term starts with half of the variance, since a weight near zero would pass on no gradient.
        baseline = task.fit_baseline(task.screened(rows)).flatten()
        raw = rows.raw.mean(0).reshape(len(baseline), -1).mean(1)
        halves = torch.stack([baseline, baseline / torch.where(raw > 1e-30, raw, 1)]) / 2
        current = VariationalPosterior(free, halves.to(device_of(setup.network.model)))
        return cls(current, free, validation_nll(task, rows, setup.options.robust), trained_on=trained_on)

    @property
    def plan(self) -> Plan:
        return self.best.plan

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.current.parameters()

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For Adam, each with the multiple of the learning rate that suits it."""
        sites: Any = self.current.sites
        return [
            {"params": [site.factor for site in sites], "pace": 1 / 3},
            # A neuron's weight in the sum has to move by orders of magnitude.
            {"params": [site.log_signal for site in sites], "pace": 3.0},
            {"params": [*(site.stretch for site in sites), self.current.log_weights], "pace": 1.0},
        ]

    def check(self, setup: FitSetup) -> None:
        """Keep the current GPs if, with θ refitted, they beat the best. Reserved rows take no part."""
        self.misses += 1
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            return
        posterior = self.current.posterior()
        losses = _losses(setup, posterior, self.trained_on)
        if setup.val.ranks.from_first(lambda: _is_better(losses, self.losses)):
            self.best, self.losses, self.misses, self.calibration = posterior, losses, 0, None

    def resumed(self, setup: FitSetup) -> "VariationalSearch":
        """A copy on the model's device, scored and calibrated anew: the validation data may have changed."""
        search = VariationalSearch.from_state(self.state(), device_of(setup.network.model))
        search.losses = _losses(setup, search.best, None, announce=True)
        if search.calibration is not None:
            search.calibrate(setup)
        return search

    def calibrate(self, setup: FitSetup) -> None:
        self.calibration = calibrated(setup, self.best, self.trained_on, quiet=self.reported)
        self.reported = True

    def state(self) -> dict[str, Any]:
        calibration = None if self.calibration is None else self.calibration.calibration
        parameters = self.current.state_dict()
        return _StoredSearch(self.current.free, parameters, self.best, self.misses, calibration).state()

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device) -> "VariationalSearch":
        stored = _StoredSearch.from_state(state).to(device)
        current = VariationalPosterior(stored.free, stored.parameters["log_weights"].exp())
        current.load_state_dict(stored.parameters)
        fitted = None if stored.calibration is None else FittedGAPA(stored.best, stored.calibration)
        return cls(current, stored.best, torch.empty(0), stored.misses, fitted)


class _StoredSearch(Record, schema="search"):
    free: Posterior
    parameters: dict[str, Tensor]
    best: Posterior
    misses: int
    calibration: Calibration | None


def _is_better(losses: Tensor, best: Tensor) -> bool:
    """Whether the gain exceeds its standard error. Chasing smaller ones overfits a small validation set."""
    gains = best - losses if len(best) == len(losses) else best.mean() - losses
    return bool(gains.mean() > gains.std() / len(gains) ** 0.5)


def _losses(
    setup: FitSetup, posterior: Posterior, trained_on: Tensor | None, announce: bool = False
) -> Tensor:
    rows = _checked_rows(setup, posterior, announce, trained_on)
    return validation_nll(posterior.plan.layout.task, rows, setup.options.robust)


def _checked_rows(
    setup: FitSetup, posterior: Posterior, announce: bool, trained_on: Tensor | None
) -> ValidationRows:
    hashes = posterior.hashes if trained_on is None else trained_on
    # The joint variance is not trained, so the search for the nearest vector is skipped.
    posterior = Posterior(
        dataclasses.replace(posterior.plan, joint_site=None), posterior.gps, None, hashes=hashes
    )
    method = GAPAMethod(setup.network, posterior)
    found = read_validation(method, setup.val.batches(CHECKED_ROWS), setup.val.ranks, setup.options.request)
    if announce:
        check_fit(setup, method, found)
    return found.rows[~found.rows.reserved]
