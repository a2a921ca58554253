"""What all predictions share."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from gapa_lightning.core.conformal import Conformal
from gapa_lightning.core.prediction.columns import (
    Columns,
    Levels,
    SourceRows,
    joined_levels,
    listed_levels,
    number_columns,
)
from gapa_lightning.core.prediction.deferred import Deferred, DeferredField, later
from gapa_lightning.errors import GAPAError
from gapa_lightning.storage.records import Record

if TYPE_CHECKING:
    import pandas as pd

NEEDS_VALIDATION = "Fit again with validation data."
NEEDS_REPAIR = (
    "This calibration is from an earlier release. Renew it with gapa.recalibrate(val_loader), or fit again."
)


class Prediction(Record, schema="prediction"):
    """A batch of predictions, and the base of `RegressionPrediction` and `ClassPrediction`.

    `prediction[rows]` selects examples with a slice, a mask or indices. `.to(device)` moves them.

    Args:
        mean: The model's output, `(batch, ...)`. For a classifier, its logits or its own probabilities.
        variance: The variance of a new observation, shaped like `mean`. For a classifier, that of the logits.
        epistemic: The part of `variance` that comes from the GPs, shaped like `mean`.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = x[:, 0] + 0.1 * torch.randn(400)
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> isinstance(prediction, gl.Prediction)
        True
        >>> prediction[prediction.novelty.argsort()[-3:]].mean.shape  # the three most unfamiliar rows
        torch.Size([3])
    """

    mean: Tensor
    variance: Tensor
    epistemic: Tensor
    _novelty: Tensor | None = field(default=None, repr=False, kw_only=True)
    _distance: Tensor | None = field(default=None, repr=False, kw_only=True)
    _position_novelty: Tensor | None = field(default=None, repr=False, kw_only=True)
    _conformal: Conformal | None = field(default=None, repr=False, kw_only=True)
    # The baseline's one fitted figure for each output: a variance, or a temperature.
    _constant: Tensor | None = field(default=None, repr=False, kw_only=True)
    _source: SourceRows | None = field(default=None, repr=False, kw_only=True)

    # How many axes the output has, with that of the batch.
    _axes: int = field(default=1, repr=False, kw_only=True)

    _per_example: ClassVar[tuple[str, ...]] = (
        "mean",
        "variance",
        "epistemic",
        "_novelty",
        "_distance",
        "_position_novelty",
    )

    @property
    def novelty(self) -> Tensor:
        """For each example, the share of validation inputs that lie closer to the training data, `(batch,)`.

        It is spread evenly from 0 to 1 for familiar inputs, and is near 1 for unfamiliar ones.
        """
        return _measured("novelty", self._novelty)

    @property
    def distance(self) -> Tensor:
        """The distance from the training data that `novelty` ranks, `(batch,)`.

        It keeps growing where `novelty` has reached 1, so it orders unfamiliar inputs. Its units are those of
        one calibration.
        """
        return _measured("distance", self._distance)

    @property
    def position_novelty(self) -> Tensor:
        """`novelty` for each token or pixel: shaped like `mean` without its classes or channels.

        It is NaN at padding. In a causal model no later token changes it.
        """
        if self._position_novelty is None:
            raise GAPAError(
                "position_novelty was not fitted. It needs GAPA with joint=True, an output along tokens or "
                "pixels, and a last hidden layer with the same positions. An earlier release's file has none."
            )
        return self._position_novelty

    def __getitem__(self, rows: slice | Tensor) -> Self:
        # The caller may reuse the index before a field that was put off is read.
        rows = copy.deepcopy(rows)
        chosen = {name: later(lambda v: v[rows], v) for name, v in self._own().items()}
        return self._with(**chosen, _source=None if self._source is None else self._source[rows])

    def to_frame(self, level: Levels = 0.9, *, conformal: bool = False) -> "pd.DataFrame":
        """The columns that `gapa predict` writes, with a row for each example.

        Args:
            level: The probability of the intervals or prediction sets, or a list of several.
            conformal: Size the intervals on the reserved validation rows.

        Returns:
            For a DataFrame's prediction, that frame with its index, then our columns and `flags`.
        """
        import pandas as pd

        if (source := self._source) is None:
            return pd.DataFrame(self._all_columns(level, conformal, None, None))
        return source.beside(self._all_columns(level, conformal, source.targets, source.classes))

    def _all_columns(
        self, level: Levels, conformal: bool, targets: list[str] | None, classes: list[str] | None
    ) -> Columns:
        columns = {each: self._columns(each, conformal, targets, classes) for each in listed_levels(level)}
        novelty = {} if self._novelty is None else number_columns({"novelty": self.novelty})
        return joined_levels(columns) | novelty

    def to(self, device: torch.device | str) -> Self:
        """A copy whose tensors are on `device`."""
        values = {name: v for name, v in vars(self).items() if isinstance(v, Tensor | Record | Deferred)}

        def moved(value: Tensor | Record) -> Any:
            # The records are parts of the calibration, which all batches share.
            return value._shared_on(device) if isinstance(value, Record) else value.to(device)

        return self._with(**{name: later(moved, value) for name, value in values.items()})

    def _own(self) -> dict[str, Any]:
        """The fields with a row for each example. Here and in `_with`, none is computed that was put off."""
        return {name: vars(self)[name] for name in self._per_example if vars(self)[name] is not None}

    def _with(self, **changes: Any) -> Self:
        return type(self)(
            **{field.name: vars(self)[field.name] for field in dataclasses.fields(self)} | changes
        )

    # Each kind of prediction defines these, and `log_prob`. Metrics, files and plots ask nothing else of it.

    def _nonconformity(self, y: Tensor) -> Tensor:
        """The conformal score: larger for a worse prediction."""
        raise NotImplementedError

    def _labelled(self, y: Tensor) -> Tensor:
        """Which targets count, shaped like `log_prob`."""
        raise NotImplementedError

    @property
    def _metrics(self) -> list[str]:
        """The names in `metrics.LOGGED` that score it. One that ends in `_constant` is for its `baseline`."""
        raise NotImplementedError

    def _columns(
        self, level: float, conformal: bool, targets: list[str] | None, classes: list[str] | None
    ) -> Columns:
        """Those of a file of predictions. A table gives the names of its `targets` or `classes`."""
        raise NotImplementedError

    def _outcomes(self, y: Tensor, level: float, levels: Sequence[float]) -> dict[str, Tensor]:
        """The columns of `plots.outcomes`, each shaped like `log_prob`. `levels` are those to be drawn."""
        raise NotImplementedError

    def _and_baseline(self, metrics: list[str]) -> list[str]:
        return metrics if self._constant is None else [*metrics, *(f"{name}_constant" for name in metrics)]

    @staticmethod
    def _joined(parts: Sequence["Prediction"]) -> Any:
        """All examples of several batches. Those with fewer positions are filled up with NaN."""
        values: dict[str, Any] = {}
        for name in parts[0]._own():
            # A model's own squeeze() takes the batch axis from a batch of one.
            axes = 1 if name.endswith(("novelty", "distance")) else parts[0]._axes + (name == "_slopes")
            join = functools.partial(_padded_cat, least_axes=1 if name in ("_factors", "_entities") else axes)
            values[name] = later(join, *(vars(part)[name] for part in parts))
        return parts[0]._with(**values)

    def _exported(self, level: float) -> dict[str, Tensor]:
        return {"mean": self.mean, "variance": self.variance}

    def _threshold(self, level: float) -> Tensor:
        if self._conformal is None:
            raise GAPAError(f"Conformal prediction was not fitted. {NEEDS_VALIDATION}")
        return self._conformal.threshold(level)

    def _fitted_constant(self) -> Tensor:
        if self._constant is None:
            raise GAPAError(f"The baseline was not fitted. {NEEDS_VALIDATION}")
        return self._constant.to(torch.promote_types(self.mean.dtype, torch.float32))


for _name in ("variance", "epistemic"):
    setattr(Prediction, _name, DeferredField(_name))


def _measured(name: str, values: Tensor | None) -> Tensor:
    if values is None:
        raise GAPAError(
            f"{name} was not fitted. It needs GAPA with joint=True, or an NNGP with validation data. "
            "LaplaceModule has none."
        )
    return values


def _padded_cat(*parts: Tensor, least_axes: int) -> Tensor:
    tensors = list(parts)
    ndim = max(least_axes, *(tensor.ndim for tensor in tensors))
    tensors = [tensor.reshape(*[1] * (ndim - tensor.ndim), *tensor.shape) for tensor in tensors]
    sizes = [max(tensor.shape[axis] for tensor in tensors) for axis in range(ndim)]
    pads = [[n for axis in range(ndim - 1, 0, -1) for n in (0, sizes[axis] - t.shape[axis])] for t in tensors]
    return torch.cat(
        [F.pad(t, pad, value=math.nan) if any(pad) else t for t, pad in zip(tensors, pads, strict=True)]
    )
