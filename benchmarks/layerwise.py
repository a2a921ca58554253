"""laplace-torch's all-weights variances for an MLP, without its dense Jacobians.

A linear layer's Jacobian is the outer product of its input `a` and the gradient `g` at its output. Keeping
the two apart gives the same numbers far faster, so the peers are tuned and scored on as many rows as GAPA is,
and VaLLA takes thousands of steps where it would take dozens.
"""

import copy
import functools
import time
from contextlib import ExitStack

import torch
from torch import nn

from gapa_lightning.methods.laplace.approximation import Approximation


@torch.enable_grad()
def factors(network, z, classes=None):
    """The output, and for each layer `a`, `(rows, inputs)`, and `g`, `(rows, outputs, neurons)`.

    With `classes`, `g` is for that one output of each row, and both can be differentiated in `z`.
    """
    seen, chosen = [], classes is not None
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(lambda _, a, h: seen.append((a[0], h))))
        output = network(z if chosen else z.detach().requires_grad_())
    inputs, results = zip(*seen, strict=True)
    columns = output.gather(1, classes[:, None]) if chosen else output
    gradients = [
        torch.autograd.grad(column.sum(), results, retain_graph=True, create_graph=chosen)
        for column in columns.T
    ]
    return output.detach(), [
        (a if chosen else a.detach(), torch.stack(g, 1)) for a, *g in zip(inputs, *gradients, strict=True)
    ]


def by_layer(values, layers):
    """Values along laplace-torch's weight axis, as `(a, g, for the weight, for the bias)` for each layer."""
    parts = values.split([size for a, g in layers for size in (g.shape[-1] * a.shape[1], g.shape[-1])])
    for (a, g), weight, bias in zip(layers, parts[::2], parts[1::2], strict=True):
        yield a, g, weight.unflatten(0, (g.shape[-1], -1)), bias


def diagonal(estimator, layers):
    return sum(
        (g.square() * (a.square() @ weight.T + bias)[:, None]).sum(2)
        for a, g, weight, bias in by_layer(estimator.posterior_variance, layers)
    )


def kfac(estimator, layers):
    precision, total = estimator.posterior_precision, 0
    blocks = list(zip(precision.eigenvectors, precision.eigenvalues, precision.deltas, strict=True))
    for (a, g), weight, bias in zip(layers, blocks[::2], blocks[1::2], strict=True):
        (left, right), values, prior = weight
        spread = (a @ right).square() @ (torch.outer(*values) + prior).reciprocal().T
        total = total + ((g @ left).square() * spread[:, None]).sum(2)
        (basis,), (values,), prior = bias
        total = total + (g @ basis).square() @ (values + prior).reciprocal()
    return total


def ella(estimator, layers):
    features = sum(
        g @ (torch.einsum("ri,oik->rok", a, weight) + bias)
        for a, g, weight, bias in by_layer(estimator.dual_directions, layers)
    )
    estimator._refresh_posterior()
    return (features @ estimator.chol_precision.cholesky_inverse() * features).sum(2)


def valla_distribution(estimator, network, z, joint=False):
    """Stands in for VaLLA's `_latent_distribution`, so that its own objective and training loop are used."""
    mean, layers = factors(network, z)
    inducing = factors(network, estimator.inducing_locations, estimator.inducing_classes)[1]
    layers, inducing = ([(a.double(), g.double()) for a, g in part] for part in (layers, inducing))

    def kernel(rows):
        pairs = zip(rows, inducing, strict=True)
        return sum((a @ b.T + 1)[:, None] * (g @ h[:, 0].T) for (a, g), (b, h) in pairs)

    own = sum((a.square().sum(1, keepdim=True) + 1) * g.square().sum(2) for a, g in layers)
    prior, among = estimator.prior_precision.double(), kernel(inducing)[:, 0]
    factor, identity = estimator._factor_matrix().double(), torch.eye(len(among), dtype=torch.float64)
    features = factor.T @ torch.linalg.cholesky(among + 1e-12 * among.trace() * identity) / prior.sqrt()
    root = torch.linalg.cholesky(identity + features @ features.T, upper=True)
    explained = torch.linalg.solve_triangular(
        root, kernel(layers).flatten(0, 1) @ factor / prior, upper=True, left=False
    )
    variance = own / prior - explained.square().sum(1).view_as(own)
    return mean, variance.to(mean.dtype).diag_embed(), features, root


class Recorded(Approximation):
    """Keeps VaLLA's state after each round."""

    tuning_rows, rounds = 25_000, ()

    def _score(self, val_x, val):
        if self.method == "valla":
            self.rounds += (copy.deepcopy(self.estimator.state_dict()),)
        return super()._score(val_x, val)


class Layerwise(Recorded):
    round_steps = 250

    def __init__(self, *args):
        super().__init__(*args)
        self._take_over()

    def tune(self, val_x, val, robust):
        """Take the prior, or VaLLA's round, that is best by this loss."""
        self.robust = robust
        if self.method != "valla":
            return self.tune_prior(val_x, val)

        def score(state):
            self.estimator.load_state_dict(state)
            return Approximation._score(self, val_x, val)

        self.estimator.load_state_dict(min(self.rounds, key=score))

    @classmethod
    def of(cls, approximation):
        """The same fitted posterior. The original is left as it was."""
        layerwise = cls.__new__(cls)
        vars(layerwise).update(vars(approximation), estimator=copy.copy(approximation.estimator))
        layerwise._take_over()
        return layerwise

    def _take_over(self):
        self.network, self.rows = copy.deepcopy(self.estimator.model).requires_grad_(False), 1024
        if self.method == "valla":
            self.estimator._latent_distribution = functools.partial(
                valla_distribution, self.estimator, self.network
            )

    def _marginals(self, z):
        formula = {"diag": diagonal, "kfac": kfac, "ella": ella}.get(self.method)
        return formula(self.estimator, factors(self.network, z)[1]) if formula else super()._marginals(z)


class JudgedLayerwise(Recorded):
    """It trains, and predicts one batch, as laplace-torch does. The validation rows take the shortcut."""

    def variance(self, x):
        return Layerwise.of(self).variance(x) if len(x) > 256 else super().variance(x)

    def _score(self, val_x, val):
        score, steps = super()._score(val_x, val), len(self.estimator.fit_history_["objective"])
        print(f"Dense VaLLA: NLL {score:.4f} at step {steps}, {time.process_time():.0f} s", flush=True)
        return score
