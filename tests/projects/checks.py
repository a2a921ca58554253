import re
from pathlib import Path

import numpy as np
import torch

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()


def recipe(title, *changes, **data):
    """Run a recipe of the docs, with pairs of old and new text, and return its variables."""
    start, section = PAGE.split("\n## ")[0], PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    code = "".join(re.findall(r"```python\n(.*?)```", start + section, re.DOTALL))
    for old, new in changes:
        assert old in code
        code = code.replace(old, new)
    exec(code, data)
    return data


def assert_good_intervals(lower, upper, mean, target):
    """They cover 86 to 94%, and are at most 1.2 times as wide as a constant interval that covers as much."""
    lower, upper, mean, target = (np.asarray(part, float).ravel() for part in (lower, upper, mean, target))
    coverage = ((lower <= target) & (target <= upper)).mean()
    ends = np.quantile(target - mean, [(1 - coverage) / 2, (1 + coverage) / 2])
    ratio = (upper - lower).mean() / (ends[1] - ends[0])
    print(f"\n{len(target)} targets: coverage {coverage:.1%}, {ratio:.2f} times as wide as a constant")
    assert len(target) >= 1000 and 0.86 <= coverage <= 0.94 and ratio <= 1.2


def assert_good_sets(prediction, labels):
    covered = (
        prediction.prediction_set(0.9).gather(-1, torch.as_tensor(labels).long()[..., None]).float().mean()
    )
    print(f"\n{len(labels)} labels: coverage {covered:.1%}")
    # A set always holds the most probable class, so it covers at least as often as that is right.
    probs = prediction.probs
    chosen = (probs > 0.5).long() if probs.shape == np.shape(labels) else probs.argmax(-1)
    accuracy = (chosen == torch.as_tensor(labels)).float().mean()
    assert 0.86 <= covered <= max(0.94, accuracy + 0.01)
