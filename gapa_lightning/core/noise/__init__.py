"""Noise laws: the size and shape of a regression's errors, given the variance that a method has proposed."""

from typing import Literal

from gapa_lightning.core.noise import mixture  # noqa: F401
from gapa_lightning.core.noise.law import Gaussian, NoiseLaw
from gapa_lightning.core.noise.learned import LearnedNoise

# By the value of the option `noise`.
LAWS: dict[str, type[NoiseLaw]] = {"learned": LearnedNoise, "gaussian": Gaussian}
LawName = Literal["learned", "gaussian"]
