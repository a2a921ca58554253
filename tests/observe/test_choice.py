"""Steps that cannot be followed, what the user says instead, and the checks of the result."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gapa_lightning as gl
from gapa_lightning.metrics import NLL
from tests.support import Regressor, assert_same_prediction, loader, loaders, mlp, trainer

pytestmark = pytest.mark.filterwarnings("error::gapa_lightning.GAPAWarning")
X = torch.linspace(-2, 2, 30).reshape(10, 3)


def explained(net, rows=256):
    """Rows that the network predicts well."""
    x = torch.randn(rows, 3)
    y = net(x).detach()
    return x, y + 0.2 * y.std() * torch.randn_like(y)


class Stepping(Regressor):
    def __init__(self, loss, net=None):
        super().__init__(net, lr=0)
        self.loss, self.head = loss, nn.Linear(4, 2)

    def training_step(self, batch):
        return self.loss(self, *batch)


def test_a_trained_head_stops_the_run_before_training_with_lambdas_that_work():
    module = Stepping(lambda m, x, y: F.cross_entropy(m.head(m(x)), y), mlp(outputs=4))
    x = torch.randn(600, 3)
    module.head.bias.data -= module.head(module(x)).mean(0).detach()
    y = module.head(module(x)).argmax(1)
    data, run = (loader(x[:300], y[:300]), loader(x[300:], y[300:])), trainer(callbacks=[gl.GAPACallback()])
    with pytest.raises(gl.GAPAError, match=r"trained head(.|\n)*then cross_entropy") as caught:
        run.fit(module, *data)
    assert run.global_step == 0
    options = eval(f"dict({str(caught.value)[str(caught.value).index('predict=') :]})")
    trainer(callbacks=[callback := gl.GAPACallback(**options)]).fit(module, *data)
    expected = gl.fit(nn.Sequential(module.net, module.head), *data)(x).probs
    torch.testing.assert_close(callback.gapa((x,)).probs, expected)
    torch.testing.assert_close(callback.gapa.predict(loader(x)).probs, expected)
    with pytest.raises(gl.GAPAError, match=re.escape("gl.load(path, model, predict=...)")):
        gl.load(callback.path, module)
    torch.testing.assert_close(gl.load(callback.path, module, **options)((x,)).probs, expected)


PROVED = {
    "auxiliary loss": lambda m, x, y: F.mse_loss(m(x), y) + F.mse_loss(m.net[0](x)[:, :3], x),
    "loss in logarithms": lambda m, x, y: F.mse_loss((m(x) + 9).log(), (y + 9).log()),
    "clamp at the lowest target": lambda m, x, y: F.mse_loss(m(x).clamp(min=y.min()), y),
    "clamp inside the targets": lambda m, x, y: F.mse_loss(
        m(x).clamp(*y.quantile(torch.tensor([0.1, 0.9]))), y
    ),
    "two views": lambda m, x, y: F.mse_loss(m(x.flip(1)), y) + F.mse_loss(m(x), y),
    "two targets": lambda m, x, y: F.mse_loss(m(x), x[:, :1]) + F.mse_loss(m(x), y),
    "running sum": lambda m, x, y: F.mse_loss(m(x).cumsum(0), y.cumsum(0)),
    "dead zone": lambda m, x, y: ((m(x) - y).abs() - 0.002).relu().mean(),
    "penalty on the output": lambda m, x, y: F.l1_loss(m(x), y) + 0.1 * m(x).square().mean(),
    "half precision": lambda m, x, y: (m(x).detach().bfloat16() - y).square().mean(),
}


@pytest.mark.parametrize("name", PROVED)
def test_a_loss_that_is_lowest_at_the_batchs_target_gives_the_plain_result(name):
    module = Stepping(PROVED[name])
    data = [loader(*explained(module)) for _ in range(2)]
    assert_same_prediction(gl.fit(module, *data)(X), gl.fit(module.net, *data)(X))


@pytest.mark.parametrize(
    ("link", "loss"), [(torch.sinh, F.mse_loss), (torch.sigmoid, F.l1_loss), (F.softplus, F.mse_loss)]
)
def test_a_link_in_the_step_gives_what_the_same_link_in_forward_does(link, loss):
    module = Stepping(lambda m, x, y: loss(link(m(x)), y))
    data = [loader(x, link(y)) for x, y in (explained(module) for _ in range(2))]
    whole, options = nn.Sequential(module.net), {"noise": "gaussian", "layers": "first"}
    whole.forward = lambda x: link(module.net(x))
    assert_same_prediction(gl.fit(module, *data, **options)(X), gl.fit(whole, *data, **options)(X))


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_a_mask_that_first_appears_in_a_late_batch_is_seen(task):
    def loss(m, x, y):
        compare, known = F.mse_loss if task == "regression" else F.cross_entropy, (y != -2).flatten()
        return compare(m(x), y) if known.all() else compare(m(x)[known], y[known])

    module = Stepping(loss, mlp(outputs=1 if task == "regression" else 3))
    module.net[4].bias.data -= module(torch.randn(500, 3)).mean(0).detach()
    (x, y), late = explained(module, 900), torch.arange(900) % 7 == 0
    y, late[:600] = y if task == "regression" else y.argmax(1), False
    gaps, marked = y.clone(), y.clone()
    gaps[late], marked[late] = -2, torch.nan if task == "regression" else -100
    run = trainer(callbacks=[callback := gl.GAPACallback()], max_epochs=1)
    run.fit(module, loader(x[:200], y[:200]), loader(x[200:], gaps[200:]))
    expected = gl.fit(module.net, loader(x[:200], y[:200]), loader(x[200:], marked[200:]))
    assert_same_prediction(callback.gapa(X), expected(X))
    # The test step has no loss, and the batch's form is no longer trusted.
    (scores,) = run.test(module, loader(x[600:], gaps[600:]), verbose=False)
    assert scores["test_gapa_nll"] == pytest.approx(float(NLL()(expected(x[600:]), marked[600:])), abs=1e-4)


def cox(m, x, y):
    risk = m(x)[y[:, 0].argsort(descending=True), 0]
    return -(risk - risk.logcumsumexp(0)).mean()


REFUSED = {
    "censored": lambda m, x, y: (y - m(x)).where(x[:, :1] < 0.5, (y - m(x)).relu()).square().mean(),
    "censored in a term of its own": lambda m, x, y: (
        F.mse_loss(m(x)[::2], y[::2]) + (y - m(x))[1::2].relu().mean()
    ),
    "ranking": cox,
    "average of two views": lambda m, x, y: F.mse_loss((m(x) + m(x.flip(1))) / 2, y),
    "sum with another network": lambda m, x, y: F.mse_loss(m(x) + m.head(m.net[0](x)[:, :4])[:, :1], y),
    "two other targets": lambda m, x, y: F.mse_loss(m(x), 2 * y) + F.mse_loss(m(x), x[:, :1]),
    "no target": lambda m, x, y: m(x).square().mean(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_proved_is_refused_before_training_however_well_the_form_would_predict(name):
    module, run = Stepping(REFUSED[name]), trainer(callbacks=[gl.GAPACallback()])
    data = [loader(*explained(module)) for _ in range(2)]
    with pytest.raises(gl.GAPAError, match="validation_step cannot be followed") as caught:
        run.fit(module, *data)
    assert run.global_step == 0
    advice = re.findall(r"\n    (.*)", str(caught.value))
    assert bool(advice) == (name in ("average of two views", "sum with another network"))
    for code in advice:
        gapa = gl.fit(module, *data, **eval(f"dict({code})"))
        assert_same_prediction(gapa(X), gl.fit(module.net, *data)(X))


def test_a_step_that_needs_the_real_trainer_is_refused_with_its_error():
    module = Stepping(lambda m, x, y: F.mse_loss(m(x), y / m.trainer.datamodule.scale))
    with pytest.raises(gl.GAPAError, match=r"fails with AttributeError.*scale"):
        gl.fit(module, *loaders(mlp()))


def test_a_training_step_that_picks_rows_does_not_speak_for_a_validation_step_without_a_loss():
    module = Stepping(lambda m, x, y: F.mse_loss(m(x)[x[:, 0] > 0], y[x[:, 0] > 0]))
    module.validation_step = lambda batch, batch_idx: module(batch[0])
    with pytest.raises(gl.GAPAError, match="picks rows"):
        gl.fit(module, *loaders(mlp()))


def mixup(m, x, y):
    output = m(0.7 * x + 0.3 * x.roll(1, 0))
    return 0.3 * F.cross_entropy(output, y.roll(1)) + 0.7 * F.cross_entropy(output, y)


CLASS_LOSSES = {
    "mixup beside accuracy": mixup,
    "by hand": lambda m, x, y: -(m(x).exp() / m(x).exp().sum(1, True)).log().gather(1, y[:, None]).mean(),
    "weights and smoothing": lambda m, x, y: F.cross_entropy(
        m(x), y, torch.tensor([99, 1, 1.0]), label_smoothing=0.3
    ),
    "teacher": lambda m, x, y: F.cross_entropy(m(x), y) + F.cross_entropy(m(x), (9 * x).softmax(1)),
    "margin": lambda m, x, y: F.multi_margin_loss(m(x), y),
}


@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_any_loss_for_classes_gives_the_labels(name):
    class Scored(Stepping):
        def validation_step(self, batch, batch_idx):
            self.log("val_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    module = (Scored if name == "mixup beside accuracy" else Stepping)(CLASS_LOSSES[name], mlp(outputs=3))
    module.net[4].bias.data -= module(torch.randn(500, 3)).mean(0).detach()
    data = [loader(x, y.argmax(1)) for x, y in (explained(module) for _ in range(2))]
    torch.testing.assert_close(gl.fit(module, *data)(X).probs, gl.fit(module.net, *data)(X).probs)


def test_a_column_without_labels_in_the_first_batches_stays_part_of_the_prediction():
    module = Stepping(lambda m, x, y: F.mse_loss(m(x)[~y.isnan()], y[~y.isnan()]), mlp(outputs=2))
    x, y = explained(module, 900)
    y[:600, 1] = torch.nan
    assert gl.fit(module, loader(*explained(module)), loader(x, y))(X).std.shape == (10, 2)


def test_a_forward_for_deployment_is_still_what_is_called():
    class Deployed(Stepping):
        def forward(self, x):
            return self.net(x).exp()

    module = Deployed(lambda m, x, y: F.mse_loss(m.net(x), y.log()))
    data = [loader(*explained(module)) for _ in range(2)]
    assert_same_prediction(gl.fit(module, *data)(X), gl.fit(module, *data, unpack=lambda batch: batch)(X))


def test_target_alone_settles_the_targets_and_leaves_the_inputs_to_the_step():
    module = Stepping(lambda m, x, y: F.mse_loss(m(x / 64).exp(), y))
    parts = [explained(module) for _ in range(2)]
    gapa = gl.fit(module, *(loader(64 * x, y.exp()) for x, y in parts), target=lambda batch: batch[1].log())
    assert_same_prediction(gapa(X), gl.fit(module.net, *(loader(*part) for part in parts))(X), rtol=1e-3)


def test_a_quantile_head_without_a_median_gives_its_nearest_quantile():
    levels = torch.tensor([0.1, 0.8])
    module = Stepping(
        lambda m, x, y: (levels * (y - m(x))).maximum((levels - 1) * (y - m(x))).mean(), mlp(outputs=2)
    )
    data = [loader(x, y[:, 1:]) for x, y in (explained(module) for _ in range(2))]
    assert torch.equal(gl.fit(module, *data, noise="gaussian")(X).mean, module(X)[:, 1])


def test_each_output_is_calibrated_on_the_rows_that_have_its_label():
    module = Stepping(lambda m, x, y: (m(x) - y).square().nanmean(), mlp(outputs=2))
    x = torch.randn(9000, 3)
    y = module(x).detach() + torch.tensor([0.002, 0.02]) * (torch.empty(9000, 2).exponential_() - 1)
    gaps = y.masked_fill(torch.rand_like(y) < torch.tensor([0.1, 0.6]), torch.nan)
    prediction = gl.fit(module, loader(x[:500], gaps[:500]), loader(x[500:5000], gaps[500:5000]))(x[5000:])
    for conformal in (False, True):
        lower, upper = prediction.interval(0.9, conformal)
        covered = ((lower <= y[5000:]) & (y[5000:] <= upper)).float().mean(0)
        assert covered.tolist() == pytest.approx([0.9, 0.9], abs=0.03)
    assert prediction.std.median(0).values.tolist() == pytest.approx([0.002, 0.02], rel=0.15)
    gaps[:, 1] = torch.nan
    with pytest.raises(gl.GAPAError, match="Output 1, counting from 0, has 0 labelled"):
        gl.fit(module, loader(x[:500], gaps[:500]), loader(x[500:900], gaps[500:900]))


@pytest.mark.parametrize("method", ["free", "variational"])
@pytest.mark.parametrize("classes", [False, True])
def test_a_model_that_is_no_better_than_a_constant_draws_a_warning(method, classes, few_steps):
    net, x = mlp(outputs=3), torch.randn(600, 3)
    y = torch.randint(3, (600,)) if classes else torch.randn(600, 3)
    with pytest.warns(gl.GAPAWarning, match="no better than a constant"):
        gl.fit(net, loader(x[:200], y[:200]), loader(x[200:], y[200:]), method=method)


def test_a_classifier_for_a_rare_class_that_was_trained_with_weights_draws_none():
    net, x = mlp(), torch.randn(3000, 3)
    net[4].bias.data -= net(x).median().detach()
    y = (net(x) > 0) & (torch.rand(3000, 1) < 0.1)
    with warnings.catch_warnings(record=True) as caught:
        gl.fit(net, loader(x[:200], y[:200]), loader(x[200:], y[200:]), class_offsets=True)
    assert not caught


@pytest.mark.parametrize("method", ["free", "variational"])
def test_pooled_loaders_with_different_errors_are_refused_and_one_can_be_chosen(method, few_steps):
    net = mlp()
    train, val, (x, y) = loader(*explained(net)), loader(*explained(net)), explained(net)
    stress = loader(x, y + 0.6 * y.std() * torch.randn_like(y))
    gl.fit(net, train, [val, loader(x, y)], method=method)
    with pytest.raises(gl.GAPAError, match=r"loader 1 has.*loader 0 has.*calibrate_on=1"):
        gl.fit(net, train, [stress, val], method=method)
    gl.fit(net, train, [stress, val], calibrate_on=[0, 1])
    expected = gl.fit(net, train, val, method=method)(X)
    for choice in (0, "usual", ["usual"]):
        chosen = gl.fit(net, train, {"usual": val, "stress": stress}, method=method, calibrate_on=choice)
        assert_same_prediction(chosen(X), expected)
    with pytest.raises(gl.GAPAError, match="The validation loaders are 0, 1:"):
        gl.fit(net, train, [val, stress], method=method, calibrate_on=2)
