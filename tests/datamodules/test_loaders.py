import pickle

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, DistributedSampler

from gapa_lightning.datamodules import ToyDataModule
from gapa_lightning.datamodules.base import TensorRows
from gapa_lightning.errors import GAPAError


def joined(loader):
    return [torch.cat(part) for part in zip(*loader, strict=True)]


def test_an_epoch_shuffles_whole_rows_and_holds_each_once():
    data = ToyDataModule()
    loader = data.train_dataloader()
    assert [len(x) for x, _ in loader] == [256, 256, 256, 232]
    seen, stored = torch.cat(joined(loader), 1), torch.cat(data.splits["train"], 1)
    assert not torch.equal(seen, stored)
    assert sorted(seen.tolist()) == sorted(stored.tolist())


@pytest.mark.parametrize(("stage", "split"), [("val", "val"), ("test", "test"), ("predict", "test")])
def test_evaluation_loaders_keep_the_order_also_after_pickling(stage, split):
    data = ToyDataModule()
    x, y = joined(pickle.loads(pickle.dumps(getattr(data, f"{stage}_dataloader")())))
    assert torch.equal(x, data.splits[split][0]) and torch.equal(y, data.splits[split][1])
    assert x.dtype == y.dtype == torch.float32 and y.shape == (500, 1)


def test_batches_are_not_fetched_row_by_row(monkeypatch):
    monkeypatch.delattr(TensorRows, "__getitem__")
    assert len(joined(ToyDataModule().val_dataloader())[0]) == 500


def test_a_distributed_sampler_gets_its_ranks_rows():
    data = ToyDataModule()
    loader = data.val_dataloader()
    sampler = DistributedSampler(loader.dataset, num_replicas=2, rank=1, shuffle=False)
    x, _ = joined(DataLoader(loader.dataset, 64, sampler=sampler, collate_fn=loader.collate_fn))
    assert torch.equal(x, data.splits["val"][0][1::2])


def test_lightning_can_rebuild_the_loader_to_predict():
    class Targets(LightningModule):
        def predict_step(self, batch):
            return batch[1]

    data = ToyDataModule()
    predictions = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).predict(Targets(), data)
    assert torch.equal(torch.cat(predictions), data.splits["test"][1])


def test_an_empty_batch_size_is_refused():
    with pytest.raises(GAPAError, match="batch_size is 0"):
        ToyDataModule(batch_size=0)
