"""How often a group's sum lies in its 90% interval, in percent.

python -m benchmarks.totals [--picture docs/totals.png] [--million]
"""

import resource
import time

import matplotlib.pyplot as plt
import torch

from benchmarks.six_tables import coverage, fitted, parser, report, trained
from gapa_lightning.methods.groups import k_means

GROUPS, REPEATS = 60, 5


def summed(values, group):
    return values.new_zeros(int(group.max()) + 1, 1).index_add_(0, group, values)


def independent(prediction, group):
    centre = summed(prediction.mean + prediction.bias, group)
    half = 1.645 * summed(prediction.variance, group).sqrt()
    return centre - half, centre + half


def clusters(x):
    return torch.cdist(x, k_means(x, GROUPS)).argmin(1).unique(return_inverse=True)[1]


def figures(prediction, x, y):
    group = clusters(x)
    truth = summed(y, group)
    row = {"k-means, independent rows": coverage(*independent(prediction, group), truth)}
    row["k-means"] = coverage(*prediction.total(group).interval(0.9), truth)
    for size in (20, 200):
        covered = []
        for _ in range(REPEATS):
            rows = torch.randperm(len(y))[: len(y) // size * size]
            group = torch.arange(len(rows)) // size
            covered.append(coverage(*prediction[rows].total(group).interval(0.9), summed(y[rows], group)))
        row[f"random {size}"] = sum(covered) / REPEATS
    return row


def picture(prediction, x, y, path):
    group = clusters(x)
    total, sizes = prediction.total(group), group.bincount()[:, None]
    centre, truth, order = (
        total.mean + total.bias,
        summed(y, group),
        total.std[:, 0].div(sizes[:, 0]).argsort(),
    )
    _, axes = plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
    intervals = {"Rows taken as independent": independent(prediction, group), "total": total.interval(0.9)}
    for axis, (title, ends) in zip(axes, intervals.items(), strict=True):
        lower, upper, error = (((part - centre) / sizes)[order, 0] for part in (*ends, truth))
        axis.vlines(range(len(order)), lower, upper, color="tab:blue", alpha=0.4, linewidth=3)
        missed = (error < lower) | (error > upper)
        axis.scatter(range(len(order)), error, s=9, c=["tab:red" if miss else "black" for miss in missed])
        axis.set(title=f"{title}: {coverage(*ends, truth):.0f}% inside", xlabel="Group of similar rows")
    axes[0].set_ylabel("Error of the group's average")
    plt.savefig(path, dpi=80)


def million():
    model, (training, validation, _) = trained("arm", 0)
    gapa, start = fitted(model, training, validation), time.process_time()
    prediction = gapa.predict(torch.rand(10**6, 6).split(4096))
    middle = time.process_time()
    prediction.total(torch.arange(10**6) % 1000)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"A million rows: predict {middle - start:.0f} s, total {time.process_time() - middle:.0f} s")
    print(f"Peak memory {peak:.2f} GB. Factors: {prediction._factors[0].numel() * 4} bytes a row")


def main():
    options = parser(__doc__)
    options.add_argument("--picture", help="a file for the first table's groups")
    options.add_argument("--million", action="store_true", help="measure a total over a million rows instead")
    args, rows = options.parse_args(), {}
    if args.million:
        return million()
    for name in args.tables:
        for seed in args.seeds:
            model, (training, validation, (x, y)) = trained(name, seed)
            prediction = fitted(model, training, validation)(x)
            if args.picture and not rows:
                picture(prediction, x, y, args.picture)
            torch.manual_seed(seed)
            rows[name, seed] = figures(prediction, x, y)
    report(rows)


if __name__ == "__main__":
    main()
