"""What `BackboneModule` takes for the arguments that it is not given."""

from typing import Any

RECIPES: dict[str, dict[str, Any]] = {
    "table": {"width": 64, "activation": "silu", "learning_rate": 0.03, "weight_decay": 0.02},
    "plain": {"width": 200, "activation": "tanh", "learning_rate": 3e-3, "weight_decay": 0.0},
}
# The default length of training is whichever is shorter.
DEFAULT_STEPS = {"table": 10_000, "plain": 20_000}
DEFAULT_EPOCHS = 200
# The table recipe's L1 penalty, and the shares of a run over which it warms up and waits for a better epoch.
SHRINKAGE, WARM_UP, PATIENCE = 0.05, 0.05, 0.12
# A run that has stalled goes on for this share of its steps so far, while the learning rate falls to zero.
COOL_DOWN = 0.25
# A class says less than a number, so the ramps of a useless column would learn the labels by heart.
CLASS_SHRINKAGE = 0.2
