"""Regret after 100 evaluations: 30 at random, then seven rounds of ten. Lower is better.

python -m benchmarks.optimisation [--picture docs/optimisation.png]

On Hartmann-6 the points come from `optimize_acqf`. On Concrete they are chosen among 300 untried rows
of the table, and the strongest mix is sought.
"""

import warnings

import matplotlib.pyplot as plt
import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf, optimize_acqf_discrete
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood

from benchmarks.six_tables import fitted, parser, report, table, train

FIRST, ROUND, ROUNDS, HELD_OUT, STEPS, CHOICES = 30, 10, 7, 10, 200, 300


def network_model(x, y, seed):
    """A network learns from all but ten points, which set its error bars and then update them."""
    order = torch.randperm(len(x))
    training, held = ((x[rows].float(), y[rows].float()) for rows in (order[HELD_OUT:], order[:HELD_OUT]))
    gapa = fitted(train(*training, seed, steps=STEPS), training, held, noise="gaussian")
    return gapa.update([held]).as_botorch()


def gp_model(x, y, seed):
    model = SingleTaskGP(x, y, input_transform=Normalize(x.shape[1]))
    return fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)).model


def search(name, seed, surrogate):
    """The regret after each evaluation. Without a surrogate the search is random."""
    torch.manual_seed(seed)
    if name == "hartmann":
        function, pool = Hartmann(negate=True), 4 * torch.rand(FIRST + ROUND * ROUNDS, 6).double() - 2
        best, objective = function.optimal_value, lambda x: function((x + 2) / 4)[:, None]
    else:
        rows, targets = (part.double() for part in table(name))
        pool = rows.unique(dim=0)
        pool = pool[torch.randperm(len(pool))]

        def objective(x):
            return targets[torch.cdist(x, rows).argmin(1)]

        best = float(objective(pool).max())
    x = pool[: FIRST if surrogate else FIRST + ROUND * ROUNDS]
    for _ in range(ROUNDS if surrogate else 0):
        # Both surrogates learn the normal scores of the ranks, since most of Hartmann's values are near 0.
        y = torch.special.ndtri((objective(x).argsort(0).argsort(0).double() + 0.5) / len(x))
        sampler = SobolQMCNormalSampler(torch.Size([64]))
        acquisition = qLogExpectedImprovement(surrogate(x, y, seed), y.max(), sampler)
        if name == "hartmann":
            bounds, options = torch.tensor([[-2.0] * 6, [2.0] * 6]).double(), {"maxiter": 30}
            new = optimize_acqf(
                acquisition, bounds, ROUND, 2, 64, options, retry_on_optimization_warning=False
            )
        else:
            untried = pool[torch.cdist(pool, x).amin(1) > 1e-4]
            new = optimize_acqf_discrete(acquisition, ROUND, untried[torch.randperm(len(untried))[:CHOICES]])
        x = torch.cat([x, new[0]])
    return best - objective(x)[:, 0].cummax(0).values


def main():
    options = parser(__doc__, ("hartmann", "concrete"))
    options.add_argument("--picture")
    args, surrogates = options.parse_args(), {"random": None, "GAPA": network_model, "BoTorch's GP": gp_model}
    warnings.simplefilter("ignore")
    _, axes = plt.subplots(1, len(args.tables), figsize=(9, 3), layout="constrained", squeeze=False)
    for name, axis in zip(args.tables, axes[0], strict=True):
        runs = {k: torch.stack([search(name, seed, v) for seed in args.seeds]) for k, v in surrogates.items()}
        report(
            {(seed, 0): {k: float(v[n, -1]) for k, v in runs.items()} for n, seed in enumerate(args.seeds)}, 3
        )
        for label, regrets in runs.items():
            axis.plot(range(1, regrets.shape[1] + 1), regrets.mean(0), label=label)
        axis.set(title=name.title(), xlabel="Evaluations", ylabel="Regret")
    axes[0, 0].legend()
    if args.picture:
        plt.savefig(args.picture, dpi=80)


if __name__ == "__main__":
    main()
