"""90% intervals for the top 15% of an input, which training and validation never saw.

python -m benchmarks.beyond

Scores are interval scores in the target's standard deviations. Lower is better.
"""

from dataclasses import replace

import torch

from benchmarks.six_tables import coverage, fitted, parser, report, trained
from gapa_lightning.core.weights import fit_variance_weights

TABLES = ("diamonds", "arm", "weather", "computers", "concrete", "ames")


def interval_score(lower, upper, y):
    return float((upper - lower + 20 * ((lower - y).clamp_min(0) + (y - upper).clamp_min(0))).mean())


def ensemble(models, validation, x):
    """Around their mean, with the variance `θ₁ · disagreement + θ₂` fitted on the validation rows."""
    spread, mean = torch.var_mean(torch.stack([model(validation[0]) for model in models]).double(), 0)
    terms = torch.stack([torch.ones_like(spread), spread])
    constant, weight = fit_variance_weights(terms, (validation[1] - mean).square(), 0 * spread)
    spread, mean = torch.var_mean(torch.stack([model(x) for model in models]), 0)
    half = 1.645 * (constant + weight * spread).sqrt()
    return mean - half, mean + half


def main():
    args, rows = parser(__doc__, TABLES).parse_args(), {}
    for name in args.tables:
        for seed in args.seeds:
            model, (training, validation, (x, y)) = trained(name, seed, beyond=True)
            gapa = fitted(model, training, validation)
            plain = gapa._with(replace(gapa._fitted.calibration, covariance=None))
            models = [trained(name, seed, True, member)[0] for member in range(3)]
            intervals = {"GAPA": gapa(x).interval(0.9), "no leverage": plain(x).interval(0.9)}
            intervals["3 networks"] = ensemble(models, validation, x)
            rows[name, seed] = {
                f"{label} {figure.__name__}": figure(*ends, y)
                for figure in (coverage, interval_score)
                for label, ends in intervals.items()
            }
    report(rows, 3)


if __name__ == "__main__":
    main()
