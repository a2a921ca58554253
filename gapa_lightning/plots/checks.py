"""Plots that show whether error bars hold.

Each `plot_` function takes a prediction and its targets, and pools all outputs. The `draw_` functions take
the table of `outcomes`, which a long test run can gather a batch at a time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from gapa_lightning.core.prediction import ClassPrediction, Prediction, RegressionPrediction
from gapa_lightning.errors import GAPAError
from gapa_lightning.plots.outcomes import LEVEL, LEVELS, equal_bins, group_coverage, outcomes, share_bounds

IDEAL: dict[str, Any] = {"color": "0.55", "linestyle": "--", "linewidth": 1}


def plot_coverage(ax: Axes, prediction: Prediction, target: Tensor) -> None:
    """The share of targets inside the intervals, or the prediction sets, against their level.

    Args:
        ax: The matplotlib axes to draw on.
        prediction: Predictions for labelled rows. All outputs are pooled.
        target: Their targets: shaped like `prediction.mean`, or class indices.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = x[:, 0] + 0.1 * torch.randn(400)
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> from gapa_lightning.plots import plot_coverage
        >>> from matplotlib.figure import Figure
        >>> ax = Figure().subplots()
        >>> plot_coverage(ax, prediction, target)
        >>> ax.get_xlabel()
        'level'
    """
    if isinstance(prediction, ClassPrediction):
        prediction._threshold(LEVELS[0])
    draw_coverage(ax, outcomes(prediction, target))


def plot_error_against_spread(ax: Axes, prediction: RegressionPrediction, target: Tensor) -> None:
    """The root mean square error against the predicted standard deviation, in bins of the latter.

    Args:
        ax: The matplotlib axes to draw on.
        prediction: Predictions for labelled rows. All outputs are pooled.
        target: Their targets: shaped like `prediction.mean`, or class indices.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = x[:, 0] + 0.1 * torch.randn(400)
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> from gapa_lightning.plots import plot_error_against_spread
        >>> from matplotlib.figure import Figure
        >>> ax = Figure().subplots()
        >>> plot_error_against_spread(ax, prediction, target)
        >>> ax.get_xlabel()
        'predicted standard deviation'
    """
    if not isinstance(prediction, RegressionPrediction):
        raise GAPAError("Errors and spreads need a regression model. Use plot_reliability for a classifier.")
    draw_error_against_spread(ax, outcomes(prediction, target))


def plot_reliability(ax: Axes, prediction: ClassPrediction, target: Tensor) -> None:
    """Accuracy against the probability of the predicted class, in bins of the latter.

    Args:
        ax: The matplotlib axes to draw on.
        prediction: Predictions for labelled rows. All outputs are pooled.
        target: Their targets: shaped like `prediction.mean`, or class indices.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = (x[:, 0] + 0.3 * torch.randn(400) > 0).long()
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> from gapa_lightning.plots import plot_reliability
        >>> from matplotlib.figure import Figure
        >>> ax = Figure().subplots()
        >>> plot_reliability(ax, prediction, target)
        >>> ax.get_ylabel()
        'share that is right'
    """
    if not isinstance(prediction, ClassPrediction) or prediction._temperature is None:
        raise GAPAError("Reliability needs a classifier fitted with validation data. Try plot_coverage.")
    draw_reliability(ax, outcomes(prediction, target))


def plot_group_coverage(ax: Axes, prediction: Prediction, target: Tensor, groups: Sequence[object]) -> None:
    """The coverage of the 90% intervals or sets in each group, with its margin for chance.

    Args:
        ax: The matplotlib axes to draw on.
        prediction: Predictions for labelled rows. All outputs are pooled.
        target: Their targets: shaped like `prediction.mean`, or class indices.
        groups: A label for each example.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = x[:, 0] + 0.1 * torch.randn(400)
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> from gapa_lightning.plots import plot_group_coverage
        >>> from matplotlib.figure import Figure
        >>> ax = Figure().subplots()
        >>> plot_group_coverage(ax, prediction, target, ["north", "south"] * 50)
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['north', 'south']
    """
    if len(groups) != len(target):
        raise GAPAError(f"There are {len(groups)} group labels for {len(target)} examples. Give one each.")
    if isinstance(prediction, ClassPrediction):
        prediction._threshold(LEVEL)
    table = outcomes(prediction, target)
    draw_group_coverage(ax, group_coverage(table, np.asarray(groups)[table["example"]]))


def plot_novelty(ax: Axes, prediction: Prediction) -> None:
    """The histogram of novelty, which is flat for inputs like the validation rows.

    Args:
        ax: The matplotlib axes to draw on.
        prediction: Predictions that have `novelty`. They need no targets.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = x[:, 0] + 0.1 * torch.randn(400)
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> from gapa_lightning.plots import plot_novelty
        >>> from matplotlib.figure import Figure
        >>> ax = Figure().subplots()
        >>> plot_novelty(ax, prediction)
        >>> len(ax.patches)
        10
    """
    draw_novelty(ax, pd.DataFrame({"novelty": prediction.novelty.double().cpu().numpy()}))


def draw_coverage(ax: Axes, table: pd.DataFrame) -> None:
    levels = [level for level in LEVELS if "reach" not in table or level <= table["reach"].min()]
    ax.plot([0, 1], [0, 1], **IDEAL, label="ideal")
    for column, label, colour in (("needed_constant", "constant", "C1"), ("needed", "model", "C0")):
        if column in table:
            shares = [(table[column] <= level).mean() for level in levels]
            ax.plot(levels, shares, "o-", color=colour, markersize=4, label=label)
    _in_percent(ax, "level", "share of targets covered")


def draw_error_against_spread(ax: Axes, table: pd.DataFrame) -> None:
    squares = pd.DataFrame({"spread": table["std"], "error": table["target"] - table["mean"]}) ** 2
    bins = squares.groupby(equal_bins(table["std"])).mean() ** 0.5
    top = 1.1 * float(bins.to_numpy().max())
    ax.plot([0, top], [0, top], **IDEAL, label="ideal")
    ax.plot(bins["spread"], bins["error"], "o-", color="C0", markersize=4, label="model")
    ax.set(xlabel="predicted standard deviation", ylabel="root mean square error")
    ax.legend(frameon=False)


def draw_reliability(ax: Axes, table: pd.DataFrame) -> None:
    right, lowest = table["chosen"] == table["target"], table["confidence"].min()
    ax.plot([lowest, 1], [lowest, 1], **IDEAL, label="ideal")
    for column, label, colour in (("confidence_constant", "constant", "C1"), ("confidence", "model", "C0")):
        if column in table:
            bins = (
                pd.DataFrame({"said": table[column], "right": right})
                .groupby(equal_bins(table[column]))
                .mean()
            )
            ax.plot(bins["said"], bins["right"], "o-", color=colour, markersize=4, label=label)
    _in_percent(ax, "probability of the predicted class", "share that is right")


def draw_group_coverage(ax: Axes, groups: pd.DataFrame) -> None:
    """`groups` is from `group_coverage`. The bars are 95% confidence intervals."""
    shares, places = groups["share"].to_numpy(), np.arange(len(groups))
    bounds = np.array([share_bounds(s * n, n) for s, n in zip(shares, groups["independent"], strict=True)])
    ax.axvline(LEVEL, **IDEAL)
    ax.errorbar(shares, places, xerr=np.abs(bounds.T - shares), fmt="o", color="C0", markersize=4)
    ax.set_yticks(places, [printable(label) for label in groups.index], parse_math=False)
    ax.set(ylim=(len(groups) - 0.5, -0.5), xlim=(min(0.68, bounds.min() - 0.02), 1.01))
    ax.set_xlabel(f"coverage at {LEVEL:.0%}")
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5]))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def draw_novelty(ax: Axes, table: pd.DataFrame) -> None:
    weights = np.full(len(table), 1 / len(table))
    ax.hist(table["novelty"], np.linspace(0, 1, 11).tolist(), weights=weights, color="C0", rwidth=0.92)
    ax.axhline(0.1, **IDEAL)
    ax.set(xlabel="novelty", ylabel="share of rows")
    ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def printable(label: object, most: int = 32) -> str:
    """Short, and without the control characters that would break an SVG file."""
    text = "".join(character if character.isprintable() else " " for character in str(label))
    return text if len(text) <= most else text[: most - 1] + "…"


def _in_percent(ax: Axes, xlabel: str, ylabel: str) -> None:
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(frameon=False)
