"""Each library's recipe as the docs have it, and with other models of that library."""

import numpy as np
import pandas as pd
import pytest
import torch

from tests.projects.checks import assert_good_intervals, assert_good_sets, recipe

pytestmark = pytest.mark.filterwarnings("error::gapa_lightning.GAPAWarning")


def test_chemprop(smiles, values):
    run = recipe("chemprop", smiles=smiles, values=values[:, :1])
    assert torch.equal(run["callback"].predictions.mean, torch.cat(run["own"]))
    assert_good_intervals(run["lower"], run["upper"], torch.cat(run["own"]), values[2::3, :1])


def test_chemprop_with_atom_messages_and_two_tasks_with_gaps(smiles, values):
    gaps = np.where(np.random.default_rng(0).random(values.shape) < 0.2, np.nan, values)
    run = recipe("chemprop", ("BondMessage", "AtomMessage"), smiles=smiles, values=gaps)
    own = torch.cat(run["own"])
    assert torch.equal(run["callback"].predictions.mean, own)
    for task in range(2):
        assert_good_intervals(*(part[:, task] for part in (run["lower"], run["upper"], own, values[2::3])))


def test_chemprop_classification(smiles, values):
    labels = (values[:, :1] > np.median(values[:, 0])).astype(float)
    changes = [
        ("scaler = train.normalize_targets()\nval.normalize_targets(scaler)\n", ""),
        ("nn.UnscaleTransform.from_standard_scaler(scaler)", "None"),
        ("RegressionFFN", "BinaryClassificationFFN"),
        ("lower, upper = callback.predictions.interval(0.9)", ""),
    ]
    run = recipe("chemprop", *changes, smiles=smiles, values=labels)
    assert torch.equal(run["callback"].predictions.mean, torch.cat(run["own"]))
    assert_good_sets(run["callback"].predictions, labels[2::3])


@pytest.mark.parametrize("model", ["GIN", "GAT"])
def test_pytorch_geometric(graphs, model):
    run = recipe("PyTorch Geometric", ("GIN", model), graphs=graphs)
    gapa, batch = run["callback"].gapa, next(iter(run["test"]))
    assert torch.equal(gapa(batch).mean, gapa.model(batch))
    torch.testing.assert_close(gapa(type(batch).from_data_list(batch[3:4])).std, gapa(batch).std[3:4])
    target = torch.cat([graph.y for graph in graphs[2::3]])
    assert_good_intervals(run["lower"], run["upper"], gapa.predict(run["test"]).mean, target)


def test_pytorch_geometric_node_classification():
    import lightning as L
    from torch_geometric.data import Data
    from torch_geometric.data.lightning import LightningNodeData
    from torch_geometric.nn import GraphSAGE
    from torch_geometric.utils import stochastic_blockmodel_graph

    import gapa_lightning as gl
    from tests.support import trainer

    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.gnn = GraphSAGE(3, 16, 2, 3)

        def forward(self, x, edge_index):
            return self.gnn(x, edge_index)

        def loss(self, graph, mask):
            return torch.nn.functional.cross_entropy(self(graph.x, graph.edge_index)[mask], graph.y[mask])

        def training_step(self, graph):
            return self.loss(graph, graph.train_mask)

        def validation_step(self, graph):
            self.log("val_loss", self.loss(graph, graph.val_mask), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    y, part = torch.arange(3).repeat_interleave(1200), torch.randint(3, (3600,))
    edges = stochastic_blockmodel_graph([1200] * 3, 0.0005 + 0.002 * torch.eye(3))
    graph = Data(
        torch.eye(3)[y] + 1.5 * torch.randn(3600, 3), edges, y=y, train_mask=part == 0, val_mask=part == 1
    )
    callback = gl.GAPACallback()
    trainer(callbacks=[callback], max_epochs=30).fit(Classifier(), LightningNodeData(graph, loader="full"))
    assert_good_sets(callback.gapa(graph.x, edges)[part == 2], y[part == 2])


TFT = [
    ("MAE, GroupNormalizer, NHiTS", "GroupNormalizer, TemporalFusionTransformer"),
    (
        "NHiTS.from_dataset(train, hidden_size=32, loss=MAE(),",
        "TemporalFusionTransformer.from_dataset(train,",
    ),
]


@pytest.mark.parametrize("changes", [[], TFT], ids=["NHiTS", "TFT"])
def test_pytorch_forecasting(series, changes):
    run = recipe("pytorch-forecasting", *changes, series=series)
    x, (y, _) = next(iter(run["test"].to_dataloader(False, 10_000)))
    own = run["model"].to_prediction(run["model"].eval()(x)).detach()
    torch.testing.assert_close(run["callback"].gapa(x).mean.reshape(own.shape), own)
    assert_good_intervals(run["lower"], run["upper"], own, y)


TIDE = [
    ("NBEATSModel", "TiDEModel"),
    ("num_stacks=2, num_layers=2, layer_widths=32", "hidden_size=32, use_reversible_instance_norm=True"),
]


@pytest.mark.parametrize("changes", [[], TIDE], ids=["NBEATS", "TiDE"])
def test_darts(series, changes):
    run = recipe("darts", *changes, series=series)

    def stacked(parts):
        return np.stack([part.values() for part in parts])

    mean = run["callback"].predictions.mean
    np.testing.assert_allclose(mean.flatten(), stacked(run["forecasts"]).ravel(), rtol=1e-6)
    target = [one[end : end + 4] for end in range(450, 597, 4) for one in run["whole"]]
    own = run["scaler"].inverse_transform(run["forecasts"])
    assert_good_intervals(*map(stacked, (run["lower"], run["upper"], own, target)))


LSTM = [("NHITS", "LSTM"), ("mlp_units=3 * [[32, 32]]", "encoder_hidden_size=16, decoder_hidden_size=16")]


@pytest.mark.parametrize("changes", [[], LSTM], ids=["NHITS", "LSTM"])
def test_neuralforecast(series, changes):
    run = recipe("neuralforecast", *changes, series=series)
    table = pd.concat(run["forecast"](series[series.ds < end]) for end in range(450, 597, 4))
    name, mean = changes[0][1] if changes else "NHITS", run["callback"].predictions.mean
    np.testing.assert_allclose(mean.flatten(), table[name][-40:], rtol=1e-5)
    table = table.merge(series)
    assert_good_intervals(table["lower"], table["upper"], table[name], table["y"])


def test_pytorch_tabular(flights):
    run = recipe("pytorch-tabular", flights=flights)
    model, test = run["model"], run["test"]
    own = model.predict(test).iloc[:, -1].to_numpy()
    mean = run["callback"].gapa.predict(model.datamodule.prepare_inference_dataloader(test)).mean
    np.testing.assert_array_equal(mean[:, 0], own)
    assert_good_intervals(run["lower"], run["upper"], own, test["air_time"])


def test_pytorch_tabular_classification_with_gandalf(flights):
    changes = [
        ("CategoryEmbeddingModelConfig", "GANDALFConfig"),
        ('task="regression", layers="32-32"', 'task="classification", gflu_stages=2'),
        (
            '["air_time"], ["distance", "month"], ["origin", "carrier"]',
            '["origin"], ["distance"], ["carrier"]',
        ),
        ("lower, upper = ", "prediction = "),
        (".interval(0.9)", ""),
    ]
    run = recipe("pytorch-tabular", *changes, flights=flights)
    labels = pd.Categorical(run["test"]["origin"]).codes.astype(int)
    assert (run["prediction"].probs.argmax(1).numpy() == labels).mean() > 0.6
    assert_good_sets(run["prediction"], labels)
