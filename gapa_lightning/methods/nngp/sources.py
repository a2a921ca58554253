"""The user's data as a fit takes it: a pair of tensors that every rank has, or a stream."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gapa_lightning.compat.lightning import rank_zero_info
from gapa_lightning.core.containers import tensors_in
from gapa_lightning.core.missing import Missing, find_missing
from gapa_lightning.core.ranks import Ranks, digest
from gapa_lightning.errors import GAPAError
from gapa_lightning.methods.nngp.scaling import Pair, finite_pair
from gapa_lightning.methods.nngp.streams import Stream
from gapa_lightning.methods.pipeline import read_alone
from gapa_lightning.observe.inspection import MIN_VALIDATION_ROWS
from gapa_lightning.observe.loading.reader import Reader, as_loaders
from gapa_lightning.observe.steps.splitter import Splitter
from gapa_lightning.observe.tracing.call import BoundCall

Source = Pair | Stream
FEWEST = {"training": 2, "validation": MIN_VALIDATION_ROWS}
CPU = torch.device("cpu")


def source_of(
    name: str, data: Any, ranks: Ranks, missing: list[float] | None, device: torch.device | None = None
) -> Source:
    """For a pair or a loader, where no Trainer runs. By default it stays on its own device."""
    if hasattr(data, "__array__"):
        example = "fit(inputs, targets)" if name == "training" else "validation=(inputs, targets)"
        raise GAPAError(f"The {name} data is one array, with no targets. Pass {example}, or a loader.")
    if not _is_pair(data):
        reader = Reader(name, as_loaders(data), lambda batch, index: batch, ranks)
        reader = reader.using(Splitter(BoundCall(OneInput()), "regression").validation)
        device = device or next((rows.target.device for rows in reader), CPU)
        return Stream.of_reader(reader, exchanging_device(device, ranks))
    pair: list[Tensor] = []

    def check() -> str:
        pair.extend(labelled_pair(name, (data[0], data[1]), missing))
        return digest(pair) if ranks.size > 1 else ""

    if len(set(ranks.gather(check))) > 1:
        raise GAPAError("The ranks were given different data. Pass all of the rows to every rank.")
    device = exchanging_device(device or pair[0].device, ranks)
    return pair[0].to(device), pair[1].to(device)


def device_of(source: Source) -> torch.device:
    return source.device if isinstance(source, Stream) else source[0].device


def exchanging_device(device: torch.device, ranks: Ranks) -> torch.device:
    """`device` if the process group takes its tensors. Otherwise the group's: for NCCL, this rank's GPU."""
    if ranks.size == 1:
        return device
    kinds = [entry.split(":")[0] for entry in dist.get_backend_config().split(",")]
    return device if device.type in kinds else torch.empty(0, device=kinds[0]).device


def whole(source: Source, missing: list[float] | None) -> Pair:
    """All labelled rows of all ranks."""
    if not isinstance(source, Stream):
        return source
    return labelled_pair(source.name, source.whole(as_matrix=source.name == "training"), missing)


def streamed(name: str, source: Source, ranks: Ranks) -> Stream:
    return source if isinstance(source, Stream) else Stream.of_pair(name, *source, ranks)


def labelled_pair(name: str, pair: tuple[Any, Any], missing: list[float] | None) -> Pair:
    """Markers go before anything is scaled or chosen."""
    x, y = finite_pair(*pair, name, FEWEST[name])
    rule = markers_of(name, y, missing)
    return (x, y) if rule is None else finite_pair(x, rule.blanked(y), name, FEWEST[name])


def markers_of(name: str, y: Tensor, missing: list[float] | None) -> Missing | None:
    """The rule for these targets, or None for classes. The user is told of any markers."""
    if not y.is_floating_point():
        return None
    rule, notes = find_missing(y.reshape(len(y), -1).cpu(), missing, name)
    for note in notes:
        rank_zero_info(f"GAPA: {note}")
    return rule.reshaped(list(y.shape[1:]))


def read_pair(data: Any, network: BoundCall | None = None) -> tuple[Any, Any]:
    """`(x, y)` as it is, or all the rows of a loader. `network` brings any hooks that change batches."""
    if _is_pair(data):
        return data[0], data[1]
    return Stream.of_reader(read_alone(network or BoundCall(OneInput()), "regression", data), CPU).whole()


def _is_pair(data: Any) -> bool:
    """Two arrays or lists of numbers, and not two batches or two loaders."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if isinstance(data[0], DataLoader) and not isinstance(data, list):
        raise GAPAError("A loader has its own targets. Pass fit(training_loader, validation=other_loader).")
    return all(
        hasattr(part, "__array__") or not (isinstance(part, DataLoader) or tensors_in(part)) for part in data
    )


class OneInput(nn.Module):
    """Batches are split to suit a model's `forward`, and a GP is no module."""

    def forward(self, x: Tensor) -> Tensor:
        return x
