"""The error for whatever the user can put right, and the warning for error bars that may be wrong."""

from collections.abc import Collection


class GAPAError(ValueError):
    """Bad data, options or files. The message gives the cause, then the remedy.

    The command line prints it without a traceback.

    Example:
        >>> import gapa_lightning as gl
        >>> try:
        ...     gl.GAPACallback(inducing_points=1)
        ... except gl.GAPAError as error:
        ...     print(error)
        inducing_points is 1. Pass a whole number of at least 2.
    """


class GAPAWarning(UserWarning):
    """The category of every warning that the error bars may be wrong.

    Example:
        To stop rather than go on with doubtful error bars:

        >>> import warnings
        >>> import torch
        >>> import gapa_lightning as gl
        >>> x, y = torch.randn(200, 2), 50 * torch.randn(200)
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", gl.GAPAWarning)
        ...     gl.NNGP(gl.NNGPKernel(), noise_variance=0.01).fit(x, y)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        gapa_lightning.errors.GAPAWarning: ... its error bars are too narrow. ...
    """


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise GAPAError(f"{name} is {value!r}. Pass one of {', '.join(map(repr, choices))}.")


def check_positive(**options: float | None) -> None:
    """None stands for an option that was left out."""
    for name, value in options.items():
        if value is not None and not value > 0:
            raise GAPAError(f"{name} is {value}. Pass a positive number.")


def check_device(device_type: str) -> None:
    if device_type == "mps":
        raise GAPAError('Apple GPUs have no float64, which the GPs need. Use the CPU: accelerator="cpu".')
