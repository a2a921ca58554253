"""What the command line shows, and what it keeps back."""

import json
import logging
import math
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from gapa_lightning.compat.lightning import info_logger

LOUD = "--lightning_output"
# Advice that comes as a plain warning.
TIPS = ("Starting from v1.9.0, `tensorboardX`",)


@contextmanager
def without_lightnings_advice() -> Iterator[None]:
    """Its banners, tips and hints about workers go. Its other warnings stay, as does all that others say."""
    home = Path(lightning.__file__).parent

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING or not Path(record.pathname).is_relative_to(home)

    loggers = [logging.getLogger(name) for name in ("lightning", "lightning.pytorch", "lightning.fabric")]
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        for message in TIPS:
            warnings.filterwarnings("ignore", message)
        for handler in {handler for logger in [*loggers, info_logger()] for handler in logger.handlers}:
            handler.addFilter(is_shown)
            stack.callback(handler.removeFilter, is_shown)
        yield


class StageBar(ProgressBar):
    """One bar for all epochs of a fit, or for a whole test or prediction. It shows after a second."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None
        # In a log file each redrawn bar would be a line.
        self.is_enabled = sys.stderr.isatty()

    def disable(self) -> None:
        self.is_enabled = False

    def enable(self) -> None:
        self.is_enabled = sys.stderr.isatty()

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), **kwargs)

    def _start(self, stage: str, total: float, done: int = 0) -> None:
        size = total if 0 < total < math.inf else None
        self._bar = tqdm(
            desc=stage, total=size, initial=done, leave=False, delay=1, disable=not self.is_enabled
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("Training", 0, trainer.global_step)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._bar.total is None:
            # Our modules end their own fits, and know their length only once they have started.
            steps = getattr(pl_module, "_total_steps", None) or trainer.estimated_stepping_batches
            self._bar.total = steps if 0 < steps < math.inf else 0

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("Testing", sum(trainer.num_test_batches))

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("Predicting", sum(trainer.num_predict_batches))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self._bar.update()

    on_predict_batch_end = on_test_batch_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    on_test_epoch_end = on_predict_epoch_end = on_exception = on_train_end


def score_table(scores: Mapping[str, Any]) -> str:
    """A line for each logged score, with that of the constant baseline beside it."""
    rows = [("", "model", "constant baseline" * any("_constant" in name for name in scores))]
    for name, value in scores.items():
        stem, slash, loader = name.partition("/")
        if not (stem.endswith("_constant") and stem.removesuffix("_constant") + slash + loader in scores):
            baseline = scores.get(f"{stem}_constant{slash}{loader}")
            rows.append((name, f"{float(value):.5g}", "" if baseline is None else f"{float(baseline):.5g}"))
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{name:<{width}}  {own:>10}  {baseline:>17}".rstrip() for name, own, baseline in rows)


def command(*words: object) -> str:
    """Quoted for a shell. Lists and truth values are written as the parser reads them."""
    texts = [
        json.dumps(word, ensure_ascii=False) if isinstance(word, list | tuple | bool) else word
        for word in words
    ]
    return shlex.join(["gapa", *map(str, texts)])
