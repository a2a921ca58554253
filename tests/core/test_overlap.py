"""Validation rows that the model was trained on."""

import pytest
import torch

import gapa_lightning as gl
from tests.core.known import METHODS, Known, covered, fit_with, plain, rows
from tests.core.test_class_rates import Classifier
from tests.support import Regressor, loader, trainer

TOO_FEW = "validation rows are also training rows, which leaves"


def memorised(x):
    return x[:, :1] + 0.01 * torch.randn(len(x), 1)


def joined(*parts):
    x, y = (torch.cat(column) for column in zip(*parts, strict=True))
    order = torch.randperm(len(x))
    return x[order], y[order]


def split(x, y, share=0.8):
    return [*zip(*(part.tensor_split([int(share * len(x))]) for part in (x, y)), strict=True)]


@pytest.mark.parametrize("method", METHODS)
def test_training_rows_with_smaller_errors_are_left_out(method, caplog):
    train, (x, y) = rows(memorised, 300), rows(plain, 2000)
    with caplog.at_level("INFO"):
        gapa = fit_with(method, train, joined(train, rows(plain, 300)))
    assert "come from 300 new rows out of 600" in caplog.text
    assert covered(gapa(x), y).mean() == pytest.approx(0.9, abs=0.05)


def test_training_rows_with_larger_errors_stay(caplog):
    train = rows(plain, 100)
    with caplog.at_level("INFO"):
        fit_with("free", train, joined(train, rows(memorised, 100)))
    assert "also training rows" not in caplog.text


@pytest.mark.parametrize("method", METHODS)
def test_rows_that_were_repeated_and_then_split_are_refused(method):
    with pytest.raises(gl.GAPAError, match=TOO_FEW):
        fit_with(method, *split(*joined(*[rows(plain, 100)] * 5)))


def test_a_rare_class_that_was_oversampled_and_then_split_is_refused():
    x, y = torch.randn(1100, 4), (torch.arange(1100) < 100).long()
    with pytest.raises(gl.GAPAError, match="hardly any of class 1"):
        fit_with("free", *split(*joined((x, y), *[(x[:100], y[:100])] * 8)), Classifier(2))


@pytest.mark.parametrize("count", [300, 30_000])
def test_a_repair_on_training_rows_is_refused_also_from_a_file(count, tmp_path):
    x, y = rows(plain, count)
    gl.fit(model := Known(), [(x, y)], [rows(plain, 100)]).save(tmp_path / "gapa.pt")
    repaired = gl.load(tmp_path / "gapa.pt", model).recalibrate([rows(plain, 200)])
    with pytest.raises(gl.GAPAError, match=TOO_FEW):
        repaired.recalibrate([(x[-200:], y[-200:])])


class Files(torch.utils.data.TensorDataset):
    """A data set that GAPA does not read before training."""


@pytest.mark.parametrize("case", ["repeated", "one data set", "far value"])
def test_the_callback_stops_before_training_where_the_fault_can_be_seen(case):
    x, y = rows(plain, 100)
    data, message = {
        "repeated": ([loader(*part) for part in split(*joined(*[(x, y)] * 5))], TOO_FEW),
        "one data set": ([torch.utils.data.DataLoader(Files(x, y), 20)] * 2, "read one data set"),
        "far value": ([loader(*rows(plain, 50)), loader(x, y.masked_fill(y > 1, 777))], "hold 777"),
    }[case]
    run = trainer(callbacks=[gl.GAPACallback()], enable_checkpointing=False)
    with pytest.raises(gl.GAPAError, match=message):
        run.fit(Regressor(), *data)
    assert run.global_step == 0


@pytest.mark.parametrize("shape", [(1,), (2, 2)])
def test_rows_that_a_narrow_layer_confuses_are_no_copies(shape, caplog):
    model, x = Known(*shape), torch.randn(4000, 3)
    # Every neuron of the layer that is hashed has the same value.
    model.hidden.weight.data[1:], model.hidden.bias.data[1:] = model.hidden.weight[0], model.hidden.bias[0]
    train, val = split(x, (model(x).detach() + torch.randn(4000, *shape)).round())
    with caplog.at_level("INFO"):
        gl.fit(model, [train], [val], joint=False, noise="gaussian")
    assert "also training rows" not in caplog.text


def levels(count):
    return torch.randint(4, (count, 4)) / 3 - 0.5


@pytest.mark.filterwarnings("ignore:The prediction does no better")
@pytest.mark.parametrize(
    ("inputs", "labels"),
    [
        (levels, lambda x: (x[:, 0] + torch.randn(len(x)) > 0).long()),
        (levels, lambda x: (x[:, 1] > x[:, 0]).long()),
        (
            lambda n: torch.randn(80, 4)[torch.randint(80, (n,))],
            lambda x: x[:, 1].sigmoid().bernoulli().long(),
        ),
        (lambda n: torch.randn(8, 4)[torch.randint(8, (n,))], lambda x: (x[:, 1] > x[:, 0]).long()),
    ],
)
def test_discrete_data_keeps_every_row(inputs, labels, caplog):
    x = inputs(3000)
    with caplog.at_level("INFO"):
        gapa = fit_with("free", *split(x, labels(x)), Classifier(2))
    assert "also training rows" not in caplog.text and gapa(x)._conformal.fewest == 150
