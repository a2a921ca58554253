"""Plots of predictions and of neurons. Each draws on the matplotlib axes that it is given."""

from gapa_lightning.plots.checks import (
    plot_coverage,
    plot_error_against_spread,
    plot_group_coverage,
    plot_novelty,
    plot_reliability,
)
from gapa_lightning.plots.curves import plot_band, plot_neuron, widened_grid

__all__ = [
    "plot_band",
    "plot_coverage",
    "plot_error_against_spread",
    "plot_group_coverage",
    "plot_neuron",
    "plot_novelty",
    "plot_reliability",
    "widened_grid",
]
