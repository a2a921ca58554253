"""The exact GP of an infinitely wide network."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Callable, Collection
from typing import Any, Literal, Self, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from gapa_lightning.compat.lightning import rank_zero_info
from gapa_lightning.core.bounds import BoundsOption, plain_bounds
from gapa_lightning.core.conformal import is_reserved
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.missing import find_missing, plain_missing
from gapa_lightning.core.noise import LAWS, LawName
from gapa_lightning.core.overlap import STORED_HASHES, smallest
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.core.ranks import Ranks, digest
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.errors import GAPAError, GAPAWarning, check_choice, check_device
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.fitted import Fitted, Settings
from gapa_lightning.methods.nngp.kernel import NNGPKernel
from gapa_lightning.methods.nngp.measuring import NNGPMethod, as_rows, read_pair, tallied
from gapa_lightning.methods.nngp.memory import budget, check_memory
from gapa_lightning.methods.nngp.posterior import solve
from gapa_lightning.methods.nngp.predictor import Predictor
from gapa_lightning.methods.nngp.progress import announce
from gapa_lightning.methods.nngp.repeats import identify
from gapa_lightning.methods.nngp.scaling import Mode, Pair, Scalers, finite_pair
from gapa_lightning.methods.nngp.scoring import Problem
from gapa_lightning.methods.nngp.selection import LADDERS, Choice, select
from gapa_lightning.methods.nngp.table import Function
from gapa_lightning.methods.pipeline import Calibrated, calibrate, check_fingerprint, repair_request
from gapa_lightning.methods.trials import NO_TRIALS, Trials
from gapa_lightning.methods.validation import read_validation
from gapa_lightning.observe.inspection import MIN_VALIDATION_ROWS
from gapa_lightning.storage.files import StrPath, read_torch_file
from gapa_lightning.storage.formats import upgraded


class NNGP(Calibrated):
    """The exact GP of an infinitely wide network, without Lightning, for regression and classes.

    It works in float64, on the device of the training inputs. After `fit`, calling it on `(batch, ...)` gives
    a `Prediction` shaped like the targets, or `(batch, classes)`.

    `recalibrate` takes a loader or a pair `(x, y)`. A file from `save` holds the training inputs, but not the
    Cholesky factor.

    Args:
        kernel: An `NNGPKernel` or a `ConvNNGPKernel`, which is never changed. By default a ReLU kernel
            whose depth and variances are chosen from the data.
        noise_variance: Variance of the noise on the targets, after any scaling. By default chosen.
        choose: Which of "depth", "weight_variance" and "bias_variance" to choose from the data, starting
            from the kernel's values. By default none, or all three where no kernel is given.
        criterion: How values that were left out are chosen: by the marginal "likelihood" of the training
            rows, or by the loss on "validation" rows.
        noise: With validation data, "learned" fits the size and shape of a regression's residuals.
            "gaussian" keeps the GP's own distribution.
        bounds: `(low, high)` for regression targets, as in `gl.fit`. It needs validation data.
        class_offsets: Whether each class gets an offset, as in `gl.fit`. It needs validation data.
        missing: The regression targets that stand for no label, as in `gl.fit`.
        scaling: Standardise the "columns" of the inputs, each of their "rows", or "none". Regression
            targets are standardised with either. "auto" takes rows for images and columns for tables,
            which also get a weight each if both variances are chosen.
        sharded: Share the matrix between the ranks of `torch.distributed`. They must then all call `fit`
            with the same data, and all call the GP, each with rows of its own.
        progress: Show a progress bar during long work, and an estimate before it.

    Example:
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x = torch.randn(400, 2)
        >>> y = x[:, 0] + 0.1 * torch.randn(400)
        >>> gp = gl.NNGP(gl.NNGPKernel()).fit(x[:100], y[:100], validation=(x[100:300], y[100:300]))
        >>> prediction, target = gp(x[300:]), y[300:]
        >>> prediction.interval(0.9)[0].shape
        torch.Size([100])
        >>> gp.save("gp.pt")
        >>> torch.allclose(gl.NNGP.load("gp.pt").mean(x[300:]), prediction.mean)
        True
    """

    _format = "nngp"
    # Only while `NNGPModule` fits it, which may be on a table.
    _trials: Callable[[Predictor], Trials] | None = None
    # For a pickle of an earlier release.
    bounds: BoundsOption = None
    class_offsets: bool | None = None
    missing: list[float] | None = None

    def __init__(
        self,
        kernel: NetworkKernel | None = None,
        *,
        noise_variance: float | None = None,
        choose: Collection[str] | None = None,
        criterion: Literal["likelihood", "validation"] = "likelihood",
        noise: LawName = "learned",
        bounds: BoundsOption = None,
        class_offsets: bool | None = None,
        missing: list[float] | None = None,
        scaling: Mode = "none",
        sharded: bool = False,
        progress: bool = True,
    ) -> None:
        if kernel is not None and (not isinstance(kernel, NetworkKernel) or kernel.batch_shape):
            raise GAPAError("NNGP takes one NNGPKernel with no batch shape. For others use an ExactGP.")
        if kernel is not None and kernel.active_dims is not None:
            raise GAPAError("NNGP uses every column. Select them before fitting, not with active_dims.")
        if noise_variance is not None and not 0 <= noise_variance < math.inf:
            raise GAPAError(f"noise_variance is {noise_variance}. Pass zero or a positive number.")
        if choose is None:
            choose = LADDERS if kernel is None else ()
        self.choose = [choose] if isinstance(choose, str) else list(choose)
        for name in self.choose:
            if name not in LADDERS:
                raise GAPAError(
                    f"choose contains the unknown hyperparameter {name!r}. Choose from {', '.join(LADDERS)}."
                )
        if kernel is not None and kernel.fixed_depth and "depth" in self.choose:
            raise GAPAError(f"A {type(kernel).__name__}'s layers fix its depth. Leave 'depth' out of choose.")
        check_choice("criterion", criterion, ("likelihood", "validation"))
        check_choice("noise", noise, list(LAWS))
        check_choice("scaling", scaling, get_args(Mode))
        self._kernel, self._noise_variance = NNGPKernel() if kernel is None else kernel, noise_variance
        self.criterion, self.noise, self.scaling = criterion, noise, scaling
        self.bounds, self.class_offsets = plain_bounds(bounds), class_offsets
        self.missing = plain_missing(missing)
        self.sharded, self.progress = sharded, progress
        self._predictor: Predictor | None = None

    @torch.no_grad()
    def fit(self, x: Any, y: Any, validation: tuple[Any, Any] | None = None) -> Self:
        """Condition the GP on training data, given as tensors or numpy arrays.

        Args:
            x: Inputs `(rows, ...)`.
            y: Float targets `(rows, ...)`, or integer classes `(rows,)`.
            validation: A pair `(x, y)` of other rows. It adds class probabilities, learned noise, conformal
                prediction and `novelty`.

        Returns:
            This GP.
        """
        ranks, self._predictor = self._ranks(), None
        x, y, validation = self._agreed(ranks, x, y, validation)
        check_memory(len(x), x.shape[1:].numel(), ranks.size, budget(ranks, x.device))
        scalers, request = self._scalers(x, y), self._first_request
        scalers.layout.task.check_request(request, scalers.layout.channels)
        if self.progress and ranks.rank == 0:
            announce(self._kernel, scalers.inputs(x), ranks.size)
        choice, identities = ranks.from_first(lambda: self._chosen(scalers, x, y, validation))
        scalers = dataclasses.replace(scalers, input_weights=choice.weights).to(x.device)
        own, given = torch.arange(len(x)), (x, y)
        if (copies := identities[: len(x)] != own).any():
            x, y = x[own[~copies]], y[own[~copies]]
        targets, (hashes, extent) = scalers.targets(y), tallied(scalers, *given, self.missing)
        gram = self._kernel.gram(scalers.inputs(x), **choice.values)
        solution, factor = solve(gram, targets, choice.noise, ranks, self.progress)
        settings = Settings.of(self._kernel, gram.network)
        fitted = Fitted(settings, scalers, x.clone(), solution, None, hashes[:STORED_HASHES].clone(), extent)
        predictor = Predictor(fitted, settings.build(self._kernel.activation.function), gram, factor)
        if validation is not None:
            method = NNGPMethod(predictor, ranks, self.progress, same_rows=True)
            method.hashes = _with_near_copies(hashes, scalers, validation, identities[len(own) :] < len(own))
            found = read_validation(method, as_rows(*validation), Ranks(), request)
            calibration = calibrate(
                method, found, request, NO_TRIALS if self._trials is None else self._trials(predictor)
            )
            predictor = predictor.holding(dataclasses.replace(fitted, calibration=calibration))
        if ranks.rank == 0:
            _report_doubts(fitted, targets, validation is not None and self.noise != "gaussian")
        self._predictor = predictor
        return self

    def _scalers(self, x: Tensor, y: Tensor) -> Scalers:
        self._kernel.check_shape(x.shape[1:])
        if self.scaling != "auto":
            return Scalers.measure(x, y, self.scaling)
        images = self._kernel.for_images or sum(size > 1 for size in x.shape[1:]) > 1
        return Scalers.measure(x, y, "rows" if images else "columns")

    def _chosen(
        self, scalers: Scalers, x: Tensor, y: Tensor, validation: Pair | None
    ) -> tuple[Choice, Tensor]:
        """The hyperparameters, and for each training and validation row the first one that it copies."""
        rows = [scalers.pair(*pair) for pair in ((x, y), validation) if pair is not None]
        judge = None
        if self.criterion == "validation":
            inputs, targets = rows[1]
            open_rows = ~is_reserved(torch.arange(len(inputs), device=x.device)) & ~targets.isnan().any(1)
            judge = inputs[open_rows], targets[open_rows]
        problem = Problem(rows[0], judge, scalers.classes is not None, self._noise_variance)
        table = self.scaling == "auto" and not scalers.by_row and len(scalers.input_mean) > 1
        weigh = table and {"weight_variance", "bias_variance"} <= set(self.choose)
        choice = select(self._kernel, self.choose, problem, weigh)
        identities = torch.arange(sum(len(inputs) for inputs, _ in rows))
        # Classes agree by chance, and a noise variance that is given is the user's word on what the rows are.
        if scalers.classes is None and self._noise_variance is None:
            identities = identify(rows, choice.weights, choice.noise).cpu()
        weights = None if choice.weights is None else choice.weights.cpu()
        return dataclasses.replace(choice, weights=weights), identities

    def _agreed(self, ranks: Ranks, *data: Any) -> tuple[Tensor, Tensor, Pair | None]:
        checked = []

        def check() -> str:
            checked.append(self._checked(*data))
            x, y, validation = checked[0]
            return digest([x, y, *(validation or ())]) if ranks.size > 1 else ""

        if len(set(ranks.gather(check))) > 1:
            raise GAPAError("The ranks were given different data. Pass all of the rows to every rank.")
        return checked[0]

    def _checked(self, x: Any, y: Any, validation: Any) -> tuple[Tensor, Tensor, Pair | None]:
        x, y = self._labelled(x, y, "training", 2)
        check_device(x.device.type)
        if validation is None:
            if self.criterion == "validation":
                raise GAPAError('There is no validation data to choose on. Add some, or use "likelihood".')
            if self.class_offsets or self.bounds not in (None, (None, None)):
                raise GAPAError("bounds and class_offsets are fitted on validation data. Add some.")
            return x, y, None
        if not isinstance(validation, tuple | list) or len(validation) != 2:
            raise GAPAError("validation is not a pair. Pass validation=(inputs, targets).")
        x_val, y_val = self._labelled(validation[0], validation[1], "validation", MIN_VALIDATION_ROWS)
        return x, y, (x_val.to(x.device), y_val.to(x.device))

    def _labelled(self, x: Any, y: Any, data: str, fewest: int) -> Pair:
        """Markers go before anything is scaled or chosen."""
        x, y = finite_pair(x, y, data, fewest)
        if not y.is_floating_point():
            return x, y
        flat = y.reshape(len(y), -1)
        missing, notes = find_missing(flat.cpu(), self.missing, data)
        for note in notes:
            rank_zero_info(f"GAPA: {note}")
        return finite_pair(x, missing.blanked(flat).view(y.shape), data, fewest)

    def __call__(self, x: Any) -> AnyPrediction:
        """A `RegressionPrediction`, or a `ClassPrediction` whose mean holds the classes' scores."""
        return self._method().predict(self._fitted.fitted.calibration, Inputs((x,)))

    def mean(self, x: Any) -> Tensor:
        """The prediction's mean alone, for inputs `(batch, ...)`. It is much quicker than a full call."""
        return self._fitted.mean(x, self.progress)

    def serve(self) -> bool:
        """When sharded, help other ranks with one call. A rank with no rows left repeats it until False."""
        return self._fitted.serve(self._ranks(), self.progress)

    @property
    def kernel(self) -> NetworkKernel:
        """A copy of the kernel that was fitted, with the values that were chosen."""
        return self._fitted.fitted.settings.build(self._fitted.kernel.activation.function)

    @property
    def noise_variance(self) -> float:
        """The noise variance as given or chosen, plus `added_noise`."""
        return self._fitted.fitted.solution.noise_variance

    @property
    def relevance(self) -> Tensor | None:
        """`(features,)`: each standardised column's weight as a share of the largest, if chosen."""
        weights = self._fitted.fitted.scalers.input_weights
        return None if weights is None else weights / weights.max()

    @property
    def added_noise(self) -> float:
        """The variance that had to be added before the matrix could be factorised."""
        return self._fitted.fitted.solution.added_noise

    @property
    def log_marginal_likelihood(self) -> float:
        """The log density of all training targets in their units; for classes, of `one_hot - 1 / classes`."""
        fitted = self._fitted.fitted
        jacobian = len(fitted.inputs) * float(fitted.scalers.target_scale.log().sum())
        return fitted.solution.log_marginal_likelihood - jacobian

    def to(self, device: torch.device | str) -> Self:
        """Move the fitted GP to `device`, and return it."""
        self._predictor = self._fitted.to(device)
        return self

    @classmethod
    def load(cls, path: StrPath, *, activation: Function | None = None) -> Self:
        """Read a saved GP or an `NNGPModule` checkpoint. An `activation` of your own must be passed again."""
        content, gp = read_torch_file(path), cls(NNGPKernel(activation=activation or "relu"))
        if "state_dict" in content:
            content = content["state_dict"].get("_extra_state")
        otherwise = "does not hold an NNGP. Use the class that wrote it."
        gp._restore(upgraded(content, cls._format, str(path), otherwise))
        gp._kernel, gp._noise_variance, gp.choose = gp.kernel, gp.noise_variance, []
        return gp

    def _method(self) -> NNGPMethod:
        return NNGPMethod(self._fitted, self._ranks(), self.progress)

    @property
    def _first_request(self) -> Request:
        return Request(self.noise, self.bounds, self.class_offsets, self.missing)

    def _request(self) -> Request:
        earlier = self._fitted.fitted.calibration
        return self._first_request if earlier is None else repair_request(earlier)

    def _rows(self, loader: Any) -> list[Rows]:
        pair = finite_pair(*read_pair(loader), "validation", MIN_VALIDATION_ROWS)
        return as_rows(*(part.to(self._fitted.fitted.inputs.device) for part in pair))

    def _with(self, calibration: Calibration | None) -> Self:
        gp = copy.copy(self)
        gp._predictor = self._fitted.holding(
            dataclasses.replace(self._fitted.fitted, calibration=calibration)
        )
        return gp

    def _stored(self) -> dict[str, Any]:
        return {"fitted": self._fitted.fitted.state()}

    def _restored(self, content: dict[str, Any], source: str) -> Self:
        own = self._fitted.fitted
        other = Fitted.from_state(content["fitted"]).to(own.inputs.device)
        check_fingerprint(digest([own.solution.weights]), digest([other.solution.weights]), source)
        return self._with(other.calibration)

    def _restore(self, content: dict[str, Any]) -> None:
        """A module's checkpoint from before its fit holds None."""
        self._predictor = None
        if content["fitted"] is not None:
            fitted = Fitted.from_state(content["fitted"])
            self._predictor = Predictor(fitted, fitted.settings.build(self._kernel.activation.function))

    @property
    def _fitted(self) -> Predictor:
        if self._predictor is None:
            raise GAPAError("This NNGP is not fitted. Fit it, or load one: a Trainer takes ckpt_path.")
        return self._predictor

    def _ranks(self) -> Ranks:
        if self.sharded and not dist.is_initialized():
            raise GAPAError("sharded=True needs a process group. Call torch.distributed.init_process_group.")
        return Ranks(dist.get_rank(), dist.get_world_size()) if self.sharded else Ranks()


def _with_near_copies(hashes: Tensor, scalers: Scalers, validation: Pair, copies: Tensor) -> Tensor:
    """The training rows' hashes, with those of the validation rows that are all but the same as one."""
    if not copies.any():
        return hashes
    near = tallied(scalers, validation[0][copies], validation[1][copies], None)[0].unique()
    return smallest([hashes, near[~torch.isin(near, hashes)]])


def _report_doubts(fitted: Fitted, targets: Tensor, rescaled: bool) -> None:
    solution = fitted.solution
    if solution.added_noise:
        warnings.warn(
            "The kernel matrix is singular to rounding, as with repeated rows, so "
            f"{solution.added_noise:.3g} was added to the noise variance.",
            stacklevel=4,
        )
    if fitted.scalers.classes is not None or rescaled:
        return
    # If the model is right, yᵀ(K + σ²I)⁻¹y is χ² with one degree of freedom for each row.
    surprise = float((targets * solution.weights).mean(0).max())
    if surprise > 1.5 + 4 * math.sqrt(2 / len(targets)):
        warnings.warn(
            f"The training targets vary {math.sqrt(surprise):.3g} times as much as this GP expects, so its "
            'error bars are too narrow. Fit with validation data and noise="learned", or leave out '
            "noise_variance. Outputs with different levels of noise need a GP each.",
            GAPAWarning,
            stacklevel=4,
        )
