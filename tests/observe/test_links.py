"""Functions between the output and the loss, and what else a loss says: weights, classes and censoring."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn

import gapa_lightning as gl
from gapa_lightning.metrics import Coverage
from tests.support import Regressor, loader, mlp, trainer

QUICKLY = {"joint": False, "layers": "first"}


class Stepping(Regressor):
    def __init__(self, loss, outputs=1):
        super().__init__(mlp(outputs=outputs), lr=0)
        self.loss = loss
        self.net[-1].weight.data *= 3

    def training_step(self, batch):
        return self.loss(self(batch[0]), *batch[1:])


def fitted(module, *columns, **options):
    """On 100 and 500 rows."""
    parts = [
        loader(*(column[rows] for column in columns), batch_size=250)
        for rows in (slice(100), slice(100, 600))
    ]
    return gl.fit(module, *parts, **QUICKLY | options)


def rate(out):
    return F.softplus(out + 2)


# The loss, the prediction, and a way to draw targets around it.
LINKS = {
    "dollars": (
        lambda o, y: F.l1_loss((o + 9).expm1(), y),
        lambda o: (o + 9).expm1(),
        lambda mean: mean * (0.3 * torch.randn_like(mean)).exp(),
    ),
    "torch's Poisson": (lambda o, y: F.poisson_nll_loss(o + 1, y), lambda o: (o + 1).exp(), torch.poisson),
    "Poisson by hand": (lambda o, y: (o.exp() - y * o).mean(), torch.exp, torch.poisson),
    "large counts": (lambda o, y: F.poisson_nll_loss(o + 4, y), lambda o: (o + 4).exp(), torch.poisson),
    "a rate": (lambda o, y: F.poisson_nll_loss(rate(o), y, log_input=False), rate, torch.poisson),
    "gamma": (
        lambda o, y: -D.Gamma(rate(o), (-o).exp()).log_prob(y).mean(),
        lambda o: rate(o) / (-o).exp(),
        lambda mean: D.Gamma(4, 4 / mean).sample(),
    ),
    "negative binomial": (
        lambda o, y: -D.NegativeBinomial(5.0, logits=o).log_prob(y).mean(),
        lambda o: 5 * o.exp(),
        torch.poisson,
    ),
}


@pytest.mark.parametrize("name", LINKS)
def test_the_prediction_is_in_the_targets_units_also_after_loading(name):
    loss, link, draw = LINKS[name]
    module, x = Stepping(loss), torch.randn(3000, 3)
    y = draw(mean := link(module(x).detach()))
    fitted(module, x, y).save("gapa.pt")
    prediction = gl.load("gapa.pt", module)(x)
    torch.testing.assert_close(prediction.mean, mean)
    lower, upper = prediction.interval(0.9)
    is_count = draw is torch.poisson
    assert 0.86 < ((lower <= y) & (y <= upper)).float().mean() < (0.99 if is_count else 0.94)
    assert all(torch.equal(end, end.round()) for end in (lower, upper)) == is_count


def test_a_target_that_the_step_transforms_leaves_the_output_as_it_is():
    module, x = Stepping(lambda o, y: F.mse_loss(o + 12, y.log1p())), torch.randn(600, 3)
    y = (module(x).detach() + 12 + 0.1 * torch.randn(600, 1)).exp()
    assert torch.equal(fitted(module, x, y, noise="gaussian")(x).mean, module(x))


def test_an_exposure_comes_from_the_batch():
    module = Stepping(lambda o, y, time: F.poisson_nll_loss(o + time.log(), y))
    x, time = torch.randn(600, 3), 1 + 9 * torch.rand(600, 1)
    y = torch.poisson(mean := module(x).detach().exp() * time)
    gapa = fitted(module, x, y, time, noise="gaussian")
    torch.testing.assert_close(gapa.predict(loader(x, 0 * y, time, batch_size=300)).mean, mean)
    torch.testing.assert_close(gapa(x, time).mean, mean)
    with pytest.raises(gl.GAPAError, match=r"needs batch\[2\]"):
        gapa(x)


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(outputs=2)

    def forward(self, past):
        scale = past.abs().mean(1, keepdim=True)
        centre, spread = self.net(past / scale).chunk(2, 1)
        return (3 + spread.exp(), centre, spread.exp()), torch.zeros_like(scale), scale


class Shifted(D.TransformedDistribution):
    @property
    def mean(self):
        return self.transforms[0](self.base_dist.mean)


def test_a_distribution_of_ones_own_that_a_step_builds_past_forward_gives_its_mean():
    class Forecaster(Regressor):
        def training_step(self, batch):
            parameters, shift, scale = self.net(batch[0])
            return (
                -Shifted(D.StudentT(*parameters), [D.AffineTransform(shift, scale)]).log_prob(batch[1]).mean()
            )

    module, x = Forecaster(Scaling()), 100 * torch.rand(600, 3)
    (_, centre, _), _, scale = module(x)
    y = (centre * scale).detach() + torch.randn(600, 1)
    prediction = fitted(module, x, y, noise="gaussian")(x[:7])
    torch.testing.assert_close(prediction.mean, (centre * scale)[:7])
    assert prediction.std.mean() == pytest.approx(1, rel=0.2)


def test_a_file_cannot_make_a_link_call_anything_else():
    module, x = Stepping(LINKS["dollars"][0]), torch.randn(600, 3)
    fitted(module, x, 1e4 * torch.rand(600, 1), noise="gaussian").save("gapa.pt")
    content = torch.load("gapa.pt")
    content["calibration"]["posterior"]["plan"]["call"]["link"]["steps"][-1] |= {
        "home": "torch",
        "name": "save",
    }
    torch.save(content, "gapa.pt")
    with pytest.raises(gl.GAPAError, match="never stores"):
        gl.load("gapa.pt", module)(x)


def normal_until(o, y, seen):
    law = D.Normal(o.exp(), 1.0)
    return -(seen * law.log_prob(y) + (1 - seen) * (1 - law.cdf(y) + 1e-6).log()).mean()


CENSORED = {
    "hinge": lambda o, y, seen: (seen * (y - o) ** 2 + (1 - seen) * (y - o).relu() ** 2).mean(),
    "mirrored hinge": lambda o, y, seen: (
        seen * (o - y) ** 2 + (1 - seen) * (o - y).clamp_max(0) ** 2
    ).mean(),
    "log-normal times": lambda o, y, seen: (
        seen * (y.log() - o) ** 2 / 2 - (1 - seen) * torch.special.log_ndtr(o - y.log())
    ).mean(),
    "distribution": normal_until,
    "Cox": lambda o, y, seen: -((o - o[y[:, 0].argsort(descending=True)].logcumsumexp(0)) * seen).mean(),
}


@pytest.mark.parametrize("name", CENSORED)
def test_censoring_and_ranking_are_refused_before_training(name):
    x, y, seen = torch.randn(200, 3), 2 * torch.rand(200, 1), (torch.rand(200, 1) < 0.6).float()
    run = trainer(callbacks=[gl.GAPACallback()])
    with pytest.raises(gl.GAPAError, match="censored targets and for rankings"):
        run.fit(Stepping(CENSORED[name]), *(loader(x[n::2], y[n::2], seen[n::2]) for n in (0, 1)))
    assert run.global_step == 0


def surveyed(module, rows):
    """A tenth of the rows stands for half of the population, and is noisier."""
    x, rare = torch.randn(rows, 3), torch.rand(rows, 1) < 0.1
    return (
        x,
        module(x).detach() + torch.where(rare, 2.0, 0.5) * torch.randn(rows, 1),
        torch.where(rare, 9.0, 1.0),
    )


def weighted_loss(o, y, w):
    return (w * (o - y) ** 2).sum() / w.sum()


@pytest.mark.parametrize(
    ("loss", "option", "weighted"),
    [
        (weighted_loss, None, True),
        (weighted_loss, False, False),
        (lambda o, y, w: F.mse_loss(o, y), lambda batch: batch[2], True),
        (lambda o, y, w: F.l1_loss(o * w, y * w), None, False),
        (lambda o, y, w: ((o - y) ** 2 * (1 + y.abs())).mean(), None, False),
    ],
    ids=["read", "turned off", "given", "a scale", "from the target"],
)
def test_weights_of_rows_weight_the_calibration(loss, option, weighted):
    module = Stepping(loss)
    x, y, w = surveyed(module, 4000)
    data = loader(*surveyed(module, 100)), loader(x, y, w, batch_size=1000)
    prediction = gl.fit(module, *data, row_weights=option, noise="gaussian", **QUICKLY)(x)
    variance = (w * (y - prediction.mean) ** 2).sum() / w.sum() if weighted else (y - prediction.mean).var()
    assert prediction.variance.mean() == pytest.approx(float(variance), rel=0.2)


def test_the_test_scores_are_weighted_too():
    module, callback = Stepping(weighted_loss), gl.GAPACallback(**QUICKLY)
    train, val, test = (surveyed(module, rows) for rows in (100, 2000, 4000))
    run = trainer(callbacks=[callback], max_epochs=1)
    run.fit(module, loader(*train), loader(*val, batch_size=1000))
    (scores,) = run.test(module, loader(*test, batch_size=2000), verbose=False)
    (lower, upper), (x, y, w) = callback.gapa(test[0]).interval(0.9), test
    expected = float((((lower <= y) & (y <= upper)) * w).sum() / w.sum())
    assert scores["test_gapa_coverage90"] == pytest.approx(expected, abs=1e-3) and 0.86 < expected < 0.94
    assert Coverage()(callback.gapa(x), y) > 0.95


def test_two_heads_are_sliced_from_one_tensor():
    module = Stepping(lambda o, y, c: F.mse_loss(o[:, 0], y) + F.cross_entropy(o[:, 1:], c), outputs=4)
    x = torch.randn(600, 3)
    out = module(x).detach()
    columns = x, out[:, 0] + 0.1 * torch.randn(600), D.Categorical(logits=out[:, 1:]).sample()
    callbacks = [gl.GAPACallback(output=output, noise="gaussian") for output in (0, slice(1, None))]
    run = trainer(callbacks=callbacks, max_epochs=1)
    run.fit(module, *(loader(*(column[n::2] for column in columns), batch_size=150) for n in (0, 1)))
    checkpoint = run.checkpoint_callback.best_model_path
    assert gl.load(checkpoint, module, output=0)(x).std.mean() == pytest.approx(0.1, rel=0.2)
    assert gl.load(checkpoint, module, output=slice(1, None))(x).probs.shape == (600, 3)


def test_a_training_loader_needs_no_targets():
    net, x = nn.Sequential(mlp()), torch.randn(400, 3)
    y = net(x).detach() + 0.1 * torch.randn(400, 1)
    labelled, bare = (
        gl.fit(net, loader(*columns), loader(x[200:], y[200:]), noise="gaussian")
        for columns in ((x[:200], y[:200]), (x[:200],))
    )
    torch.testing.assert_close(bare(x).epistemic, labelled(x).epistemic)


def test_a_mask_of_zeros_is_not_taken_for_targets_on_a_floor():
    module = Stepping(lambda o, y: (o - y).abs().masked_fill(torch.zeros_like(y, dtype=torch.bool), 0).mean())
    module.net.append(nn.ReLU())
    module.net[-2].bias.data += 9
    x = torch.randn(600, 3)
    prediction = fitted(module, x, module(x).detach() + 0.1 * torch.randn(600, 1), noise="gaussian")(x)
    assert prediction.std.mean() == pytest.approx(0.1, rel=0.2)


def test_calls_at_points_of_the_steps_own_are_no_rows():
    class Physical(Regressor):
        def training_step(self, batch):
            points = torch.rand(32, 3, requires_grad=True)
            (slope,) = torch.autograd.grad((value := self(points)).sum(), points, create_graph=True)
            return F.mse_loss(slope[:, :1] + value, 0 * points[:, :1]) + super().training_step(batch)

    module, x = Physical(), torch.randn(600, 3)
    prediction = fitted(module, x, module(x).detach() + 0.1 * torch.randn(600, 1), noise="gaussian")(x)
    assert prediction.std.mean() == pytest.approx(0.1, rel=0.2)


def test_two_heads_in_one_tensor_are_named_in_the_advice():
    module = Stepping(lambda o, y, c: F.mse_loss(o[:, 0], y) + F.cross_entropy(o[:, 1:], c), outputs=4)
    module.forward = lambda x: torch.cat([(out := module.net(x))[:, :1], out[:, 1:]], 1)
    with pytest.raises(gl.GAPAError, match=r"several outputs(.|\n)*output=\[\[-1, 1, 4\]\]"):
        fitted(module, torch.randn(600, 3), torch.randn(600), torch.randint(3, (600,)))


def test_a_named_quantile_head_gives_its_median():
    levels = torch.tensor([0.1, 0.5, 0.9])
    module = Stepping(lambda o, y: (levels * (y - o["q"])).maximum((levels - 1) * (y - o["q"])).mean(), 3)
    module.forward = lambda x: {"q": module.net(x), "attention": x}
    x = torch.randn(600, 3)
    y = module.net(x)[:, 1:2].detach() + 0.1 * torch.randn(600, 1)
    assert torch.equal(fitted(module, x, y, output="q", noise="gaussian")(x).mean, module.net(x)[:, 1])
