import pytest
import scipy.optimize
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.functional.classification import multiclass_calibration_error

import gapa_lightning as gl
from gapa_lightning.core.conformal import is_reserved
from gapa_lightning.metrics import ECE, NLL, Accuracy, Brier, UnfamiliarAUROC
from tests.support import Regressor, loader, mlp, trainer

KINDS = {"classes": 4, "one logit": 1, "labels": 3}


def problem(kind, rows=1500):
    """A network three times too confident, and three splits of its data."""
    model = mlp(outputs=KINDS[kind], activation=nn.ReLU).requires_grad_(False)
    x = torch.randn(3 * rows, 3)
    model[4].weight *= 6 / model(x).std(0)[:, None]
    model[4].bias -= model(x).mean(0)
    law = torch.distributions.Categorical if kind == "classes" else torch.distributions.Bernoulli
    y = law(logits=model(x) / 3).sample().long().squeeze(-1)
    return model, list(zip(x.split(rows), y.split(rows), strict=True))


def fitted(model, splits, **options):
    return gl.fit(model, *(loader(*split, batch_size=500) for split in splits[:2]), **options)


@pytest.mark.parametrize("method", ["free", "variational"])
@pytest.mark.parametrize("kind", KINDS)
def test_probabilities_are_calibrated_keep_the_class_and_soften_far_away(kind, method, few_steps):
    model, splits = problem(kind)
    gapa, (x, y) = fitted(model, splits, method=method), splits[2]
    prediction, far = gapa(x), gapa(30 * x)
    truth = model(x) / 3
    best = (
        F.cross_entropy(truth, y)
        if kind == "classes"
        else F.binary_cross_entropy_with_logits(truth, y.view_as(truth).float())
    )
    assert NLL()(prediction, y) == pytest.approx(float(best), abs=0.015)
    assert torch.equal(prediction.mean, model(x))
    for p in (prediction, far):
        assert torch.equal(
            *((p.probs.argmax(1), p.mean.argmax(1)) if kind == "classes" else (p.probs > 0.5, p.mean > 0))
        )
    assert far.entropy.mean() > 2 * far.baseline.entropy.mean()
    mask = prediction.prediction_set(0.9)
    held = mask.gather(-1, y.view(*mask.shape[:-1], 1))
    assert held.float().mean() == pytest.approx(0.9, abs=0.04)


def test_the_baseline_is_temperature_scaling():
    model, splits = problem("classes")
    x, y = (part[~is_reserved(torch.arange(1500))] for part in splits[1])
    best = scipy.optimize.minimize_scalar(
        lambda t: float(F.cross_entropy(model(x).double() / t, y)), bounds=(0.1, 20)
    )
    torch.testing.assert_close(
        fitted(model, splits)(x).baseline.probs, (model(x) / best.x).softmax(1), rtol=0, atol=3e-3
    )


def test_validation_rows_that_are_all_right_do_not_make_it_certain():
    model, splits = problem("classes", rows=60)
    x = splits[2][0]
    probs = fitted(model, [(x, model(x).argmax(1)) for x, _ in splits])(x).probs
    assert probs.amax(1).mean() < 0.995


def test_the_metrics_match_torch_and_torchmetrics():
    model, splits = problem("classes")
    gapa, (x, y) = fitted(model, splits), splits[2]
    prediction, far = gapa(x), gapa(x[:200] + 1)
    probs = prediction.probs
    assert NLL()(prediction, y) == pytest.approx(float(F.nll_loss(probs.log(), y)))
    assert Accuracy()(prediction, y) == pytest.approx(float((probs.argmax(1) == y).float().mean()))
    assert Brier()(prediction, y) == pytest.approx(float((probs - F.one_hot(y)).square().sum(1).mean()))
    assert ECE()(prediction, y) == pytest.approx(float(multiclass_calibration_error(probs, y, 4)), abs=1e-5)
    torch.testing.assert_close(prediction.entropy, torch.distributions.Categorical(probs).entropy())
    for score in ("novelty", "entropy"):
        metric = UnfamiliarAUROC(score)
        metric.update(prediction, unfamiliar=False)
        metric.update(far, unfamiliar=True)
        wins = (getattr(far, score)[:, None] - getattr(prediction, score)).sign().mean()
        assert metric.compute() == pytest.approx(float(wins + 1) / 2, abs=1e-4)


def test_binary_metrics_match_their_definitions():
    model, splits = problem("labels")
    x, y = splits[2]
    prediction = fitted(model, splits)(x)
    assert NLL()(prediction, y) == pytest.approx(float(F.binary_cross_entropy(prediction.probs, y.float())))
    assert Brier()(prediction, y) == pytest.approx(float((prediction.probs - y).square().mean()))
    assert Accuracy()(prediction, y) == pytest.approx(float(((model(x) > 0) == y).float().mean()))


@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("classes", nn.Softmax(1)),
        ("classes", nn.LogSoftmax(1)),
        ("classes", nn.Sigmoid()),
        ("one logit", nn.Sigmoid()),
        ("labels", nn.LogSigmoid()),
    ],
    ids=str,
)
def test_a_network_that_ends_in_probabilities_is_calibrated_on_the_logits_behind_them(kind, ending):
    model, splits = problem(kind, rows=200)
    model.double()
    splits = [(x.double(), y) for x, y in splits]
    (x, y), whole = splits[2], nn.Sequential(model, ending)
    prediction, expected = fitted(whole, splits)(x), fitted(model, splits)(x)
    assert torch.equal(prediction.mean, whole(x))
    assert Accuracy()(prediction, y) == Accuracy()(expected, y)
    torch.testing.assert_close(prediction.baseline.probs, expected.baseline.probs, rtol=0, atol=1e-4)
    # A softmax takes from each logit's variance what all of them share.
    tolerance = 0.1 if "Softmax" in str(ending) else 1e-3
    torch.testing.assert_close(prediction.probs, expected.probs, rtol=0, atol=tolerance)


def test_probabilities_that_cannot_be_turned_back_are_refused():
    model, splits = problem("one logit", rows=200)
    percent = nn.Sequential(model, nn.Sigmoid())
    percent.register_forward_hook(lambda _, __, output: 100 * output)
    with pytest.raises(gl.GAPAError, match="returns probabilities"):
        fitted(percent, splits)


def test_doubtful_targets_ask_for_the_task_and_wrong_labels_are_named():
    model, splits = problem("classes", rows=200)
    x = splits[2][0]
    one_hot = [(x, F.one_hot(y, 4)) for x, y in splits]
    with pytest.raises(gl.GAPAError, match="task is ambiguous"):
        fitted(model, one_hot)
    assert torch.equal(fitted(model, one_hot, task="classification")(x).probs, fitted(model, splits)(x).probs)
    with pytest.raises(gl.GAPAError, match="label 4, but the model has 4 classes"):
        fitted(model, [(x, y + 1) for x, y in splits])
    model, splits = problem("one logit", rows=200)
    floats = [(x, y.float()) for x, y in splits]
    with pytest.raises(gl.GAPAError, match="task is ambiguous"):
        fitted(model, floats)
    assert torch.equal(fitted(model, floats, task="binary")(x).probs, fitted(model, splits)(x).probs)
    with pytest.raises(gl.GAPAError, match="label -1"):
        fitted(model, [(x, 2 * y - 1) for x, y in splits], task="binary")


def test_the_callback_logs_a_classifiers_metrics():
    class Classifier(Regressor):
        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

    model, splits = problem("classes", rows=200)
    module, callback = Classifier(model.requires_grad_()), gl.GAPACallback()
    run = trainer(callbacks=[callback])
    run.fit(module, loader(*splits[0]), loader(*splits[1]))
    scores, (x, y) = run.test(module, loader(*splits[2]), verbose=False)[0], splits[2]
    for name, metric in {"accuracy": Accuracy, "nll": NLL, "brier": Brier, "ece": ECE}.items():
        assert scores[f"test_gapa_{name}"] == pytest.approx(float(metric()(callback.gapa(x), y)), abs=1e-6)
