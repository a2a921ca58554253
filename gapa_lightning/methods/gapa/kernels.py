"""The kernel of each neuron's GP."""

from torch import Tensor


class RBF:
    """`exp(-r² / 2)`, for a distance `r` in lengthscales."""

    name = "rbf"
    # This many lengthscales from every inducing point, the variance is the prior's to float32 rounding.
    reach = 5

    def __call__(self, squared_distances: Tensor) -> Tensor:
        """The correlation. It may overwrite its argument, and must have a finite gradient at zero."""
        # Below the floor the kernel is nil anyway, and denormal numbers are slow.
        return squared_distances.mul_(-0.5).clamp_min_(-50).exp_()


# A stored GP names its kernel, and a new fit takes the default.
KERNELS = {kernel.name: kernel for kernel in (RBF(),)}
DEFAULT_KERNEL = "rbf"
