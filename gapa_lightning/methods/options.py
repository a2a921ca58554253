"""The options that `gl.fit`, the callback and the modules share. Each is declared here, once."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from gapa_lightning.core.bounds import BoundsOption, plain_bounds
from gapa_lightning.core.missing import plain_missing
from gapa_lightning.core.noise import LAWS, LawName
from gapa_lightning.core.tasks import TASKS
from gapa_lightning.core.tasks.base import Request
from gapa_lightning.errors import GAPAError, check_choice
from gapa_lightning.observe.tracing.call import UserCode
from gapa_lightning.observe.tracing.outputs import plain_output

T = TypeVar("T")

FUNCTIONS = {"unpack": "batch: (inputs, target)", "predict": "module, batch: ...", "target": "batch: ..."}


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions:
    """For every method around a trained network.

    Args:
        noise: The law of a regression's errors. "learned" fits their size, skew, tails and any clear bias to
            the validation rows, and lets them vary with the row. "gaussian" is the paper's.
        bounds: `(low, high)` for regression targets, in the output's units. An end is a number, None, or a
            list with a value for each output. By default learned noise infers a lower bound of 0, or the
            range 0 to 1, where the data shows one. `(None, None)` turns that off.
        class_offsets: Whether each class gets an offset, as a network trained with class weights needs. By
            default if the validation rows ask for it. The most probable class may then differ from the
            network's.
        missing: The regression targets that stand for no label, beside NaN. By default conventional markers,
            such as -999 or 1e30, that lie far outside the others. `[]` keeps every value.
        task: "regression", "classification" (one class out of several) or "binary" (one logit for each
            yes-or-no label). Inferred from the loss or the targets by default.
        unpack: A function `batch -> (inputs, target)`. The inputs are a tensor, a tuple of the model's
            arguments, or a dict of its keyword arguments. Given, the model's steps are not followed.
        target: A function `batch -> target`, in the units of the prediction. NaN marks a missing entry.
        row_weights: A function `batch -> weights`, with one for each row, or False for none. By default a
            regression takes those of its validation loss. The error bars then hold for the weighted rows.
        output: Which part of the model's result is the prediction: a key, an attribute, an index into a
            tuple, or a column or a slice of a single tensor. A list picks one after another, with a number on
            a tensor's last axis, and a function takes the result. By default the part that the loss reads.
        calibrate_on: The index or key of the validation loader to calibrate on, or a list of them. By
            default all are pooled, and refused if their errors clearly differ.
    """

    noise: LawName = "learned"
    bounds: BoundsOption = None
    class_offsets: bool | None = None
    missing: list[float] | None = None
    task: str | None = None
    unpack: Callable[[Any], Any] | None = None
    target: Callable[[Any], Any] | None = None
    row_weights: Callable[[Any], Any] | bool | None = None
    output: int | str | list[int | str] | Callable[[Any], Any] | None = None
    calibrate_on: int | str | list[int | str] | None = None

    @property
    def request(self) -> Request:
        return Request(self.noise, self.bounds, self.class_offsets, self.missing)

    @property
    def robust(self) -> bool:
        return LAWS[self.noise].heavy_tailed

    @property
    def stored_output(self) -> Any:
        """`output` as a plain value. A function is part of `code` instead."""
        return None if callable(self.output) else plain_output(self.output)

    @property
    def code(self) -> UserCode:
        """The options that are functions."""
        return UserCode({name: value for name, value in vars(self).items() if callable(value)})

    def __post_init__(self) -> None:
        check_choice("noise", self.noise, list(LAWS))
        object.__setattr__(self, "bounds", plain_bounds(self.bounds))
        object.__setattr__(self, "missing", plain_missing(self.missing))
        check_choice("task", self.task, (*TASKS, None))
        for name, example in FUNCTIONS.items():
            if getattr(self, name, None) is not None and name not in self.code:
                raise GAPAError(f"{name} is not a function. Pass {name}=lambda {example}.")
        if not (callable(self.row_weights) or isinstance(self.row_weights, bool | None)):
            raise GAPAError("row_weights is no function. Pass row_weights=lambda batch: ..., or False.")
        if self.unpack is not None and {"predict", "target"} & set(self.code):
            raise GAPAError("unpack already gives the inputs and the target. Leave out predict and target.")


@dataclass(frozen=True, kw_only=True)
class GAPAOptions(CalibrationOptions):
    """For both kinds of GAPA.

    Args:
        predict: A function `(module, batch) -> prediction`, for a step that cannot be followed. It must use
            the module that it is given, and need no target. The result is then called with a whole batch.
        layers: Which activations get GPs: "first", "all", or a list of module names. A name stands for the
            activations inside that module or, if it has none, just after it. By default all, or only the
            last hidden layer where the model has over 32 outputs or one for each token or pixel.
        inducing_points: Number of inducing points in each neuron's GP. More follow the training data more
            closely, and make the fit slower.
        joint: Also measure how far a whole layer's activations lie from the training data. This widens the
            error bars of unfamiliar inputs, and gives `prediction.novelty`.
        stored_vectors: Largest number of vectors kept to represent the training data for `joint`. Each is
            the mean of at least ten rows. More make `novelty` finer, and each prediction more costly.
    """

    predict: Callable[[Any, Any], Any] | None = None
    layers: str | list[str] | None = None
    inducing_points: int = 20
    joint: bool = True
    stored_vectors: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in (("inducing_points", 2), ("stored_vectors", 1)):
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise GAPAError(f"{name} is {value!r}. Pass a whole number of at least {least}.")
        if self.layers is not None and not (self.layers and all(isinstance(n, str) for n in self.layers)):
            raise GAPAError(f'layers is {self.layers!r}. Pass "first", "all" or a list of module names.')


def takes(options: type[CalibrationOptions]) -> Callable[[T], T]:
    """Spell out `**options` in a function's or class's signature and docstring, for `help` and the CLI."""

    def spell_out(public: Any) -> Any:
        function = vars(public)["__init__"] if isinstance(public, type) else public
        signature = inspect.signature(function)
        parameters = [*signature.parameters.values()][:-1]
        parameters += inspect.signature(options).parameters.values()
        function.__signature__ = signature.replace(parameters=parameters)
        texts = [(inspect.getdoc(base) or "").partition("Args:\n")[2] for base in options.__mro__[:-1]]
        placeholder = f"    **options: Those of `{options.__name__}`."
        public.__doc__ = (inspect.getdoc(public) or "").replace(placeholder, "\n".join(texts))
        return public

    return spell_out
