"""Test RMSE after choosing rows to label: 128 at random, then three rounds of 128.

python -m benchmarks.selection [--picture docs/selection.png] [--mnist] [--speed]

LCMD is that of the `bmdal-reg` package, with its recommended settings.
"""

import time

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.six_tables import fitted, parser, report, table, train, trained
from gapa_lightning.datamodules import MNISTDataModule

ROUND, ROUNDS, VALIDATION, POOL, TEST, STEPS = 128, 3, 200, 5000, 6000, 400
RANDOM_SIZES = (128, 256, 384, 512, 1024, 2048)


def by_gapa(model, labelled, validation, pool, count):
    return fitted(model, labelled, validation).select(pool, count, labelled=labelled[0])


def by_gapa_alone(model, labelled, validation, pool, count):
    return fitted(model, labelled, validation).select(pool, count)


def by_lcmd(model, labelled, validation, pool, count):
    from bmdal_reg.bmdal.algorithms import select_batch
    from bmdal_reg.bmdal.feature_data import TensorFeatureData

    data = {"train": TensorFeatureData(labelled[0]), "pool": TensorFeatureData(pool)}
    models, sketch = [model.requires_grad_()], [("rp", [512])]
    return select_batch(count, models, data, labelled[1], "grad", sketch, "lcmd", verbosity=0)[0]


OURS = {"select": by_gapa, "select, without labelled": by_gapa_alone}


def by_entropy(model, labelled, validation, pool, count):
    return torch.special.entr(model(pool).softmax(1)).sum(1).topk(count).indices


def rounds(choose, fit, first, pool, validation, size, count):
    """The network after each round. `first` was trained on the pool's first rows."""
    (x, y), known, models = pool, torch.arange(size), [first]
    for _ in range(count):
        free = torch.ones(len(x), dtype=torch.bool).index_fill(0, known, False).nonzero()[:, 0]
        known = torch.cat([known, free[choose(models[-1], (x[known], y[known]), validation, x[free], size)]])
        models.append(fit(x[known], y[known]))
    return models


def curves(name, seed, strategies, sizes=RANDOM_SIZES):
    x, y = table(name)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    tested = min(TEST, len(x) // 3)
    test, validation, pool = ((x[r], y[r]) for r in order.tensor_split([tested, tested + VALIDATION]))
    pool = pool[0][:POOL], pool[1][:POOL]

    def fit(x, y):
        return train(x, y, seed, validation, STEPS)

    models = {"random": [fit(pool[0][:size], pool[1][:size]) for size in sizes]}
    for label, choose in strategies.items():
        models[label] = rounds(choose, fit, models["random"][0], pool, validation, ROUND, ROUNDS)
    return {k: [float(F.mse_loss(m(test[0]).detach(), test[1]).sqrt()) for m in v] for k, v in models.items()}


def tables(args):
    rows, found = {}, {}
    for name in args.tables:
        runs = [curves(name, seed, OURS | {"bmdal-reg": by_lcmd}) for seed in args.seeds]
        found[name] = mean = {label: np.mean([run[label] for run in runs], 0) for label in runs[0]}
        rows[name, 0] = {label: errors[ROUNDS] for label, errors in mean.items()}
        falling = np.log(np.minimum.accumulate(mean["random"]))
        matched = np.interp(-np.log(mean["select"][-1]), -falling, np.log(RANDOM_SIZES))
        rows[name, 0]["random labels to match"] = np.exp(matched)
        print(name, rows[name, 0], flush=True)
    report(rows, 4)
    if args.picture:
        _, axes = plt.subplots(2, 3, figsize=(9, 4.6), layout="constrained")
        for axis, (name, mean) in zip(axes.flat, found.items(), strict=False):
            for label, errors in mean.items():
                sizes = RANDOM_SIZES if label == "random" else ROUND * np.arange(1, ROUNDS + 2)
                axis.plot(sizes, errors, marker=".", label=label)
            axis.set(title=name.title(), xlabel="Labels", ylabel="Test RMSE", xscale="log")
            axis.set_xticks(ticks := [128, 256, 512, 1024, 2048], ticks)
            axis.minorticks_off()
        axes[0, 0].figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
        plt.savefig(args.picture, dpi=80)


def digits(seed, strategies):
    """Test accuracy in percent at 1,000 labels: 200 at random, then four rounds of 200."""
    data = MNISTDataModule()
    data.setup()
    order = torch.randperm(55_000, generator=torch.Generator().manual_seed(seed))[:10_000]
    rows = {"train": order, "val": slice(VALIDATION), "test": slice(None)}
    pool, validation, test = (
        (data.splits[k][0][r].flatten(1), data.splits[k][1][r]) for k, r in rows.items()
    )

    def fit(x, y):
        return train(x, y, seed, None, 200, 10, F.cross_entropy)

    first, models = fit(pool[0][:200], pool[1][:200]), {"random": fit(pool[0][:1000], pool[1][:1000])}
    models |= {
        k: rounds(choose, fit, first, pool, validation, 200, 4)[-1] for k, choose in strategies.items()
    }
    return {
        k: 100 * float((model(test[0]).argmax(1) == test[1]).float().mean()) for k, model in models.items()
    }


def main():
    options = parser(__doc__)
    options.add_argument("--picture")
    options.add_argument("--mnist", action="store_true", help="choose digits instead")
    options.add_argument("--speed", action="store_true", help="time 1,000 of 100,000 rows instead")
    args = options.parse_args()
    if args.mnist:
        report({("mnist", s): digits(s, {"entropy": by_entropy} | OURS) for s in args.seeds}, 2)
    elif args.speed:
        model, (training, validation, _) = trained("arm", 0)
        gapa, start = fitted(model, training, validation), time.process_time()
        gapa.select(2 * torch.rand(100_000, 6) - 1, 1000, labelled=training[0])
        print(f"1,000 of 100,000 rows: {time.process_time() - start:.1f} s")
    else:
        tables(args)


if __name__ == "__main__":
    main()
