"""Small random transformers with Hugging Face's interface, whose labels are drawn from their own output."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

import gapa_lightning as gl
from gapa_lightning.core.binning import binned
from gapa_lightning.methods.gapa import pooling, propagation
from gapa_lightning.metrics import NLL
from tests.support import mlp, neuron_variances, traced, trainer

WIDTH, LENGTH = 16, 12


class Transformer(nn.Module):
    def __init__(self, vocabulary=40, causal=True, cap=None):
        super().__init__()
        self.causal, self.cap = causal, cap
        self.embed, self.qkv = nn.Embedding(vocabulary, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary)
        self.head.weight.data *= 5

    def forward(self, input_ids, attention_mask=None, labels=None):
        h, length = self.embed(input_ids), input_ids.shape[1]
        allowed = torch.ones(length, length, dtype=torch.bool)
        allowed = allowed.tril() if self.causal else allowed
        if attention_mask is not None:
            allowed = allowed & attention_mask[:, None].bool() | torch.eye(length, dtype=torch.bool)
        query, key, value = self.qkv(h).chunk(3, -1)
        h = h + (query @ key.mT / 4).masked_fill(~allowed, -1e9).softmax(-1) @ value
        logits = self.head(self.norm(h + self.down(F.gelu(self.up(h)))))
        logits = logits if self.cap is None else logits.clamp(-self.cap, self.cap)
        if labels is None:
            return {"logits": logits}
        labels = F.pad(labels[:, 1:], (0, 1), value=-100) if self.causal else labels
        return {"loss": F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1)), "logits": logits}


@torch.no_grad()
def text(model, rows):
    """Drawn at a temperature of 2, which a calibration has to find."""
    tokens = torch.randint(model.head.out_features, (rows, 1))
    while tokens.shape[1] < LENGTH:
        tokens = torch.cat([tokens, torch.multinomial((model(tokens)["logits"][:, -1] / 2).softmax(1), 1)], 1)
    return tokens


def collated(tokens, form):
    mask = torch.ones_like(tokens)
    if "padded" in form:
        lengths = torch.randint(4, LENGTH + 1, (len(tokens), 1))
        mask = (torch.arange(LENGTH) < lengths).long()
        if "left" in form:
            order = (torch.arange(LENGTH) + lengths) % LENGTH
            tokens, mask = tokens.gather(1, order), mask.gather(1, order)
        tokens = tokens * mask
    labels = tokens.clone() if "unmasked" in form else tokens.masked_fill(mask == 0, -100)
    if "prompt" in form:
        labels[:, :3] = -100
    if "shifted" in form:
        labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def data(model, form, count=4):
    return [collated(text(model, 40), form) for _ in range(count)]


def assert_near_the_truth(gapa, model):
    tokens = text(model, 100)
    following = F.pad(tokens[:, 1:], (0, 1), value=-100)
    truth = F.cross_entropy(model(tokens)["logits"].mT / 2, following)
    assert NLL()(gapa(input_ids=tokens), following) == pytest.approx(truth.item(), abs=0.02)


FORMS = [
    "plain",
    "shifted",
    "prompt",
    "padded right",
    "padded left",
    "padded right unmasked",
    "padded left shifted",
]


@pytest.mark.parametrize(("form", "vocabulary"), [*((form, 40) for form in FORMS), ("padded left", 1500)])
def test_each_form_of_batch_is_lined_up_with_the_output(form, vocabulary):
    model = Transformer(vocabulary)
    assert_near_the_truth(gl.fit(model, data(model, form), data(model, form)), model)


def own_loss(model, batch):
    return model(**batch)["loss"]


def shifted_in_step(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"])["logits"]
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


def cut_in_step(model, batch):
    tokens, mask = batch["input_ids"], batch["attention_mask"][:, 1:].flatten()
    log_probs = model(tokens[:, :-1])["logits"].log_softmax(-1).flatten(0, 1)
    return (F.nll_loss(log_probs, tokens[:, 1:].flatten(), reduction="none") * mask).sum() / mask.sum()


class Module(LightningModule):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=40)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


@pytest.mark.parametrize(
    ("loss", "form", "vocabulary"),
    [
        (own_loss, "padded right", 40),
        (own_loss, "shifted", 40),
        (shifted_in_step, "padded left", 40),
        (shifted_in_step, "padded left", 1500),
        (cut_in_step, "padded right", 40),
    ],
)
def test_a_modules_own_step_is_followed(loss, form, vocabulary, tmp_path):
    model, callback = Transformer(vocabulary), gl.GAPACallback()
    loaders = (torch.utils.data.DataLoader(data(model, form), batch_size=None) for _ in range(2))
    trainer(max_epochs=1, default_root_dir=tmp_path, callbacks=[callback]).fit(Module(model, loss), *loaders)
    assert_near_the_truth(callback.gapa, model)


@pytest.mark.parametrize("masked", [0.3, 0])
def test_a_masked_models_labels_stay_in_place(masked):
    model = Transformer(causal=False)
    model.head.weight.data = model.embed.weight.data / 2

    def batch():
        tokens = torch.randint(1, 40, (60, LENGTH))
        if not masked:
            return {"input_ids": tokens, "labels": tokens}
        hidden = torch.rand(tokens.shape) < masked
        tokens = tokens.masked_fill(hidden, 0)
        labels = torch.distributions.Categorical(logits=model(tokens)["logits"] / 2).sample()
        return {"input_ids": tokens, "labels": labels.masked_fill(~hidden, -100)}

    gapa, new = gl.fit(model, [batch()], [batch() for _ in range(4)]), batch()
    truth = F.cross_entropy(model(new["input_ids"])["logits"].mT / (2 if masked else 1), new["labels"])
    assert NLL()(gapa(new["input_ids"]), new["labels"]) < truth + 0.05


def test_a_model_that_shifts_its_own_input_keeps_its_labels():
    class Delayed(Transformer):
        def forward(self, input_ids):
            return super().forward(F.pad(input_ids[:, :-1], (1, 0)))

    plain, model = Transformer(), Delayed()
    model.load_state_dict(plain.state_dict())
    batches = [{"input_ids": tokens, "labels": tokens} for tokens in (text(plain, 100) for _ in range(3))]
    gapa, tokens = gl.fit(model, batches[:1], batches[1:2]), batches[2]["labels"]
    assert NLL()(gapa(tokens), tokens) < F.cross_entropy(model(tokens)["logits"].mT / 2, tokens) + 0.05


@pytest.mark.parametrize(
    ("cap", "options"), [(None, {}), (4.0, {}), (None, {"method": "variational", "steps": 10})]
)
def test_later_tokens_and_padding_change_nothing_before_them(cap, options, tmp_path):
    model = Transformer(cap=cap)
    gl.fit(model, data(model, "padded left"), data(model, "padded left"), **options).save(
        tmp_path / "gapa.pt"
    )
    gapa, tokens = gl.load(tmp_path / "gapa.pt", model), text(model, 3)
    assert (gapa._fitted.posterior.plan.probes is None) == bool(cap)
    whole, start = gapa(tokens), gapa(tokens[:1, :5])
    padded = gapa(input_ids=F.pad(tokens, (4, 0)), attention_mask=F.pad(torch.ones_like(tokens), (4, 0)))
    for name in ("probs", "variance", "position_novelty"):
        expected = getattr(whole, name)
        close = {"rtol": 1e-3, "atol": 2e-3 if name == "position_novelty" else 1e-6}
        torch.testing.assert_close(getattr(start, name), expected[:1, :5], **close)
        torch.testing.assert_close(getattr(padded, name)[:, 4:], expected, **close)
    assert padded.position_novelty[:, :4].isnan().all()
    torch.testing.assert_close(padded.distance, whole.distance, rtol=1e-3, atol=0)


def test_position_novelty_finds_an_unseen_token_and_an_odd_pixel():
    model = Transformer(causal=False)
    model.embed.weight.data[0] *= 8
    batches = [{"input_ids": t, "labels": t} for t in torch.randint(1, 40, (2, 100, LENGTH))]
    gapa, tokens = gl.fit(model, batches[:1], batches[1:]), torch.randint(1, 40, (200, LENGTH))
    assert gapa(tokens).position_novelty.mean() == pytest.approx(0.5, abs=0.05)
    assert gapa(tokens).novelty.mean() == pytest.approx(0.5, abs=0.12)
    tokens[:, 7] = 0
    assert gapa(tokens).position_novelty[:, 7].min() > 0.99
    model, x = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 2, 1)), torch.randn(41, 3, 6, 5)
    y = model(x).detach() + 0.1 * torch.randn(41, 2, 6, 5)
    x[40, :, 2, 3] = 20
    prediction = gl.fit(model, [(x[:20], y[:20])], [(x[20:40], y[20:40])])(x[40:])
    assert prediction.position_novelty.shape == (1, 6, 5) and prediction.position_novelty[0, 2, 3] == 1
    assert prediction.std[0, :, 2, 3].min() > 3 * prediction.std.median()
    with pytest.raises(gl.GAPAError, match="position_novelty was not fitted"):
        _ = gl.RegressionPrediction(y, y, y).position_novelty


def test_the_mean_over_classes_is_that_of_the_dense_jacobian():
    model = Transformer().double()
    gapa, tokens = gl.fit(model, data(model, "plain", 1), data(model, "plain", 1)), text(model, 2)
    posterior, seen = gapa._fitted.posterior, traced(gapa, tokens)
    variance = neuron_variances(posterior.gps[0], seen.pre(posterior.plan.sites[0]))
    units = torch.eye(40).double()[:, None, None].expand(-1, 2, LENGTH, -1)
    exact = (
        sum((seen.pull_back(posterior.plan.sites, unit)[0].square() * variance).sum(-1) for unit in units)
        / 40
    )
    everything = pooling.head_probes(model.head.weight, WIDTH, 1)
    torch.testing.assert_close(
        pooling.pooled_variance(seen, posterior.plan, [variance], everything)[..., 0],
        exact,
        rtol=1e-4,
        atol=0,
    )
    assert (posterior.measure(seen).raw[..., 0] / exact).sqrt().sub(1).abs().median() < 0.15


def test_each_logits_variance_is_computed_only_when_it_is_read(monkeypatch):
    model, calls, sketch = Transformer(), [], propagation.sketched_variance
    gapa, batches = gl.fit(model, data(model, "plain", 1), data(model, "plain", 1)), data(model, "plain", 2)
    expected = gapa(batches[1]["input_ids"]).variance
    monkeypatch.setattr(propagation, "sketched_variance", lambda *args: calls.append(1) or sketch(*args))
    prediction = gapa.predict(batches)[40:].to("cpu")
    for read in (
        prediction.probs,
        prediction.baseline.probs,
        prediction.prediction_set(0.9),
        prediction.novelty,
    ):
        assert len(read) == 40
    assert not calls
    batches[1]["input_ids"].zero_()
    torch.testing.assert_close(pickle.loads(pickle.dumps(prediction)).variance, expected)
    assert prediction.epistemic.shape == prediction.mean.shape and len(calls) == 2


@pytest.mark.parametrize("temperature", [0.7, 1, 4])
def test_binned_logits_give_the_likelihood_at_any_temperature(temperature):
    logits, labels = 4 * torch.randn(50, 20_000), torch.randint(5, 20_000, (50, 1))
    logits[:, :5] = -math.inf
    means, log_counts = binned(logits, labels)
    expected = (logits / temperature).log_softmax(1).gather(1, labels)[:, 0]
    torch.testing.assert_close(
        (means / temperature + log_counts).log_softmax(1)[:, 0], expected, rtol=0, atol=2e-3
    )


def test_a_poor_sketch_draws_a_warning(monkeypatch, recwarn):
    model, x = mlp(outputs=40, width=16), torch.randn(200, 3)
    y = model(x).detach() + 0.01 * torch.randn(200, 40)
    gl.fit(model, [(x[:100], y[:100])], [(x[100:], y[100:])], noise="gaussian")
    assert not [warning for warning in recwarn if "sketch" in str(warning.message)]
    monkeypatch.setattr(propagation, "PROBES", 1)
    with pytest.warns(gl.GAPAWarning, match="sketch is off by a median of [3-9]"):
        gl.fit(model, [(x[:100], y[:100])], [(x[100:], y[100:])], noise="gaussian")


def test_one_answer_token_in_batches_of_one_is_still_shifted():
    model = Transformer()
    batches = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(LENGTH) != 9, -100)}
        for row in text(model, 400).split(1)
    ]
    gapa, tokens = gl.fit(model, batches[:20], batches[20:], stored_vectors=20), text(model, 200)
    truth = F.cross_entropy(model(tokens)["logits"][:, :-1].mT / 2, tokens[:, 1:])
    assert NLL()(gapa(tokens[:, :-1]), tokens[:, 1:]) < truth + 0.05


def test_a_variance_that_was_put_off_outlives_a_reused_index_and_a_cast():
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1100))
    x, y, index = torch.randn(60, 3), torch.randint(1100, (60,)), torch.tensor([0, 1])
    gapa = gl.fit(model, [(x[:20], y[:20])], [(x[20:], y[20:])])
    expected, chosen = gapa(x).variance[:2], gapa(x)[index]
    index += 2
    gapa.double()
    torch.testing.assert_close(chosen.variance.float(), expected, rtol=1e-3, atol=0)


def test_a_prediction_does_not_keep_inputs_that_outweigh_it():
    model = nn.Sequential(nn.Linear(2000, 4), nn.Tanh(), nn.Linear(4, 1100))
    x, y = torch.randn(60, 2000), torch.randint(1100, (60,))
    assert torch.is_tensor(vars(gl.fit(model, [(x[:20], y[:20])], [(x[20:], y[20:])])(x))["variance"])
