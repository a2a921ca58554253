"""Plots of a model with one input, and of its neurons."""

from collections.abc import Callable

import torch
from matplotlib.axes import Axes
from torch import Tensor

from gapa_lightning.core.prediction import Prediction, RegressionPrediction
from gapa_lightning.core.rows import Inputs
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.gapa.model import GAPA
from gapa_lightning.methods.gapa.plan import trace
from gapa_lightning.observe.tracing.borrowing import borrowed


def widened_grid(x: Tensor) -> Tensor:
    """Evenly spaced inputs that reach half of the data's range beyond each end.

    Args:
        x: Inputs with one feature, `(rows, 1)`.

    Returns:
        The grid, `(600, 1)`.

    Example:
        >>> import torch
        >>> from gapa_lightning.plots import widened_grid
        >>> widened_grid(torch.tensor([[0.0], [2.0]]))[[0, -1]].tolist()
        [[-1.0], [3.0]]
    """
    low, high = float(x.min()), float(x.max())
    grid = torch.linspace(1.5 * low - 0.5 * high, 1.5 * high - 0.5 * low, 600)
    return grid.to(x).reshape(-1, *x.shape[1:])


def plot_band(ax: Axes, predictor: Callable[..., Prediction], x: Tensor, y: Tensor) -> None:
    """The mean and the 50 and 90% intervals of a model with one input and one output, over `(x, y)`.

    Args:
        ax: The matplotlib axes to draw on.
        predictor: A `GAPA`, an `NNGP` or a fitted module.
        x: Inputs `(rows, 1)`.
        y: Targets `(rows, 1)`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> data = ToyDataModule()
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
        >>> from gapa_lightning.plots import plot_band
        >>> from matplotlib.figure import Figure
        >>> ax = Figure().subplots()
        >>> plot_band(ax, gapa, *data.splits["test"])
        >>> ax.get_legend_handles_labels()[1]
        ['90% interval', '50% interval', 'mean', 'data']
    """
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
    """A neuron's activation ± 2 standard deviations of its GP. Ticks mark the inducing points.

    Args:
        ax: The matplotlib axes to draw on.
        gapa: The fitted error bars.
        x: A batch of the model's one input. The plot spans the values that it gives the neuron.
        neuron: The neuron's index in its layer.
        site: The layer's index among those that have GPs.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> data = ToyDataModule()
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
        >>> from gapa_lightning.plots import plot_neuron
        >>> from matplotlib.figure import Figure
        >>> ax = Figure().subplots()
        >>> plot_neuron(ax, gapa, data.splits["test"][0], 3)
        >>> ax.get_title()
        'neuron 3'
    """
    posterior = gapa._fitted.posterior
    sites = posterior.plan.sites
    if not (0 <= site < len(sites) and 0 <= neuron < sites[site].neurons):
        sizes = ", ".join(str(site.neurons) for site in sites)
        raise GAPAError(f"There is no neuron {neuron} in site {site}. The sites have {sizes} neurons.")
    with borrowed(gapa.model) as names:
        seen = trace(gapa._network, names, posterior.plan, Inputs((x,)), propagate=False)
    h, order = seen.pre(sites[site])[..., neuron].flatten().cpu().sort()
    mean = seen.post(sites[site])[..., neuron].flatten().cpu()[order]
    gps = posterior.gps[site].to("cpu").select(slice(neuron, neuron + 1))
    spread, ticks = 2 * gps.variance(h[None].double())[0].sqrt(), gps.inducing[0]
    ax.fill_between(h, mean - spread, mean + spread, color="C0", alpha=0.2, lw=0)
    ax.plot(h, mean, color="C0")
    ax.plot(ticks, [0.04] * len(ticks), "|", color="0.25", transform=ax.get_xaxis_transform())
    ax.set_title(f"neuron {neuron}", fontsize="small")
