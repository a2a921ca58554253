"""Masked classes, networks that return probabilities, class offsets and sets for each class."""

import math

import pytest
import torch
from torch import nn

import gapa_lightning as gl
from gapa_lightning.metrics import NLL, Accuracy


class Classifier(nn.Module):
    """Its logits are its first inputs, and `end` finishes them."""

    def __init__(self, classes, end=lambda logits, x: logits):
        super().__init__()
        self.hidden, self.head, self.end = nn.Linear(4, 8), nn.Linear(8, classes), end

    def forward(self, x):
        logits = 1e-3 * self.head(self.hidden(x).tanh())
        return self.end(logits + 2 * x[:, : logits.shape[1]], x)


def fitted(model, truth, count=2000, **options):
    x = torch.randn(300 + count + 8000, 4)
    logits = truth(x)
    y = (
        torch.multinomial(logits.softmax(1), 1)[:, 0]
        if logits.shape[1] > 1
        else logits.sigmoid().bernoulli().long()
    )
    train, val, test = zip(x.split([300, count, 8000]), y.split([300, count, 8000]), strict=True)
    return gl.fit(model, [train], [val], stored_vectors=50, **options), *test


def masked(fill):
    return lambda logits, x: logits.masked_fill((x[:, 3:] < 0) & (torch.arange(3) == 2), fill)


@pytest.mark.filterwarnings("error::gapa_lightning.GAPAWarning")
@pytest.mark.parametrize("method", [{}, {"method": "variational", "steps": 10}])
@pytest.mark.parametrize("fill", [-30, -1e4, torch.finfo(torch.float32).min, -math.inf])
def test_masked_logits_leave_the_probabilities_sharp(fill, method):
    model = Classifier(3, masked(fill))
    gapa, x, y = fitted(model, model, 400, **method)
    prediction = gapa(x)
    assert NLL()(prediction, y) < nn.functional.cross_entropy(model(x), y) + 0.03
    assert prediction.entropy.isfinite().all() and not prediction.prediction_set(0.9)[x[:, 3] < 0, 2].any()


def test_labels_that_the_mask_rules_out_are_named_and_left_out():
    with pytest.warns(gl.GAPAWarning, match="mask rules out the true class"):
        gapa, x, _ = fitted(Classifier(3, masked(-1e9)), Classifier(3))
    torch.testing.assert_close(gapa(x).probs.mean(0), gapa.model(x).softmax(1).mean(0), atol=0.02, rtol=0)
    assert gapa(x).probs.amax(1).mean() > 0.7


@pytest.mark.parametrize(
    ("classes", "end"),
    [
        (3, lambda z: z.softmax(1)),
        (3, lambda z: z.log_softmax(1)),
        (3, lambda z: z.softmax(1).log()),
        (3, torch.sigmoid),
        (1, torch.sigmoid),
        (1, nn.functional.logsigmoid),
        (1, lambda z: z.sigmoid().log()),
    ],
)
def test_a_final_softmax_or_sigmoid_is_calibrated_on_its_logits(classes, end):
    model = Classifier(classes, lambda logits, x: end(logits))
    gapa, x, _ = fitted(model, lambda x: x[:, :classes])
    truth = x[:, :3].softmax(1) if classes > 1 else x[:, :1].sigmoid()
    assert torch.equal(gapa(x).mean, model(x)) and (gapa(x).probs - truth).abs().mean() < 0.03


def rare(classes):
    return lambda x: 2 * x[:, :classes] - 3.5 * (torch.arange(classes) == classes - 1)


@pytest.mark.filterwarnings("ignore:The prediction does no better")
@pytest.mark.parametrize("classes", [1, 3])
def test_offsets_undo_class_weights_unless_they_are_turned_off(classes, tmp_path):
    model = Classifier(classes)
    plain, x, y = fitted(model, rare(classes), class_offsets=False)
    fitted(model, rare(classes))[0].save(tmp_path / "gapa.pt")
    assert plain.recalibrate([(x[:500], y[:500])])(x)._offsets is None
    repaired = plain.recalibrate([(x[:2000], y[:2000])], class_offsets=True)
    truth = rare(classes)(x).softmax(1) if classes > 1 else rare(1)(x).sigmoid()
    for gapa in (gl.load(tmp_path / "gapa.pt", model), repaired):
        assert (gapa(x).probs - truth).abs().mean() < 0.02 and torch.equal(gapa(x).mean, model(x))
        assert Accuracy()(gapa(x), y) > Accuracy()(plain(x), y) + 0.1


@pytest.mark.filterwarnings("ignore:The prediction does no better")
@pytest.mark.parametrize("classes", [1, 3])
def test_100_rows_ask_for_offsets_after_class_weights_or_drift_and_not_otherwise(classes):
    model = Classifier(classes)
    right, x, _ = fitted(model, model, 100)
    assert torch.equal(right(x)._chosen, right(x).baseline._chosen)
    weighted, x, y = fitted(model, rare(classes), 100)
    rate = (y == max(1, classes - 1)).float().mean()
    for gapa in (weighted, right.recalibrate([(x[:100], y[:100])])):
        assert gapa(x).probs[:, -1].mean() == pytest.approx(float(rate), abs=0.05)


@pytest.mark.parametrize("classes", [1, 3])
def test_a_set_always_holds_the_most_probable_class(classes):
    model = Classifier(classes, lambda logits, x: 5 * logits)
    gapa, x, _ = fitted(model, model)
    probs = gapa(x).probs
    likeliest = probs.argmax(1, keepdim=True) if classes > 1 else (probs > 0.5).long()
    for by_class in (False, True):
        assert gapa(x).prediction_set(0.7, by_class=by_class).view(len(x), -1).gather(1, likeliest).all()


@pytest.mark.parametrize("classes", [1, 3])
def test_sets_by_class_cover_the_rare_class(classes):
    model = Classifier(classes, lambda logits, x: rare(classes)(x) + 1e-3 * logits)
    gapa, x, y = fitted(model, rare(classes), 8000)
    plain, each = (gapa(x).prediction_set(0.9, by_class=by).view(len(x), -1) for by in (False, True))
    y, last = y.flatten(), max(1, classes - 1)
    assert plain[y == last, last].float().mean() < 0.7
    shares = [float(each[y == k, k].float().mean()) for k in y.unique()]
    assert min(shares) > 0.84 and shares[-1] < 0.96


def test_a_class_with_too_few_reserved_rows_is_always_in_the_set():
    model = Classifier(3, lambda logits, x: rare(3)(x) + 1e-3 * logits)
    gapa, x, _ = fitted(model, rare(3), 200)
    with pytest.warns(gl.GAPAWarning, match="under 9 reserved rows are in every set of level 0.9: 2\\."):
        sets = gapa(x).prediction_set(0.9, by_class=True)
    assert sets[:, 2].all() and not sets[:, 0].all()
