"""Unmodified Hugging Face models and a per-pixel network, with default options. Needs `transformers`.

python -m benchmarks.real_models

No data set is downloaded. The inputs are generated, and labelled by sampling from each model's own
probabilities, so this measures cost and consistency, not calibration.
"""

import itertools
import random

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

import gapa_lightning as gl
from benchmarks.timing import relative_times
from gapa_lightning.core.rows import Inputs
from gapa_lightning.methods.gapa.plan import trace
from gapa_lightning.methods.gapa.sketch_check import sketch_error
from gapa_lightning.observe.tracing.borrowing import borrowed
from gapa_lightning.observe.tracing.outputs import select_output


@torch.no_grad()
def logits(model, inputs):
    return select_output(model(**inputs), None)


def labelled(model, inputs):
    labels = torch.distributions.Categorical(logits=logits(model, inputs).movedim(1, -1)).sample()
    return {**inputs, "labels": labels}


def error_of_sketch(gapa, inputs):
    posterior = gapa._fitted.posterior
    with borrowed(gapa.model) as names:
        return sketch_error(posterior, trace(gapa._network, names, posterior.plan, Inputs((), inputs)), 24)


def report(name, model, make, batches, alone):
    """`make()` gives a batch of inputs, and `alone(batch)` its first example without padding."""
    train, val = ([labelled(model.eval(), make()) for _ in range(count)] for count in batches)
    gapa, inputs = gl.fit(model, train, val), make()
    prediction, single = gapa(**inputs), gapa(**alone(inputs))
    passes, seconds = relative_times(
        {"": lambda: logits(model, inputs), "gapa": lambda: gapa(**inputs).probs}, 5
    )
    plan = gapa._fitted.posterior.plan
    print(f"\n{name}: {len(plan.sites)} sites, variance of shape {tuple(prediction.variance.shape)}")
    print(f"  mean equal bit for bit: {torch.equal(prediction.mean, logits(model, inputs))}")
    change = (single.variance / prediction.variance[:1] - 1).abs().max()
    print(f"  variance alone against in its batch: {change:.1e}")
    print(f"  {passes['gapa']:.2f} forward passes of {seconds * 1000:.0f} ms")
    if plan.layout.wide:
        print(f"  median error in standard deviation: {error_of_sketch(gapa, inputs):.1%}", flush=True)


def images(rows, size):
    """Smooth random fields with detail at several scales."""
    fields = [torch.randn(rows, 3, side, side) for side in (3, 9, 28)]
    return sum(F.interpolate(field, size=size, mode="bilinear") for field in fields) / 1.5


class SmallUNet(nn.Module):
    def __init__(self, classes=21):
        super().__init__()

        def block(inputs, outputs):
            convolutions = [nn.Conv2d(size, outputs, 3, padding=1) for size in (inputs, outputs)]
            return nn.Sequential(convolutions[0], nn.ReLU(), convolutions[1], nn.ReLU())

        self.down, self.middle, self.up = block(3, 32), block(32, 64), block(96, 32)
        self.head = nn.Conv2d(32, classes, 1)

    def forward(self, pixel_values):
        fine = self.down(pixel_values)
        coarse = F.interpolate(self.middle(F.max_pool2d(fine, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([fine, coarse], 1)))


def main():
    torch.manual_seed(0)
    random.seed(0)
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)
    clauses = [
        f"the {thing} was {manner} {quality}"
        for thing, manner, quality in itertools.product(
            ["film", "acting", "plot", "ending", "music"],
            ["very", "not", "rather", "at times"],
            ["good", "dull", "long", "moving", "odd"],
        )
    ]

    def reviews():
        texts = [", but ".join(random.sample(clauses, 1 + row % 3)) for row in range(16)]
        return dict(tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False))

    def unpadded(inputs):
        return {key: value[:1, : int(inputs["attention_mask"][0].sum())] for key, value in inputs.items()}

    def first(inputs):
        return {key: value[:1] for key, value in inputs.items()}

    report(name, AutoModelForSequenceClassification.from_pretrained(name), reviews, (6, 6), unpadded)
    name = "microsoft/resnet-50"
    resnet = AutoModelForImageClassification.from_pretrained(name)
    report(name, resnet, lambda: {"pixel_values": images(8, 224)}, (3, 3), first)
    report("U-Net, 21 classes", SmallUNet(), lambda: {"pixel_values": images(4, 96)}, (4, 4), first)


if __name__ == "__main__":
    main()
