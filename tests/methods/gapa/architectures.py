"""Networks as people write them, each with a twin that shows its activations to an independent reference.

A twin computes the same output with `tap(h, a)` around every activation. `tap` takes tensors arranged as
`(batch, ..., neurons)` and returns the activation.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint


def floats(*shape):
    return lambda rows: (torch.randn(rows, *shape).double(),)


def channels_last(tap, h, a):
    return tap(h.movedim(1, -1), a.movedim(1, -1)).movedim(-1, 1)


class Base(nn.Module):
    inputs = staticmethod(floats(3))

    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 2)

    def twin(self, tap, x):
        x = tap(h := self.a(x), h.relu())
        return self.out(tap(h := self.b(x), h.relu()))


class Functional(Base):
    def forward(self, x):
        return self.out(torch.relu(self.b(F.relu(self.a(x)))))


class InPlace(Base):
    def forward(self, x):
        x = self.a(x)
        x.relu_()
        return self.out(F.relu(self.b(x), inplace=True))


class Shared(Base):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.out(self.act(self.b(self.act(self.a(x)))))


class Frozen(Functional):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)


class NoGradEncoder(Base):
    def forward(self, x):
        with torch.no_grad():
            x = self.b(self.a(x).relu()).relu()
        return self.out(x)


class Checkpointed(Base):
    reentrant = False

    def forward(self, x):
        for layer in (self.a, self.b):
            x = checkpoint(lambda x, layer=layer: layer(x).relu(), x, use_reentrant=self.reentrant)
        return self.out(x)


class Reentrant(Checkpointed):
    reentrant = True


class Compiled(Base):
    def __init__(self):
        super().__init__()
        self.body = torch.compile(nn.Sequential(self.a, nn.ReLU(), self.b, nn.ReLU()), backend="eager")

    def forward(self, x):
        return self.out(self.body(x))


class Normalised(Base):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(5), nn.Dropout()
        self.norm(3 * torch.randn(20, 5) + 1)

    def forward(self, x):
        return self.twin(lambda h, a: a, x)

    def twin(self, tap, x):
        return self.out(self.drop(tap(h := self.norm(self.a(x)), F.gelu(h))))


class Residual(Base):
    def forward(self, x):
        x = self.a(x)
        x += F.silu(self.b(x.clone()))
        y = F.elu(x)
        y *= 2
        return self.out(y + x)

    def twin(self, tap, x):
        x = self.a(x)
        x = x + tap(h := self.b(x), F.silu(h))
        return self.out(2 * tap(x, F.elu(x)) + x)


class Gated(Base):
    def __init__(self):
        super().__init__()
        self.wide, self.wider = nn.Linear(3, 10), nn.Linear(5, 10)

    def forward(self, x):
        return self.twin(lambda h, a: a, x)

    def twin(self, tap, x):
        gate, value = self.wide(x).chunk(2, -1)
        gated = F.glu(self.wider(tap(gate, F.silu(gate)) * value))
        return self.out(tap(gated, gated))


class Rescaled(Base):
    """Outputs of very different sizes, one of them through an exponential."""

    def forward(self, x):
        return self.twin(lambda h, a: a, x)

    def twin(self, tap, x):
        y = super().twin(tap, x)
        return torch.stack([1e3 * y[:, 0].exp(), 1e-3 * y[:, 1]], 1)


class Squeezed(Base):
    def forward(self, x):
        return self.twin(lambda h, a: a, x).squeeze()

    def twin(self, tap, x):
        return super().twin(tap, x)[:, 0]


class LearnedScale(Base):
    """An activation of a parameter belongs to no example, and gets no GP."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(16, 2))

    def forward(self, x):
        return self.twin(lambda h, a: a, x)

    def twin(self, tap, x):
        return super().twin(tap, x) * F.softplus(self.scale).mean(0)


class Convolutional(nn.Module):
    # Every axis has the size of the channels, so shapes alone cannot tell them apart.
    inputs = staticmethod(floats(2, 4, 4))

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.mix, self.out = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.twin(lambda h, a: a, x)

    def twin(self, tap, x):
        x = channels_last(tap, h := self.norm(self.conv(x)), h.relu()).permute(0, 2, 3, 1)
        return self.out(tap(h := self.mix(x), F.gelu(h)).mean((1, 2)))


class TimeDistributed(Base):
    """Positions folded into the batch axis, with the examples alternating along it."""

    inputs = staticmethod(floats(4, 3))

    def forward(self, x):
        rows = self.a(x.transpose(0, 1).flatten(0, 1)).tanh()
        rows = self.b(rows.unflatten(0, (4, -1)).transpose(0, 1).flatten(0, 1)).tanh()
        return self.out(rows.unflatten(0, (-1, 4)).sum(1))

    def twin(self, tap, x):
        x = tap(h := self.a(x), h.tanh())
        return self.out(tap(h := self.b(x), h.tanh()).sum(1))


class TwoInputs(Base):
    inputs = staticmethod(lambda rows: (torch.randint(7, (rows,)), torch.randn(rows, 3).double()))

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 3)

    def forward(self, category, x):
        return self.twin(lambda h, a: a, category, x)

    def twin(self, tap, category, x):
        return super().twin(tap, self.embedding(category) + x)


class TimeFirstLSTM(nn.Module):
    # As many steps as a batch has rows.
    inputs = staticmethod(floats(16, 3))

    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.out(self.rnn(x.transpose(0, 1))[0].mean(0))

    def twin(self, tap, x):
        sequence = self.rnn(x.transpose(0, 1))[0].transpose(0, 1)
        return self.out(tap(sequence, sequence).mean(1))


class BatchFirstLSTM(nn.Module):
    """Its sequences are views, and the model writes into the second."""

    inputs = staticmethod(floats(5, 3))

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTM(3, 4, batch_first=True), nn.LSTM(4, 4, batch_first=True)
        self.out = nn.Linear(4, 2)

    def forward(self, x):
        x = self.first(x)[0]
        y = self.second(x)[0]
        y += x
        return self.out(y[:, -1])

    def twin(self, tap, x):
        x = tap(h := self.first(x)[0], h)
        return self.out((tap(h := self.second(x)[0], h) + x)[:, -1])


class InPlaceOnViews(Base):
    """A linear layer's result on a sequence is a view. The second activation is read through its base."""

    inputs = staticmethod(floats(4, 3))

    def forward(self, x):
        x = self.b(F.relu(self.a(x), inplace=True))
        x[:, -1].sigmoid_()
        return self.out(x.sum(1))

    def twin(self, tap, x):
        x = self.b(tap(h := self.a(x), h.relu()))
        return self.out(x[:, :-1].sum(1) + tap(h := x[:, -1], h.sigmoid()))


class ResidualOnView(Base):
    """The view is made before the first activation, and written to after it."""

    inputs = staticmethod(floats(4, 3))

    def forward(self, x):
        x = self.a(x)
        x += self.b(x.clone()).tanh()
        return self.out(x.mean(1))

    def twin(self, tap, x):
        x = self.a(x)
        return self.out((x + tap(h := self.b(x), h.tanh())).mean(1))


def tokens(rows, longest=6):
    lengths = torch.randint(1, longest + 1, (rows, 1))
    return (torch.randint(1, 9, (rows, longest)) * (torch.arange(longest) < lengths),)


class PackedGRU(nn.Module):
    inputs = staticmethod(tokens)

    def __init__(self):
        super().__init__()
        self.embedding, self.out = nn.Embedding(9, 3), nn.Linear(4, 2)
        self.rnn = nn.GRU(3, 4, num_layers=2, batch_first=True)

    def forward(self, ids):
        return self.twin(lambda h, a: a, ids)

    def twin(self, tap, ids):
        packed = pack_padded_sequence(self.embedding(ids), (ids > 0).sum(1), True, enforce_sorted=False)
        sequence, final = self.rnn(packed)
        sequence, final = pad_packed_sequence(sequence, True)[0], final.transpose(0, 1)
        sequence = tap(sequence, sequence) * (ids > 0)[:, : sequence.shape[1], None]
        return self.out(sequence.sum(1) + tap(final, final)[:, -1])


class Transformer(nn.Module):
    inputs = staticmethod(tokens)

    def __init__(self):
        super().__init__()
        self.embedding, self.out = nn.Embedding(9, 4), nn.Linear(4, 2)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), 2)

    def head(self, x, ids):
        return self.out((x * (ids > 0)[..., None]).sum(1) / (ids > 0).sum(1, keepdim=True))

    def forward(self, ids):
        return self.head(self.encoder(self.embedding(ids), src_key_padding_mask=ids == 0), ids)

    def twin(self, tap, ids):
        x = self.embedding(ids)
        for layer in self.encoder.layers:
            x = layer.norm1(x + layer.self_attn(x, x, x, key_padding_mask=ids == 0)[0])
            x = layer.norm2(x + layer.linear2(tap(h := layer.linear1(x), h.relu())))
        return self.head(x, ids)


class Tagger(Transformer):
    def head(self, x, ids):
        return self.out(x)


class Segmenter(nn.Module):
    inputs = staticmethod(floats(2, 6, 5))

    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = (
            nn.Conv2d(2, 8, 3, padding=1),
            nn.Conv2d(8, 8, 1),
            nn.Conv2d(8, 3, 3, padding=1),
        )

    def forward(self, x):
        return self.twin(lambda h, a: a, x)

    def twin(self, tap, x):
        x = channels_last(tap, h := self.a(x), h.relu())
        return self.out(channels_last(tap, h := self.b(x), h.tanh()))


class ManyClasses(Functional):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = nn.Linear(3, 24), nn.Linear(24, 24), nn.Linear(24, 3000)


EXACT = [
    *(Functional, InPlace, Shared, Frozen, NoGradEncoder, Checkpointed, Reentrant, Compiled, Normalised),
    *(Residual, Gated, Rescaled, Squeezed, LearnedScale, Convolutional, TimeDistributed, TwoInputs),
    *(TimeFirstLSTM, BatchFirstLSTM, InPlaceOnViews, ResidualOnView, PackedGRU, Transformer),
]
