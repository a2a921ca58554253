"""Plots of a model with one input, and of its neurons."""

from collections.abc import Callable

import torch
from matplotlib.axes import Axes
from torch import Tensor

from gapa_lightning.errors import GAPAError
from gapa_lightning.gapa.backbone import borrowed
from gapa_lightning.gapa.model import GAPA
from gapa_lightning.gapa.plan import trace
from gapa_lightning.prediction import Prediction, RegressionPrediction
from gapa_lightning.unpacking import Inputs


def widened_grid(x: Tensor) -> Tensor:
    """Inputs like `x`, which has one feature, that reach half of its range beyond each end."""
    low, high = float(x.min()), float(x.max())
    grid = torch.linspace(1.5 * low - 0.5 * high, 1.5 * high - 0.5 * low, 600)
    return grid.to(x).reshape(-1, *x.shape[1:])


def plot_band(ax: Axes, predictor: Callable[..., Prediction], x: Tensor, y: Tensor) -> None:
    """The mean and the 50 and 90% intervals of a model with one input and one output, over `(x, y)`."""
    if x[0].numel() != 1 or y[0].numel() != 1:
        raise GAPAError("A band needs one input and one output. Use the report for other models.")
    grid = widened_grid(x)
    prediction = predictor(grid).to("cpu")
    if not isinstance(prediction, RegressionPrediction):
        raise GAPAError("A band needs a regression model. Use the report for a classifier.")
    grid = grid.flatten().float().cpu()
    for level, alpha in ((0.9, 0.2), (0.5, 0.35)):
        lower, upper = (end.flatten() for end in prediction.interval(level))
        ax.fill_between(grid, lower, upper, color="C0", alpha=alpha, lw=0, label=f"{level:.0%} interval")
    ax.plot(grid, prediction.mean.flatten().float(), color="C0", label="mean")
    ax.scatter(x.flatten().float().cpu(), y.flatten().float().cpu(), s=4, color="0.25", label="data")
    ax.set(xlabel="input", ylabel="target")
    ax.legend(frameon=False)


def plot_neuron(ax: Axes, gapa: GAPA, x: Tensor, neuron: int, *, site: int = 0) -> None:
    """A neuron's activation ± 2 standard deviations of its GP, over the values that the inputs `x` give it.

    `site` counts the layers that have GPs, from 0. Ticks mark the inducing points.
    """
    posterior = gapa._calibration.posterior
    sites = posterior.plan.sites
    if not (0 <= site < len(sites) and 0 <= neuron < sites[site].neurons):
        sizes = ", ".join(str(site.neurons) for site in sites)
        raise GAPAError(f"There is no neuron {neuron} in site {site}. The sites have {sizes} neurons.")
    with borrowed(gapa.model) as names:
        seen = trace(gapa.model, names, posterior.plan, Inputs((x,)), propagate=False)
    h, order = seen.pre(sites[site])[..., neuron].flatten().cpu().sort()
    mean = seen.post(sites[site])[..., neuron].flatten().cpu()[order]
    gps = posterior.gps[site].to("cpu").select(slice(neuron, neuron + 1))
    spread = 2 * gps.variance(h[None].double())[0].sqrt()
    ax.fill_between(h, mean - spread, mean + spread, color="C0", alpha=0.2, lw=0)
    ax.plot(h, mean, color="C0")
    ax.plot(
        gps.inducing[0], [0.04] * gps.inducing.shape[1], "|", color="0.25", transform=ax.get_xaxis_transform()
    )
    ax.set_title(f"neuron {neuron}", fontsize="small")
