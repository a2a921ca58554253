"""The DataModule for a user's own table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader

from gapa_lightning.compat.twins import EitherDataModule
from gapa_lightning.core.ranks import Ranks
from gapa_lightning.datamodules.base import EVALUATION_BATCH_SIZE, Pair, already_collated
from gapa_lightning.datamodules.tables.datasets import NewRows, TableRows
from gapa_lightning.datamodules.tables.frames import FrameSource
from gapa_lightning.datamodules.tables.markers import names_all_markers
from gapa_lightning.datamodules.tables.options import MISSING, TableOptions, has_role, listed, name_key
from gapa_lightning.datamodules.tables.reading import (
    SPLIT_NAMES,
    LearntTable,
    read_again,
    read_first,
    read_held_out,
)
from gapa_lightning.datamodules.tables.split import Origin, Split
from gapa_lightning.datamodules.tables.trained import TrainedTable
from gapa_lightning.errors import GAPAError, check_choice
from gapa_lightning.storage.files import StrPath, read_torch_file
from gapa_lightning.storage.formats import VERSIONS, check_version

# In the first release this was a package. Its pickles and configs name modules inside it, and Python asks
# `storage/class_paths.py` for those only if there is a path.
__path__: list[str] = []

if TYPE_CHECKING:
    PathOrFrame = str | Path | pd.DataFrame | None
else:
    # The command line reads the signature, and would try to import a path as the name of a class.
    PathOrFrame = str | Path | None


class TableDataModule(EitherDataModule):
    """A DataFrame or a CSV, TSV, Parquet or xlsx file of numbers, text and dates, with a column to predict.

    What `fit` learns about the columns and the split goes into the checkpoint, and later runs follow it.

    Args:
        path: The labelled rows: a file or, like the other paths, a DataFrame. `predict` does not read it.
        target: The column to predict, or several columns of numbers.
        task: "regression" or "classification". Inferred from the target column by default, and needed
            only where that holds a few different whole numbers.
        ignore: Columns to leave out.
        categorical: Columns to read as categories, whatever they look like.
        numeric: Columns to read as numbers, even if they look like identifiers.
        missing: What stands for no value, besides an empty cell. By default NA, N/A, #N/A, NaN, null, ?, -,
            and a marker such as -999 far outside its column's other values. A number matches by value,
            however a cell spells it.
        keep_extremes: Fit and score even the rows with a value far beyond all others.
        group: The column that says which customer, patient or other entity a row is about, so that the error
            bars hold for new ones. By default an identifier whose values repeat. False splits every row by
            itself, copies too.
        time: The column of dates or numbers that says when a row arose. Error bars widen beyond its last
            value. By default a date by which the file is sorted. False for none.
        split: "random", or "order" to hold out the last rows of the file.
        seed: The random seed that chooses the random split.
        val_share: The share of the rows for validation, unless there is a `val_path`.
        test_share: The share of the rows for testing, unless there is a `test_path`.
        val_path: A file of validation rows.
        test_path: A file of test rows.
        predict_path: The file that `predict` reads.
        encoding: The character encoding of a text file. By default UTF-8.
        separator: The character between cells, or "tab". By default it is detected.
        decimal: The decimal mark, "." or ",". Needed only where the numbers could be read either way.
        day_first: Whether 01/02/2024 is in February. Needed only where the dates could be read either way.
        sheet: The name of the workbook's sheet to read. By default the one that has the columns.
        reading_rules: 1 learns a table as the first release did, which a config of that release asks for:
            written durations are text, and a number in `missing` matches only as it is spelt.
        batch_size: Rows in a training batch.

    Example:
        >>> import pandas as pd
        >>> from gapa_lightning.datamodules import TableDataModule
        >>> houses = {"town": ["Oslo", "Bergen"] * 50, "price": [100.5 + row for row in range(100)]}
        >>> x, y = next(iter(TableDataModule(pd.DataFrame(houses), target="price").train_dataloader()))
        >>> x.shape, y.shape  # 60 training rows, and one input for each town
        (torch.Size([60, 2]), torch.Size([60, 1]))
    """

    # The rows that the command line's --calibration has learnt from.
    _calibrated_on: Origin | None = None

    def __init__(
        self,
        path: PathOrFrame,
        *,
        target: str | Sequence[str | int],
        task: Literal["regression", "classification"] | None = None,
        ignore: str | Sequence[str | int] | None = None,
        categorical: str | Sequence[str | int] | None = None,
        numeric: str | Sequence[str | int] | None = None,
        missing: str | int | float | Sequence[str | int | float] | None = None,
        keep_extremes: bool = False,
        group: bool | str | None = None,
        time: bool | str | None = None,
        split: Literal["random", "order"] = "random",
        seed: int = 0,
        val_share: float = 0.2,
        test_share: float = 0.2,
        val_path: PathOrFrame = None,
        test_path: PathOrFrame = None,
        predict_path: PathOrFrame = None,
        encoding: str | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        day_first: bool | None = None,
        sheet: str | None = None,
        reading_rules: Literal[1, 2] = 2,
        batch_size: int = 256,
    ) -> None:
        super().__init__()
        check_choice("split", split, ("random", "order"))
        if not (val_share > 0 and test_share >= 0 and val_share + test_share < 1):
            raise GAPAError(
                f"val_share is {val_share} and test_share {test_share}. Pass shares such as 0.2 that leave "
                "rows for validation and for training."
            )
        if batch_size < 1 or not 0 <= seed < 2**32:
            raise GAPAError(f"batch_size is {batch_size} and seed {seed}. Pass positive 32-bit numbers.")
        sources = [_source(given) for given in (path, val_path, test_path, predict_path)]
        # A checkpoint holds no DataFrame, and with a Path it would not load with weights_only=True.
        path, val_path, test_path, predict_path = (s if isinstance(s, str) else None for s in sources)
        self.save_hyperparameters(logger=False)
        self.paths: dict[str, Any] = dict(zip(("train", "val", "test", "predict"), sources, strict=True))
        self.batch_size = batch_size
        self._shares, self._seed = {"val": val_share, "test": test_share}, seed if split == "random" else None
        self._options = TableOptions(
            targets=_names(target),
            task=task,
            ignore=_names(ignore),
            categorical=_names(categorical),
            numeric=_with_time(_names(numeric), time),
            missing=MISSING if missing is None else _names(missing),
            keep_extremes=keep_extremes,
            group=group,
            time=time,
            encoding=encoding,
            separator="\t" if separator in ("tab", r"\t") else separator,
            decimal=decimal,
            day_first=day_first,
            sheet=sheet,
            reading_rules=reading_rules,
        )
        self._learnt: LearntTable | None = None
        self._splits: dict[str, TableRows] = {}
        self._may_learn = True
        self._backbone_file: StrPath | None = None

    @property
    def classes(self) -> list[str] | None:
        """The label of each class number. None for regression."""
        return self._known().encoding.classes

    @property
    def feature_names(self) -> list[str]:
        """A name for each of the model's inputs, in order, such as "area" and "town=Oslo"."""
        return self._known().encoding.feature_names

    @property
    def _trained_table(self) -> TrainedTable | None:
        return (
            None
            if self._learnt is None
            else TrainedTable.of(self._learnt, self._options, self._calibrated_on)
        )

    @property
    def _keeps_far_targets(self) -> bool:
        """Whether the user has said that the targets which are left are real, however far out they lie."""
        return self._options.keep_extremes or names_all_markers(self._options.missing)

    def setup(self, stage: str | None = None) -> None:
        """Called by hand, it learns the encoding from the file. A Trainer does so only for a new network."""
        if stage is None or self.trainer is None:
            self._may_learn = True
            self._known()
            return
        module = self.trainer.lightning_module
        self._may_learn = stage == "fit" and not hasattr(module, "read_backbone")
        # It is read only if Lightning restores no checkpoint, since a resumed run must not need it.
        self._backbone_file = getattr(module, "_unread_checkpoint", None) if stage == "fit" else None

    def _adopt(self, checkpoint: StrPath) -> None:
        if state := read_torch_file(checkpoint).get(type(self).__qualname__):
            self.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._learnt is None else {"version": VERSIONS["table"], **self._learnt.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict["version"], "table", "This checkpoint's table encoding")
        if state_dict == self.state_dict():
            self._backbone_file = None
            return
        learnt = LearntTable.from_state(state_dict)
        trained = [target.name for target in learnt.encoding.targets]
        if list(map(name_key, trained)) != list(map(name_key, self._options.targets)):
            raise GAPAError(
                f"The checkpoint's network predicts {listed(trained)}, not {listed(self._options.targets)}. "
                "Set `target` to match, or fit a new network."
            )
        rank_zero_info("The table's columns, their encoding and the split are the checkpoint's.")
        self._learnt, self._splits, self._backbone_file = learnt, {}, None

    def train_dataloader(self) -> DataLoader[Pair]:
        return DataLoader(self._rows("train"), self.batch_size, shuffle=True, collate_fn=already_collated)

    def val_dataloader(self) -> DataLoader[Pair]:
        return DataLoader(self._rows("val"), EVALUATION_BATCH_SIZE, collate_fn=already_collated)

    def test_dataloader(self) -> DataLoader[Pair]:
        return DataLoader(self._rows("test"), EVALUATION_BATCH_SIZE, collate_fn=already_collated)

    def predict_dataloader(self) -> DataLoader[Any]:
        if self.paths["predict"] is None:
            raise GAPAError("There is no file to predict. Name it with --input, or with predict_path=.")
        trainer = self.trainer
        ranks = Ranks() if trainer is None else Ranks(trainer.global_rank, trainer.world_size)
        rows = NewRows(self.paths["predict"], self._options, self._known().encoding, ranks)
        return DataLoader(rows, batch_size=None, collate_fn=already_collated)

    def _known(self) -> LearntTable:
        if self._backbone_file is not None:
            self._adopt(self._backbone_file)
        if self._learnt is None:
            if not self._may_learn:
                raise GAPAError(
                    "The network is already trained, and nothing says how its table was encoded and split. "
                    "Pass the checkpoint of a fit on a TableDataModule, as ckpt_path or backbone_checkpoint. "
                    "In Python, if it was trained on this very file with these options, call the "
                    "DataModule's setup() first."
                )
            self._learnt, self._splits = read_first(self._main_table(), self._options, self._plan)
        return self._learnt

    def _main_table(self) -> Any:
        if self.paths["train"] is None:
            raise GAPAError(
                "There is no table to read: a checkpoint does not hold the DataFrame of its fit. Pass that "
                "table again as `path`, or new rows as `test_path`."
            )
        return self.paths["train"]

    def _plan(self, rows: int) -> Split:
        val, test = (
            0 if self.paths[split] or not share else max(1, int(share * rows + 1e-9))
            for split, share in self._shares.items()
        )
        if val + test >= rows:
            raise GAPAError(f"{self.paths['train']} has too few rows: {rows}. About 50 are needed. Add rows.")
        return Split(rows, val, test, self._seed)

    def _rows(self, split: str) -> TableRows:
        learnt = self._known()
        if split not in self._splits and split != "train" and self.paths[split]:
            self._splits |= read_held_out(
                self.paths[split], split, self._options, learnt, self._calibrated_on
            )[0]
        elif split not in self._splits and (split == "train" or getattr(learnt.split, split)):
            found = read_again(self._main_table(), self._options, learnt)
            self._splits |= {name: found[name] for name in found if name == "train" or not self.paths[name]}
        if split not in self._splits:
            raise GAPAError(
                f"The fit kept no rows of {self.paths['train']} for {SPLIT_NAMES[split]}. Name a file of "
                f"other rows as `{split}_path`."
            )
        return self._splits[split]


def _with_time(numeric: list[str], time: bool | str | None) -> list[str]:
    """The time is an input, even where it counts the rows."""
    return [*numeric, time] if isinstance(time, str) and not has_role(time, numeric) else numeric


def _source(given: PathOrFrame) -> str | FrameSource | None:
    if isinstance(given, pd.DataFrame):
        return FrameSource(given)
    if not isinstance(given, str | os.PathLike | None):
        raise GAPAError(f"The table is a {type(given).__name__}. Pass a file's path, or a pandas DataFrame.")
    return None if given is None else os.fspath(given) or None


def _names(names: str | float | Sequence[str | float] | None) -> list[str]:
    return [str(names)] if isinstance(names, str | int | float) else [str(name) for name in names or ()]
