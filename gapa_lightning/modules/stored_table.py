"""The table that a network was trained on. Only a run that has one imports pandas."""

from typing import Any

from gapa_lightning.methods.tables import TableReader


def table_in(content: dict[str, Any]) -> TableReader | None:
    """That of a checkpoint, or of a file that `save` wrote."""
    # Lightning keeps a DataModule's state under the name of its class, which may be a subclass of ours.
    states = [
        part for part in content.values() if isinstance(part, dict) and {"encoding", "origin"} <= {*part}
    ]
    if not states and content.get("trained_table") is None:
        return None
    from gapa_lightning.datamodules.tables.trained import TrainedTable

    if not states:
        return TrainedTable.from_state(content["trained_table"])
    return TrainedTable.of_checkpoint(states[0], content.get("datamodule_hyper_parameters", {}))


def table_of(trainer: Any) -> TableReader | None:
    return getattr(getattr(trainer, "datamodule", None), "_trained_table", None)


def missing_for(trainer: Any, given: list[float] | None) -> list[float] | None:
    """The calibration's option `missing`. What the user has told the table need not be said twice."""
    settled = getattr(getattr(trainer, "datamodule", None), "_keeps_far_targets", False)
    return [] if given is None and settled else given
