"""From validation rows to a calibration, and what every calibrated method can then do.

`Rows -> method.measure -> Validation -> calibrate -> Calibration -> method.predict -> Prediction`
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gapa_lightning.compat.lightning import rank_zero_info, transferred_alone
from gapa_lightning.core.adapting import followed
from gapa_lightning.core.bounds import extent_of
from gapa_lightning.core.covariance import Covariance, no_covariance_error
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.fitting import fit_calibration, predicted_rows
from gapa_lightning.core.labelling import label_loadings, updated
from gapa_lightning.core.missing import plain_missing
from gapa_lightning.core.noise import LAWS
from gapa_lightning.core.noise.law import GAUSSIAN
from gapa_lightning.core.prediction import AnyPrediction, Prediction, RegressionPrediction
from gapa_lightning.core.prediction.base import NEEDS_REPAIR
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.core.selection import select
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.core.widening import Widening
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.method import Method
from gapa_lightning.methods.tables import TableReader, is_table, needed
from gapa_lightning.methods.trials import NO_TRIALS, Trials
from gapa_lightning.methods.validation import Validation, read_validation
from gapa_lightning.observe.inspection import no_validation_error
from gapa_lightning.observe.loading.reader import RawBatch, Reader, as_loaders, in_own_order
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.borrowing import borrowed, device_of
from gapa_lightning.observe.tracing.call import BoundCall
from gapa_lightning.storage.files import StrPath, read_torch_file, write_torch_file
from gapa_lightning.storage.formats import stamp, upgraded

# A pool that is one tensor is read in batches of about this many values, and at most this many rows.
POOL_VALUES, POOL_ROWS = 2**19, 2048


def calibrate(method: Method, found: Validation, request: Request, trials: Trials = NO_TRIALS) -> Calibration:
    for note in found.notes * (not request.quiet):
        rank_zero_info(f"GAPA: {note}")
    # Given bounds need only hold for the rows that the law is fitted to.
    given = request.bounds is not None or request.earlier is not None
    extents = [] if given else [extent for extent in (method.extent, found.extent) if extent is not None]
    request = replace(request, extent=extent_of(*extents) if extents else None)
    rows = found.rows if trials.groups is None else replace(found.rows, group=trials.groups[found.rows.place])
    more = None if trials.out_of_fold is None else trials.out_of_fold.measured(method, rows, request)
    factored = replace(found, rows=rows).factored
    calibration = fit_calibration(method.layout, rows, request, method.spread, found.examples, more, factored)
    return trials.widened(replace(calibration, missing=found.missing).to(method.device), method, rows)


def repair_request(earlier: Calibration) -> Request:
    """The options that `earlier` was fitted with. A law that is no longer fitted is named as its option."""
    law = earlier.noise or GAUSSIAN
    noise = next((option for option, kind in LAWS.items() if type(law) is kind), law.name)
    # Offsets that were fitted go on, and need whole logits.
    offsets = True if earlier.offsets is not None else earlier.class_offsets
    missing = None if earlier.missing is None else earlier.missing.given
    return Request(noise, class_offsets=offsets, missing=missing, earlier=earlier)


def read_alone(network: BoundCall, task: str, loader: Any) -> Reader:
    """A loader's rows where no Trainer runs, found in each batch as the fit found the validation rows."""
    if not (loaders := as_loaders(loader)):
        raise no_validation_error()
    model, datamodule = network.model, network.needed("datamodule")
    transfer = partial(transferred_alone, model, device=device_of(model), datamodule=datamodule)
    return Reader("validation", loaders, transfer, Ranks()).using(Splitter(network, task).validation)


def _with_widening(
    rows: Iterable[Rows], earlier: Calibration | None
) -> tuple[Iterable[Rows], Widening | None]:
    """The rows, and the widening that is left once a calibration has learnt from them."""
    if earlier is None or earlier.widening is None or not (rows := list(rows)):
        return rows, None
    return rows, earlier.widening.after(torch.cat([batch.inputs.tensors()[0] for batch in rows]))


def _inputs_at(batches: Iterable[Rows], places: Tensor) -> Inputs:
    """A table's inputs for the rows at these places."""
    x, own = (
        torch.cat(parts).cpu()
        for parts in zip(*((b.inputs.tensors()[0], b.place) for b in batches), strict=True)
    )
    own, order = own.sort()
    return Inputs((x[order[torch.searchsorted(own, places)]],))


def read_calls(network: BoundCall, task: str, loader: Any) -> Iterator[Inputs]:
    model, splitter = network.model, Splitter(network, task)
    for number, batch in enumerate(in_own_order(loader)):
        with borrowed(model):
            batch = transferred_alone(model, batch, 0, device_of(model), network.needed("datamodule"))
        yield from splitter.inputs(RawBatch(batch, 0, number))


def _in_parts(x: Any, device: torch.device) -> Iterator[Inputs]:
    """A tensor or an array, which may be mapped from a file."""
    size = max(1, min(POOL_ROWS, POOL_VALUES // max(1, math.prod(x.shape[1:]))))
    for start in range(0, len(x), size):
        yield Inputs((torch.asarray(x[start : start + size], device=device, copy=True).detach(),))


def check_fingerprint(own: str, stored: str, source: str) -> None:
    if own != stored:
        raise GAPAError(
            f"{source} is a calibration for other weights than this model's. Load the checkpoint that it "
            "was fitted for into the model, or fit again."
        )


class Calibrated(ABC):
    """A method with its calibration. What all three methods offer is written here, once."""

    # Its files' entry in `VERSIONS`.
    _format: ClassVar[str]
    # How the network's table was read, after a fit on one.
    _table: TableReader | None = None

    __call__: Callable[..., AnyPrediction]

    def predict(self, loader: Any) -> AnyPrediction:
        """Predict every row of a loader or a DataFrame, in this process.

        Args:
            loader: A DataLoader or any iterable of batches like the validation loader's, with or without
                their targets. After a fit on a table, also a DataFrame with its input columns.

        Returns:
            One prediction, on the CPU. Rows are in the loader's order, or its data set's where it shuffles.
            Batches with fewer tokens or pixels than others are filled up with NaN.
        """
        source = entities = None
        if is_table(loader):
            loader, source, entities = needed(self._table).described_inputs(loader)
        parts = [self(*inputs.args, **inputs.kwargs).to("cpu") for inputs in self._calls(loader)]
        if not parts:
            raise GAPAError("The loader yields no batches. Give it data.")
        own = {"_entities": entities} if isinstance(parts[0], RegressionPrediction) else {}
        return Prediction._joined(parts)._with(_source=source, **own)

    def recalibrate(
        self, loader: Any, *, class_offsets: bool | None = None, missing: list[float] | None = None
    ) -> Self:
        """Repair the error bars after drift, from newly labelled rows alone, in this process.

        What was learnt from the training data stays, as does `novelty`. The noise law starts from the old
        one, and moves as far as the rows ask. Conformal prediction uses a quarter of the new rows, and none
        of the old.

        Args:
            loader: Batches like the validation loader's, of rows that the model was not trained on. About 200
                rows serve, and 10 are the least. After a fit on a table, also a DataFrame.
            class_offsets: Whether to fit an offset for each class, as when their rates have changed. By
                default as in the first fit.
            missing: The regression targets that stand for no label. By default as in the first fit.

        Returns:
            A new object of this class around the same model. This one is unchanged.

        Example:
            >>> import torch
            >>> import gapa_lightning as gl
            >>> from gapa_lightning.datamodules import ToyDataModule
            >>> data = ToyDataModule()
            >>> model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
            >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
            >>> x = torch.rand(200, 1)
            >>> drifted = model(x).detach() + 3 + 0.1 * torch.randn(200, 1)
            >>> round(float(gapa.recalibrate([(x, drifted)])(x).bias.median()))
            3
        """
        loader, table = self._as_loader(loader, adding=False)
        with torch.inference_mode(False):
            method, request = self._method(), self._request()
            method.all_factors = not method.layout.task.has_classes
            if class_offsets is not None:
                request = replace(request, class_offsets=class_offsets)
            if missing is not None:
                request = replace(request, missing=plain_missing(missing))
            # A law that goes on from its own kind keeps its steps.
            law = request.earlier and request.earlier.noise
            steps = law.steps > 0 if isinstance(law, LAWS[request.noise]) else None
            with method.running():
                rows, widening = _with_widening(self._rows(loader), request.earlier)
            found = read_validation(method, rows, Ranks(), request, steps=steps)
            return self._with(replace(calibrate(method, found, request), widening=widening))._reading(table)

    def update(self, loader: Any, *, missing: list[float] | None = None) -> Self:
        """Learn from newly labelled rows without retraining. What was known is kept, and `mean` stays.

        Call it as labels arrive, and the error bars follow drift: in the long run intervals and prediction
        sets cover at their level. A `GAPAWarning` says when the errors no longer look like the old ones.

        Near these rows a regression's `bias` moves towards their errors, and the error that rows share
        falls. `select` then looks elsewhere.

        Args:
            loader: Batches like the validation loader's, of rows that no fit or update has seen. One row is
                enough. Of more than 8,192, a sample of that size is used. After a fit on a table, also a
                DataFrame.
            missing: The regression targets that stand for no label. By default as in the first fit.

        Returns:
            A new object of this class around the same model. This one is unchanged.

        Example:
            >>> import torch
            >>> import gapa_lightning as gl
            >>> from gapa_lightning.datamodules import ToyDataModule
            >>> data = ToyDataModule()
            >>> model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
            >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
            >>> x = 5 + torch.rand(50, 1)
            >>> round(float(gapa.update([(x, model(x).detach() + 2)])(x).bias.median()))
            2
        """
        loader, table = self._as_loader(loader, adding=True)
        with torch.inference_mode(False):
            method, request = self._method(), self._request()
            if (calibration := request.earlier) is None:
                raise GAPAError(
                    "There is no calibration to update. Fit with validation data, or recalibrate."
                )
            if calibration.alarm is None:
                raise GAPAError(f"The validation rows' errors were not kept. {NEEDS_REPAIR}")
            if missing is not None:
                request = replace(request, missing=plain_missing(missing))
            method.all_factors = True
            with method.running():
                batches, widening = _with_widening(self._rows(loader), calibration)
            steps = calibration.noise is not None and calibration.noise.steps > 0
            found = read_validation(method, batches, Ranks(), request, steps=steps, least=1)
            for note in found.notes:
                rank_zero_info(f"GAPA: {note}")
            layout, rows = method.layout, found.factored or found.rows
            inputs = None if widening is None else _inputs_at(batches, rows.place)
            calibration = followed(
                calibration.to("cpu"),
                layout,
                rows,
                partial(predicted_rows, layout=layout, rows=rows, inputs=inputs),
            )
            calibration = replace(
                updated(calibration, layout, rows), widening=widening, missing=found.missing
            )
            return self._with(calibration.to(method.device))._reading(table)

    def select(self, pool: Any, count: int, *, labelled: Any = None) -> Tensor:
        """Choose the rows to label next: unlike each other and the training rows, and like many in the pool.

        Args:
            pool: A tensor of inputs, or any iterable of batches like the validation loader's, with or without
                their targets. It is read once, and may be larger than memory. After a fit on a table, also a
                DataFrame.
            count: How many rows to choose.
            labelled: The rows that have labels already, in any of those forms. A calibration knows only
                roughly where they lie, so they make for a better choice where targets have little noise.

        Returns:
            `(count,)` distinct positions in the pool, best first. Positions are in the loader's order, or its
            data set's where it shuffles.

        Example:
            >>> import torch
            >>> import gapa_lightning as gl
            >>> from gapa_lightning.datamodules import ToyDataModule
            >>> data = ToyDataModule()
            >>> model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
            >>> gapa = gl.fit(model, data.train_dataloader(), data.val_dataloader())
            >>> gapa.select(torch.randn(500, 1), 10).shape
            torch.Size([10])
        """
        if not isinstance(count, Integral) or count < 1:
            raise GAPAError(f"count is {count!r}. Pass a whole number of at least 1.")
        progress = sys.stderr.isatty()
        with torch.inference_mode(False):
            method, calibration = self._method(), self._request().earlier
            method.all_factors = True
            covariance = ((calibration and calibration.covariance) or Covariance.plain()).whole()
            read = partial(self._loadings, method, calibration, covariance, progress)
            return select(read(pool), int(count), None if labelled is None else read(labelled), progress)

    def _loadings(
        self,
        method: Method,
        calibration: Calibration | None,
        covariance: Covariance,
        progress: bool,
        rows: Any,
    ) -> Iterator[Tensor]:
        """For each batch, what its labels would tell."""
        rows = needed(self._table).inputs(rows) if is_table(rows) else rows
        calls = _in_parts(rows, method.device) if hasattr(rows, "shape") else self._calls(rows)
        for inputs in tqdm(calls, "GAPA: reading rows", leave=False, disable=not progress):
            inputs = self._converted(inputs)
            with method.running():
                measured = method.measure(inputs)
                if (factors := measured.measurement.factors) is None:
                    raise no_covariance_error("select")
                classes: Any = None
                if method.layout.task.has_classes and calibration is not None:
                    classes = method.predicted(calibration, measured, inputs)
                loadings = label_loadings(covariance, factors, classes)
            yield loadings

    def save(self, path: StrPath) -> None:
        """Write what was fitted, without a network's weights.

        Args:
            path: The file. An earlier one is replaced only once the new one is complete.
        """
        table = {} if self._table is None else {"trained_table": self._table.state()}
        write_torch_file(path, stamp(self._format) | self._stored() | table)

    def _reading(self, table: TableReader | None) -> Self:
        self._table = table
        return self

    def _as_loader(self, data: Any, *, adding: bool) -> tuple[Any, TableReader | None]:
        """A loader, and the table for the calibration that learns from it."""
        return needed(self._table).labelled(data, adding=adding) if is_table(data) else (data, self._table)

    def _opened(self, path: StrPath) -> Self:
        """The same model with the calibration in a file that `save` wrote."""
        otherwise = f"is no calibration for {type(self).__name__}. Pass one from update or recalibrate."
        content = upgraded(read_torch_file(path), self._format, str(path), otherwise)
        table = self._table and self._table.continuing(content.get("trained_table"))
        return self._restored(content, str(path))._reading(table)

    @abstractmethod
    def _method(self) -> Method:
        """Ready to measure, on the model's device."""

    @abstractmethod
    def _request(self) -> Request:
        """For the next calibration: the `repair_request` of the present one."""

    @abstractmethod
    def _rows(self, loader: Any) -> Iterable[Rows]:
        """The user's labelled data, each row with its place."""

    def _calls(self, loader: Any) -> Iterable[Inputs]:
        """The model's arguments in the user's batches, which need no targets."""
        batches = [loader] if hasattr(loader, "shape") else in_own_order(loader)
        return (Inputs((batch[0] if isinstance(batch, tuple | list) else batch,)) for batch in batches)

    def _converted(self, inputs: Inputs) -> Inputs:
        """As a call of this object hands them to its method."""
        return inputs

    @abstractmethod
    def _with(self, calibration: Calibration) -> Self:
        """A new one that differs only in this."""

    @abstractmethod
    def _stored(self) -> dict[str, Any]:
        """A file's content, without its stamp."""

    @abstractmethod
    def _restored(self, content: dict[str, Any], source: str) -> Self:
        """A new one from what `_stored` gave. It refuses the content of another model."""
