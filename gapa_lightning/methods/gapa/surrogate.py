"""A fitted GAPA as a BoTorch model. Only `as_botorch` imports this file."""

from collections.abc import Callable
from typing import Any

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from torch import Tensor

from gapa_lightning.core.prediction import AnyPrediction
from gapa_lightning.errors import GAPAError

# This share of a point's variance keeps the covariance of repeated points invertible.
JITTER = 1e-5


class Surrogate(Model):
    """The function is the expected target plus the error that rows share. The rest is observation noise."""

    def __init__(self, predict: Callable[[Tensor], AnyPrediction], outputs: int) -> None:
        super().__init__()
        self.predict, self.outputs = predict, outputs

    @property
    def num_outputs(self) -> int:
        return self.outputs

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Posterior:
        """Jointly over the `q` points of each `(..., q, inputs)`, with the outputs independent."""
        if X.ndim < 2:
            raise GAPAError(f"X has shape {tuple(X.shape)}. Pass points as (..., q, inputs).")
        prediction, shape = self.predict(X.flatten(0, -2)), (*X.shape[:-1], self.outputs)
        mean = (prediction.mean + prediction.bias).reshape(shape).double()
        loadings = prediction._loadings().double().reshape(-1, *shape).movedim(0, -1)
        own = prediction.variance.reshape(shape) / (1 + loadings.square().sum(-1))
        noise = observation_noise if isinstance(observation_noise, Tensor) else own * observation_noise
        shared = (loadings * own.sqrt()[..., None]).transpose(-2, -3)
        covariance = shared @ shared.mT + torch.diag_embed(
            (noise + JITTER * prediction.variance.reshape(shape)).mT
        )
        normals = [
            MultivariateNormal(mean[..., output].to(X), covariance[..., output, :, :].to(X))
            for output in output_indices or range(self.outputs)
        ]
        joint = (
            normals[0] if len(normals) == 1 else MultitaskMultivariateNormal.from_independent_mvns(normals)
        )
        posterior = GPyTorchPosterior(joint)
        return posterior if posterior_transform is None else posterior_transform(posterior)
