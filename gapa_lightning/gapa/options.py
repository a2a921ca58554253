"""The options that `gl.fit`, `GAPACallback` and `GAPAModule` share."""

from collections.abc import Sequence
from dataclasses import dataclass

from gapa_lightning.errors import GAPAError, check_choice
from gapa_lightning.unpacking import Unpack

TASKS = ("regression", "classification", "binary")


@dataclass(frozen=True, kw_only=True)
class Options:
    layers: str | Sequence[str] | None = None
    inducing_points: int = 20
    noise: str = "learned"
    joint: bool = True
    stored_vectors: int = 1000
    task: str | None = None
    unpack: Unpack | None = None
    output: str | int | None = None

    @property
    def robust(self) -> bool:
        """A learned law may have heavy tails, so the variances that it will scale are trained for such."""
        return self.noise == "learned"

    def __post_init__(self) -> None:
        check_choice("noise", self.noise, ("learned", "gaussian"))
        check_choice("task", self.task, (*TASKS, None))
        for name, least in (("inducing_points", 2), ("stored_vectors", 1)):
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise GAPAError(f"{name} is {value!r}. Pass a whole number of at least {least}.")
        if self.layers is not None and not (self.layers and all(isinstance(n, str) for n in self.layers)):
            raise GAPAError(f'layers is {self.layers!r}. Pass "first", "all" or a list of module names.')
        if self.unpack is not None and not callable(self.unpack):
            raise GAPAError("unpack is not a function. Pass unpack=lambda batch: (inputs, target).")
