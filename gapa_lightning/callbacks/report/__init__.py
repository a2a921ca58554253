"""A page that says whether the error bars held, written when `test` ends."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from matplotlib.figure import Figure
from torch.utils.data import DistributedSampler, SequentialSampler

from gapa_lightning.callbacks.columns import writing
from gapa_lightning.callbacks.predictors import calibration_of, check_error_bars, tested_batch
from gapa_lightning.callbacks.report.evidence import Evidence
from gapa_lightning.callbacks.report.page import Page
from gapa_lightning.callbacks.report.scope import Scope
from gapa_lightning.compat.twins import EitherCallback, is_a
from gapa_lightning.datamodules.tables.datasets import TableRows
from gapa_lightning.errors import GAPAError
from gapa_lightning.modules.scoreboard import Scoreboard, without_repeats
from gapa_lightning.modules.table_data import table_rows
from gapa_lightning.modules.trainer_data import flattened, ranks_of
from gapa_lightning.storage.files import StrPath, atomic_write
from gapa_lightning.storage.locations import inside, location, parent


class ReportWriter(EitherCallback):
    """Writes one HTML page for each test loader, and hands its plots to the loggers that take figures.

    Use it beside a `GAPACallback`, or with a module that gives error bars by itself.

    Args:
        path: The page to write. By default `report.html` in the log folder. Further test loaders get
            `report_1.html` and so on.

    Example:
        >>> import gapa_lightning as gl
        >>> from gapa_lightning.datamodules import ToyDataModule
        >>> from lightning.pytorch import Trainer
        >>> quiet = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
        >>> from pathlib import Path
        >>> from gapa_lightning.callbacks import ReportWriter
        >>> callbacks = [gl.GAPACallback(), ReportWriter("report.html")]
        >>> trainer = Trainer(max_epochs=2, callbacks=callbacks, **quiet)
        >>> model, data = gl.BackboneModule(), ToyDataModule()
        >>> trainer.fit(model, data)
        >>> _ = trainer.test(model, data, verbose=False)
        >>> Path("report.html").is_file()
        True
    """

    def __init__(self, path: StrPath | None = None) -> None:
        if path is not None and Path(path).suffix.lower() not in (".html", ".htm"):
            raise GAPAError(f"The report is a web page, and {path} is not. End its name with .html.")
        self._path = path
        self._evidence: dict[int, Evidence] = {}
        self._scoreboard = Scoreboard()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_error_bars(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Asking for the log folder takes all ranks.
        self._target = location(self._path or inside(trainer.log_dir or ".", "report.html"))
        self._evidence, self._scoreboard = {}, Scoreboard()

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if (tested := tested_batch(trainer, pl_module, outputs)) is None:
            return
        scored = trainer.test_dataloaders, dataloader_idx, batch_idx, *tested
        self._scoreboard.update(*scored)
        if real := without_repeats(*scored):
            self._evidence.setdefault(dataloader_idx, Evidence(ranks_of(trainer))).add(*real)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks, scores = ranks_of(trainer), self._scoreboard.compute(pl_module)
        gathered = ranks.gather(lambda: self._evidence)
        self._evidence = {}

        def write() -> None:
            for index in sorted(scores):
                shares = [share[index] for share in gathered if index in share]
                if any(share.values for share in shares):
                    self._write(trainer, index, shares, scores[index])

        ranks.from_first(write)

    def _write(self, trainer: Trainer, index: int, shares: list[Evidence], scores: dict[str, float]) -> None:
        rows = _table(flattened(trainer.test_dataloaders)[index])
        calibration = calibration_of(trainer, trainer.lightning_module)
        context, scope = (
            None if rows is None else rows.context,
            Scope.of(rows, getattr(calibration, "widening", None)),
        )
        examples, values = sum(share.examples for share in shares), sum(share.values for share in shares)
        page = Page(*Evidence.merged(shares), scores, context, scope, examples=examples, values=values)
        suffix = f"_{index}" if index else ""
        first = Path(self._target)
        path = inside(parent(self._target), first.stem + suffix + first.suffix)
        with writing(path), atomic_write(path) as scratch:
            scratch.write_text(page.html(), encoding="utf-8")
        reason = next(finding.text for finding in page.findings if finding.grade == page.verdict.grade)
        rank_zero_info(f"\n{page.verdict.text} {reason}\nWrote the report to {path}")
        for number, section in enumerate(page.sections):
            # The user's own names may hold anything, and some loggers make files of these.
            folder = f"report{suffix}/" + (f"output_{number}/" if len(page.sections) > 1 else "")
            figures = {picture.name.lower().replace(" ", "_"): picture.figure for picture in section.plots}
            for place, picture in enumerate(section.groups):
                picture.figure.suptitle(picture.name, parse_math=False)
                figures[f"coverage_by_group_{place}"] = picture.figure
            for logger in trainer.loggers:
                for name, figure in figures.items():
                    _log_figure(logger, folder + name, figure, trainer.global_step)


def _table(loader: Any) -> TableRows | None:
    """The table behind a loader, if the loader keeps its rows in order."""
    sampler = getattr(loader, "sampler", None)
    ordered = type(sampler) in (SequentialSampler, DistributedSampler) and not vars(sampler).get("shuffle")
    return table_rows([loader]) if ordered else None


def _log_figure(logger: Any, name: str, figure: Figure, step: int) -> None:
    if is_a(logger, "loggers.MLFlowLogger"):
        logger.experiment.log_figure(logger.run_id, figure, f"{name}.png")
    elif is_a(logger, "loggers.CometLogger"):
        logger.experiment.log_figure(name, figure, step=step)
    elif hasattr(logger, "log_image"):
        logger.log_image(name, [figure])
    elif add_figure := getattr(getattr(logger, "experiment", None), "add_figure", None):
        add_figure(name, figure, step, close=False)
