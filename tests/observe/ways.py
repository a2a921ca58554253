"""Ways to write a step. Each hides the same clean problem, `net(x)` against `y`, in batches of its own."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import MeanAbsoluteError
from torchmetrics.classification import MulticlassAccuracy

from tests.support import mlp


class Way(LightningModule):
    outputs, task = 1, "regression"

    def __init__(self):
        super().__init__()
        self.net = mlp(outputs=self.outputs)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=1)

    def test_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def batch(self, x, y):
        """The project's batch for clean rows."""
        return x, y

    def clean(self, x):
        """What the error bars are for."""
        return self.net(x)

    def arguments(self, x):
        return (x,)

    def labelled(self, x):
        return torch.ones(len(x), dtype=torch.bool)


class LogTarget(Way):
    def batch(self, x, y):
        return x, y.exp()

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1].log())


class ScaledInputs(Way):
    def batch(self, x, y):
        return 64 * x[..., None], y

    def loss(self, batch):
        return F.mse_loss(self(batch[0].flatten(1) / 64), batch[1])


class UnscaledInEval(Way):
    def forward(self, x):
        return self.net(x) if self.net.training else 10 * self.net(x) + 100

    def on_validation_model_eval(self):
        self.eval()
        self.net.train()

    def batch(self, x, y):
        return x, (y - 100) / 10

    def clean(self, x):
        return 10 * self.net(x) + 100

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])


class ScaledForEachRow(Way):
    def batch(self, x, y):
        scale = 1 + 5 * x[:, :1].abs()
        return {"x": x, "scale": scale, "sales": scale * y + 3}

    def loss(self, batch):
        return (self(batch["x"]) * batch["scale"] + 3 - batch["sales"]).abs().mean()


class ChangeFromLastValue(Way):
    def batch(self, x, y):
        return x, 7 * x[:, 1:2], y + 7 * x[:, 1:2]

    def loss(self, batch):
        x, last, following = batch
        return F.l1_loss(last + self(x), following)


class SentinelMask(Way):
    def labelled(self, x):
        return x[:, 2] < 0.5

    def batch(self, x, y):
        return x, y.masked_fill(~self.labelled(x)[:, None], -999)

    def loss(self, batch):
        error, known = (self(batch[0]) - batch[1]).abs(), batch[1] != -999
        return (torch.where(error < 1, 0.5 * error**2, error - 0.5) * known).sum() / known.sum()


class SelectedByMask(SentinelMask):
    def batch(self, x, y):
        return x, y.masked_fill(~self.labelled(x)[:, None], torch.nan)

    def loss(self, batch):
        known = ~batch[1].isnan()
        return F.mse_loss(self(batch[0])[known], batch[1][known])


class MeanAndVarianceInADict(Way):
    outputs = 2

    def forward(self, x):
        return dict(zip(("log_variance", "mu"), self.net(x).chunk(2, 1), strict=True))

    def clean(self, x):
        return self.net(x)[:, 1:]

    def loss(self, batch):
        out = self(batch[0])
        return (out["log_variance"] + (batch[1] - out["mu"]) ** 2 / out["log_variance"].exp()).mean()


class Distribution(Way):
    outputs = 2

    def clean(self, x):
        return self.net(x)[:, 0]

    def loss(self, batch):
        mean, raw = self(batch[0]).unbind(1)
        return -torch.distributions.Normal(mean, F.softplus(raw)).log_prob(batch[1]).mean()


class LossInsideForward(Way):
    def forward(self, features, answer=None):
        output = self.net(features)
        return (None if answer is None else F.smooth_l1_loss(output, answer)), output

    def batch(self, x, y):
        return {"features": x, "answer": y}

    def loss(self, batch):
        return self(**batch)[0]


class OnlyAMetric(ScaledInputs):
    def __init__(self):
        super().__init__()
        self.error = MeanAbsoluteError()

    def validation_step(self, batch, batch_idx):
        self.error(self.forward(batch[0].flatten(1) / 64), batch[1])
        self.log("val_mae", self.error)


class InPieces(Way):
    def loss(self, batch):
        pieces = zip(batch[0].split(20), batch[1].split(20), strict=True)
        return sum(F.mse_loss(self(x), y, reduction="sum") for x, y in pieces) / len(batch[0])


class KeepsItsOutputs(LogTarget):
    def validation_step(self, batch, batch_idx):
        self.kept = (self(batch[0]).exp().cpu().numpy(), batch[1].cpu().numpy())


class LastStepWithNoForward(Way):
    forward = LightningModule.forward

    def batch(self, x, y):
        return *self.arguments(x), y

    def arguments(self, x):
        return (torch.stack([x.flip(1), x], 1),)

    def clean(self, x):
        return self.net(x)[:, -1]

    def loss(self, batch):
        return F.huber_loss(self.net(batch[0])[:, -1], batch[1])


class UnscaledInPlace(Way):
    def batch(self, x, y):
        return x, 8 * y[:, 0] + 2

    def loss(self, batch):
        output = self(batch[0]).squeeze_(-1)
        output *= 8
        output += 2
        output -= batch[1]
        return output.pow(2).mean().sqrt()


class MetricsInOtherUnits(LogTarget):
    def validation_step(self, batch, batch_idx):
        output = self(batch[0])
        error = (output.exp() - batch[1]).abs().mean()
        self.log_dict({"mae": error, "log_mse": (output - batch[1].log()).square().mean().item()})


class Pinball(Way):
    outputs = 3

    def clean(self, x):
        return self.net(x)[:, 0]

    def loss(self, batch):
        levels, errors = torch.tensor([0.5, 0.1, 0.9]), batch[1][:, None] - self(batch[0])
        return torch.where(errors > 0, levels * errors, (levels - 1) * errors).mean()


class ManualOptimisation(LogTarget):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class WeightDecayAndTwoLosses(ScaledInputs):
    def loss(self, batch):
        output = self(batch[0].flatten(1) / 64)
        decay = sum((weight - torch.zeros_like(weight)).square().sum() for weight in self.parameters())
        return F.mse_loss(output, batch[1]) + F.l1_loss(output, batch[1]) + 1e-4 * decay


class TemperedAndIgnored(Way):
    outputs, task = 3, "classification"
    labelled = SentinelMask.labelled

    def batch(self, x, y):
        return x, y.masked_fill(~self.labelled(x), -1)

    def loss(self, batch):
        return F.nll_loss((self(batch[0]) / 2).softmax(1).clamp_min(1e-9).log(), batch[1], ignore_index=-1)


class ClassesFromOne(Way):
    outputs, task = 3, "classification"

    def batch(self, x, y):
        return x, y[:, None] + 1.0

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1].squeeze(1).long() - 1, label_smoothing=0.1)


class SquaredErrorOnOneHot(Way):
    outputs, task = 3, "classification"

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), F.one_hot(batch[1], 3) - 0.1)


class OnlyAccuracy(Way):
    outputs, task = 3, "classification"

    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3)

    def batch(self, x, y):
        return 64 * x, y

    def loss(self, batch):
        return -self(batch[0] / 64).log_softmax(1).gather(1, batch[1][:, None]).mean()

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch[0] / 64), batch[1])


class SigmoidInTheStep(Way):
    task = "binary"

    def batch(self, x, y):
        return x, y[:, 0].float()

    def loss(self, batch):
        return F.binary_cross_entropy(self(batch[0]).sigmoid().view(-1), batch[1])


class Focal(SigmoidInTheStep):
    def loss(self, batch):
        losses = F.binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1], reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean()


class FractionsUnderCrossEntropy(Way):
    def forward(self, x):
        return self.net(x).sigmoid()

    clean = forward

    def batch(self, x, y):
        return x, y.clamp(0, 1)

    def loss(self, batch):
        return F.binary_cross_entropy(self(batch[0]), batch[1])


class LayersRunInTheStep(Way):
    """`forward` is for deployment, and takes other arguments than any call in the step."""

    def forward(self, left, right):
        return self.net(torch.cat([left, right], 1))

    def arguments(self, x):
        return x[:, :1], x[:, 1:]

    def batch(self, x, y):
        return {"right": x[:, 1:], "left": x[:, :1], "price": y.exp()}

    def loss(self, batch):
        hidden = self.net[:2](torch.cat([batch["left"], batch["right"]], 1))
        return F.mse_loss(self.net[2:](hidden), batch["price"].log())


class Clean(nn.Module):
    """The clean problem of a way, for `gl.fit` with nothing to follow."""

    def __init__(self, way):
        super().__init__()
        self.way = way

    def forward(self, *arguments):
        return self.way.clean(torch.cat(arguments, 1))


def all_ways(base=Way):
    return [way for child in base.__subclasses__() for way in (child, *all_ways(child))]
