"""The NNGP with inducing points: Airline beside gpytorch's SVGP, memory as the rows grow, and all of MNIST.

python -m benchmarks.nngp_inducing airline [--points 1000] [--rows 600000]
python -m benchmarks.nngp_inducing memory --rows 1000000
python -m benchmarks.nngp_inducing mnist --points 2000

Times are CPU seconds, so set OMP_NUM_THREADS=1. Peak memory is the process's: each figure needs its own run.
"""

import argparse
import math
import time

import gpytorch
import torch
from torch.utils.data import DataLoader, IterableDataset

import gapa_lightning as gl
from benchmarks.nngp_accuracy import accuracy, mnist, peak_gib
from gapa_lightning.datamodules import AirlineDataModule

# SVGP's inducing points and learning rate. Each gets this share of the time, and the best then all of it.
# A rate of 0.03, and 512 points, were worse on validation rows.
CANDIDATES, TRIAL_SHARE = [(128, 0.1), (128, 0.3), (256, 0.1)], 0.15


class SVGP(gpytorch.models.ApproximateGP):
    """A Matérn kernel with a lengthscale for each input. The inducing points are learned too."""

    def __init__(self, points):
        posterior = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, posterior))
        self.level = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(
            gpytorch.kernels.MaternKernel(1.5, ard_num_dims=points.shape[1])
        )
        self.kernel.base_kernel.lengthscale = 2.0
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.level(x), self.kernel(x))


def trained_svgp(x, y, points, rate, seconds):
    """Adam on batches of 1,024 in float32, with a rate that decays to zero as the time runs out."""
    torch.manual_seed(0)
    start, model = time.process_time(), SVGP(x[torch.randperm(len(x))[:points]])
    bound = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(x))
    optimiser = torch.optim.Adam(model.parameters())
    while (done := (time.process_time() - start) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        rows = torch.randint(len(x), (1024,))
        optimiser.zero_grad()
        (-bound(model(x[rows]), y[rows])).backward()
        optimiser.step()
    return model.eval()


def gaussian_scores(mean, variance, y):
    squares = (mean - y).square()
    nll = (squares / variance + (2 * math.pi * variance).log()).mean() / 2
    coverage = (squares < 1.6449**2 * variance).double().mean()
    return f"RMSE {squares.mean().sqrt():.3f}, NLL {nll:.4f}, coverage {coverage:.3f}"


def svgp(splits, seconds):
    """Its settings are chosen on validation rows, and the time for that is not counted."""
    x, y = splits["train"][0], splits["train"][1][:, 0]
    data = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()

    @torch.no_grad()
    def moments(model, new):
        parts = [model.likelihood(model(part)) for part in ((new - x.mean(0)) / x.std(0)).split(2048)]
        mean, variance = torch.cat([p.mean for p in parts]), torch.cat([p.variance for p in parts])
        return mean * y.std() + y.mean(), variance * y.var()

    def error(candidate):
        new, targets = (part[::4] for part in splits["val"])
        mean = moments(trained_svgp(*data, *candidate, TRIAL_SHARE * seconds), new)[0]
        rmse = float((mean - targets[:, 0]).square().mean().sqrt())
        print(f"  SVGP {candidate}: validation RMSE {rmse:.3f}", flush=True)
        return rmse

    best = min(CANDIDATES, key=error)
    model = trained_svgp(*data, *best, seconds)
    for name in ("val", "test"):
        scores = gaussian_scores(*moments(model, splits[name][0]), splits[name][1][:, 0])
        print(f"SVGP {best} in {seconds:.0f} s, {name}: {scores}", flush=True)


def airline(options):
    data = AirlineDataModule()
    data.setup()
    x, y = data.splits["train"]
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[: options.rows].sort().values
    data.splits["train"], start = (x[rows], y[rows]), time.process_time()
    gp = gl.NNGP(inducing_points=options.points).fit(
        data.train_dataloader(), validation=data.val_dataloader()
    )
    seconds, (x, y) = time.process_time() - start, data.splits["test"]
    print(f"NNGP: fitted and calibrated in {seconds:.0f} s and {peak_gib():.2f} GiB", flush=True)
    prediction = gp(x)
    lower, upper = prediction.interval(0.9)
    coverage = ((lower <= y) & (y <= upper)).double().mean()
    print(f"  with its noise law: NLL {-prediction.log_prob(y).mean():.4f}, coverage {coverage:.3f}")
    print(f"  as a plain GP: {gaussian_scores(prediction.mean, gp._with(None)(x).variance, y)}", flush=True)
    x, y = data.splits["val"]
    print(f"  validation RMSE {(gp.mean(x) - y).square().mean().sqrt():.3f}", flush=True)
    svgp(data.splits, seconds)


class Synthetic(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        for _ in range(self.rows // 1000):
            x = torch.randn(1000, 9, generator=generator)
            yield x[:, 1:], x[:, 1].sin() + x[:, 2].abs() + 0.2 * x[:, 0]


def memory(options):
    before, start = peak_gib(), time.process_time()
    kernel = gl.NNGPKernel(depth=1)
    gl.NNGP(kernel, inducing_points=options.points).fit(DataLoader(Synthetic(options.rows), batch_size=None))
    seconds = time.process_time() - start
    print(f"{options.rows:,} rows: {seconds:.0f} s, {peak_gib():.3f} GiB, of which imports {before:.3f}")


def all_of_mnist(options):
    """Nothing is chosen on the validation images, so they are trained on too."""
    splits, start = mnist(55_000).splits, time.process_time()
    x, y = (torch.cat(parts)[: options.rows] for parts in zip(splits["train"], splits["val"], strict=True))
    gp = gl.NNGP(gl.ConvNNGPKernel((1, 28, 28)), scaling="rows", inducing_points=options.points).fit(x, y)
    seconds, score = time.process_time() - start, accuracy(gp.mean(splits["test"][0]), splits["test"][1])
    print(f"{len(x):,} images: accuracy {score:.2f}, fit {seconds:.0f} s, {peak_gib():.2f} GiB")


def main():
    runs = {"airline": airline, "memory": memory, "mnist": all_of_mnist}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("--points", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=600_000, help="At most this many training rows.")
    options = parser.parse_args()
    runs[options.run](options)


if __name__ == "__main__":
    main()
