"""Numbers that look random but depend on nothing except their place, so no result rests on a draw."""

from torch import Tensor


def scramble(places: Tensor) -> Tensor:
    """A one-to-one map of int64 values in which neighbours land far apart (SplitMix64's finaliser)."""
    x = places + 0x1E3779B97F4A7C15
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ _shifted(x, shift)) * (multiplier - 2**64)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    # torch's right shift copies the sign bit.
    return (x >> bits) & (2 ** (64 - bits) - 1)
