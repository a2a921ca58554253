"""The GP of an infinitely wide network."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Callable, Collection
from numbers import Integral
from typing import Any, Literal, Self, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from gapa_lightning.compat.lightning import rank_zero_info
from gapa_lightning.core.bounds import BoundsOption, plain_bounds
from gapa_lightning.core.fitted import Calibration
from gapa_lightning.core.missing import plain_missing
from gapa_lightning.core.noise import LAWS, LawName
from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.core.ranks import Ranks, digest
from gapa_lightning.core.rows import Inputs, Rows
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.errors import GAPAError, GAPAWarning, check_choice, check_device
from gapa_lightning.methods.nngp.base_kernel import NetworkKernel
from gapa_lightning.methods.nngp.fitted import Fitted
from gapa_lightning.methods.nngp.fitting import Conditioned, Recipe, condition
from gapa_lightning.methods.nngp.kernel import NNGPKernel
from gapa_lightning.methods.nngp.measuring import NNGPMethod, as_rows
from gapa_lightning.methods.nngp.predictor import Predictor
from gapa_lightning.methods.nngp.scaling import Mode, finite_pair
from gapa_lightning.methods.nngp.selection import CHOSEN
from gapa_lightning.methods.nngp.sources import Source, device_of, exchanging_device, read_pair, source_of
from gapa_lightning.methods.nngp.table import Function
from gapa_lightning.methods.pipeline import Calibrated, calibrate, check_fingerprint, repair_request
from gapa_lightning.methods.trials import NO_TRIALS, Trials
from gapa_lightning.methods.validation import read_validation
from gapa_lightning.storage.files import StrPath, read_torch_file
from gapa_lightning.storage.formats import upgraded


class NNGP(Calibrated):
    """The GP of an infinitely wide network, without Lightning, for regression and classes.

    It works in float64, on the device of the training inputs. After `fit`, calling it on `(batch, ...)` gives
    a `Prediction` shaped like the targets, or `(batch, classes)`.

    `recalibrate` takes a loader or a pair `(x, y)`. A file from `save` holds an exact GP's training rows.

    Args:
        kernel: An `NNGPKernel` or a `ConvNNGPKernel`, which is never changed. By default a fully
            connected kernel whose depth, variances and activation are chosen from the data.
        noise_variance: Variance of the noise on the targets, after a `scaling` that is named. By default
            chosen.
        choose: Which of "depth", "weight_variance", "bias_variance" and "activation" to choose from the
            data, starting from the kernel's values. By default none, or all where no kernel is given.
        inducing_points: Summarise the training rows by this many cluster centres, so that memory does not
            grow with the rows. 1,000 is a good start. By default the fit is exact.
        criterion: How values that were left out are chosen: by the marginal "likelihood" of the training
            rows, or by the loss on "validation" rows.
        noise: With validation data, "learned" fits the size and shape of a regression's residuals.
            "gaussian" keeps the GP's own distribution.
        bounds: `(low, high)` for regression targets, as in `gl.fit`. It needs validation data.
        class_offsets: Whether each class gets an offset, as in `gl.fit`. It needs validation data.
        missing: The regression targets that stand for no label, as in `gl.fit`.
        scaling: Standardise the "columns" of the inputs, each of their "rows", or "none". Regression
            targets are standardised with either. "auto" takes rows for images and otherwise columns,
            which also get a weight each if both variances are chosen. By default "auto", but a kernel
            and a noise variance together give exactly that GP, and with one of them the data is scaled only
            where that predicts clearly better.
        sharded: Share the work between the ranks of `torch.distributed`. They must then all call `fit` with
            the same data, and all call an exact GP, each with rows of its own.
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
    # For a pickle of an earlier release.
    inducing_points: int | None = None
    bounds: BoundsOption = None
    class_offsets: bool | None = None
    missing: list[float] | None = None

    def __init__(
        self,
        kernel: NetworkKernel | None = None,
        *,
        noise_variance: float | None = None,
        choose: Collection[str] | None = None,
        inducing_points: int | None = None,
        criterion: Literal["likelihood", "validation"] = "likelihood",
        noise: LawName = "learned",
        bounds: BoundsOption = None,
        class_offsets: bool | None = None,
        missing: list[float] | None = None,
        scaling: Mode | None = None,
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
            choose = CHOSEN if kernel is None else ()
        self.choose = [choose] if isinstance(choose, str) else list(choose)
        for name in self.choose:
            if name not in CHOSEN:
                raise GAPAError(
                    f"choose contains the unknown hyperparameter {name!r}. Choose from {', '.join(CHOSEN)}."
                )
        if kernel is not None and kernel.fixed_depth and "depth" in self.choose:
            raise GAPAError(f"A {type(kernel).__name__}'s layers fix its depth. Leave 'depth' out of choose.")
        check_choice("criterion", criterion, ("likelihood", "validation"))
        check_choice("noise", noise, list(LAWS))
        if inducing_points is not None and not (
            isinstance(inducing_points, Integral) and inducing_points > 1
        ):
            raise GAPAError(f"inducing_points is {inducing_points}. Pass a whole number of at least 2.")
        if scaling is not None:
            check_choice("scaling", scaling, get_args(Mode))
        elif (kernel is None) == (noise_variance is None):
            scaling = "auto" if kernel is None else "none"
        self.inducing_points = inducing_points and int(inducing_points)
        self._kernel, self._noise_variance = NNGPKernel() if kernel is None else kernel, noise_variance
        self.criterion, self.noise, self.scaling = criterion, noise, scaling
        self.bounds, self.class_offsets = plain_bounds(bounds), class_offsets
        self.missing = plain_missing(missing)
        self.sharded, self.progress = sharded, progress
        self._predictor: Predictor | None = None

    def fit(self, x: Any, y: Any = None, validation: Any = None) -> Self:
        """Condition the GP on training data: tensors, numpy arrays or a loader.

        Args:
            x: Inputs `(rows, ...)`, or a loader of `(x, y)` batches. With `inducing_points` a loader is read
                twice, and never held whole.
            y: Float targets `(rows, ...)`, or integer classes `(rows,)`.
            validation: A pair `(x, y)` or a loader of other rows. It adds class probabilities, learned noise,
                conformal prediction and `novelty`.

        Returns:
            This GP.
        """
        ranks, self._predictor = self._ranks(), None
        training = source_of("training", x if y is None else (x, y), ranks, self.missing)
        if validation is not None:
            validation = source_of("validation", validation, ranks, self.missing, device_of(training))
        self._fit(training, validation)
        return self

    @torch.no_grad()
    def _fit(
        self,
        training: Source,
        validation: Source | None,
        trials: Callable[[Predictor], Trials] = lambda gp: NO_TRIALS,
    ) -> int:
        """It returns the number of copies that were left out of the training rows."""
        ranks, self._predictor = self._ranks(), None
        self._check_needs(device_of(training), validation is not None)
        on_validation = self.criterion == "validation"
        request = self._first_request
        options = self._noise_variance, self.choose, on_validation, self.scaling, request, self.progress
        found = condition(Recipe(self._kernel, *options), self.inducing_points, training, validation, ranks)
        predictor, fitted = found.predictor, found.predictor.fitted
        if found.validation is not None:
            method = NNGPMethod(predictor, ranks, self.progress, same_rows=True)
            method.hashes = found.hashes
            readers = Ranks() if fitted.inducing is None else ranks
            measured = read_validation(method, found.validation, readers, request)
            calibration = calibrate(method, measured, request, trials(predictor))
            predictor = predictor.holding(dataclasses.replace(fitted, calibration=calibration))
        if ranks.rank == 0:
            _report_doubts(found, validation is not None and self.noise != "gaussian")
        self._predictor = predictor
        return found.copies

    def _check_needs(self, device: torch.device, has_validation: bool) -> None:
        check_device(device.type)
        if self.criterion == "validation" and not has_validation:
            raise GAPAError('There is no validation data to choose on. Add some, or use "likelihood".')
        if not has_validation and (self.class_offsets or self.bounds not in (None, (None, None))):
            raise GAPAError("bounds and class_offsets are fitted on validation data. Add some.")

    def __call__(self, x: Any) -> AnyPrediction:
        """A `RegressionPrediction`, or a `ClassPrediction` whose mean holds the classes' scores."""
        return self._method().predict(self._fitted.fitted.calibration, Inputs((x,)))

    def mean(self, x: Any) -> Tensor:
        """The prediction's mean alone, for inputs `(batch, ...)`. It is much quicker than a full call."""
        return self._fitted.mean(x, self.progress)

    def serve(self) -> bool:
        """When sharded, help other ranks with one call. A rank with no rows left repeats it until False."""
        return self._method().serve()

    @property
    def kernel(self) -> NetworkKernel:
        """A copy of the kernel that was fitted, with the values that were chosen."""
        return self._fitted.fitted.settings.build(self._fitted.kernel.activation.function)

    @property
    def noise_variance(self) -> float:
        """The noise variance of the scaled targets, as given or chosen, plus `added_noise`."""
        return self._fitted.fitted.solution.noise_variance

    @property
    def relevance(self) -> Tensor | None:
        """`(features,)`: each standardised column's weight as a share of the largest, if chosen."""
        weights = self._fitted.fitted.scalers.input_weights
        return None if weights is None or len(weights) == 1 else weights / weights.max()

    @property
    def added_noise(self) -> float:
        """The variance that had to be added before the matrix could be factorised."""
        return self._fitted.fitted.solution.added_noise

    @property
    def log_marginal_likelihood(self) -> float:
        """The log density of all training targets in their units; for classes, of `one_hot - 1 / classes`.

        With inducing points it is Titsias's lower bound on that.
        """
        fitted = self._fitted.fitted
        jacobian = fitted.rows * float(fitted.scalers.target_scale.log().sum())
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
        fitted = gp._fitted.fitted
        gp.inducing_points = None if fitted.inducing is None else len(fitted.inputs)
        gp.scaling = fitted.scalers.mode
        # Another fit keeps the values, unless they belong to weights of the columns.
        if fitted.scalers.input_weights is None:
            gp._kernel, gp._noise_variance = gp.kernel, gp.noise_variance
        else:
            gp.choose, gp.scaling = list(CHOSEN), "auto"
        return gp

    def save(self, path: StrPath) -> None:
        """Write what was fitted. An exact GP's file holds its training rows.

        Args:
            path: The file. An earlier one is replaced only once the new one is complete.
        """
        super().save(path)
        rank_zero_info(f"Saved the NNGP to {path}. {self._fitted.fitted.disclosure}")

    def _method(self) -> NNGPMethod:
        ranks = self._ranks()
        self.to(exchanging_device(self._fitted.fitted.inputs.device, ranks))
        return NNGPMethod(self._fitted, ranks, self.progress)

    @property
    def _first_request(self) -> Request:
        return Request(self.noise, self.bounds, self.class_offsets, self.missing)

    def _request(self) -> Request:
        earlier = self._fitted.fitted.calibration
        return self._first_request if earlier is None else repair_request(earlier)

    def _rows(self, loader: Any) -> list[Rows]:
        pair = finite_pair(*read_pair(loader), "validation", 1)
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


def _report_doubts(found: Conditioned, rescaled: bool) -> None:
    fitted = found.predictor.fitted
    if added := fitted.solution.added_noise:
        warnings.warn(
            f"The kernel matrix is singular to rounding, as with repeated rows, so {added:.3g} was added to "
            "the noise variance.",
            stacklevel=5,
        )
    if fitted.scalers.classes is None and not rescaled and found.is_too_sure:
        warnings.warn(
            f"The training targets vary {found.surprise.max().sqrt():.3g} times as much as this GP expects, "
            'so its error bars are too narrow. Fit with validation data and noise="learned", or leave out '
            "noise_variance.",
            GAPAWarning,
            stacklevel=5,
        )
