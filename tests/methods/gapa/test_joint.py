import pytest
import torch

import gapa_lightning as gl
from gapa_lightning.datamodules import ToyDataModule
from gapa_lightning.methods.gapa.distance import store_vectors
from gapa_lightning.methods.gapa.embedding import fit_embedding
from gapa_lightning.methods.groups import grouped, k_means, tightened
from gapa_lightning.metrics import UnfamiliarAUROC
from tests.support import loader, mlp


def width(prediction):
    lower, upper = prediction.interval(0.9)
    return (upper - lower).mean()


def fitted(model, train, val, **options):
    data = [loader(x, model(x).detach() + 0.1 * torch.randn(len(x), 1), batch_size=500) for x in (train, val)]
    return gl.fit(model, *data, **options)


@pytest.mark.parametrize("method", ["free", "variational"])
def test_the_toys_band_widens_in_the_gap_and_far_outside(method, few_steps):
    data = ToyDataModule()
    data.setup()
    gapa = fitted(mlp(inputs=1), data.splits["train"][0], data.splits["val"][0], method=method)
    beside, gap, far = (gapa(torch.tensor([[-x], [x]])) for x in (1.5, 0.2, 8.0))
    assert width(gap) > 1.3 * width(beside) and width(far) > 3 * width(beside)
    assert gap.novelty.tolist() == far.novelty.tolist() == [1, 1]


def test_novelty_is_uniform_on_familiar_rows_and_finds_broken_correlations():
    x = torch.randn(5000, 2) @ torch.randn(2, 6) + 0.1 * torch.randn(5000, 6)
    gapa, real = fitted(mlp(inputs=6), x[:2000], x[2000:4000], stored_vectors=50), x[4000:]
    assert len(gapa._fitted.posterior.stored.vectors) == 50
    levels = torch.tensor([0.25, 0.5, 0.95])
    assert ((gapa(real).novelty[:, None] <= levels).float().mean(0) - levels).abs().max() < 0.05
    metric = UnfamiliarAUROC()
    metric.update(gapa(real), unfamiliar=False)
    metric.update(gapa(torch.stack([column[torch.randperm(1000)] for column in real.T], 1)), unfamiliar=True)
    assert metric.compute() > 0.95


def test_a_column_that_never_varied_in_training_is_novel_when_it_does():
    x = torch.randn(900, 3) * torch.tensor([1, 1, 0])
    gapa = fitted(mlp(), x[:600], x[600:])
    usual, moved = gapa(torch.tensor([[0.0, 0, 0], [0, 0, 3]])).novelty.tolist()
    assert usual < 0.8 and moved == 1


def test_rows_that_repeat_the_training_rows_are_not_novel():
    x = torch.randint(3, (900, 3)).float()
    gapa = fitted(mlp(), x[:600], x[600:])
    assert gapa(x).novelty.max() == 0 and gapa(x[:5] + 0.5).novelty.min() == 1


@pytest.mark.parametrize("classifier", [False, True])
@pytest.mark.parametrize("rank", [2, 30])
def test_the_distance_is_to_the_nearest_centre_and_centres_cover_better_than_rows(rank, classifier):
    sample, fresh = (torch.randn(4000, rank) @ torch.randn(rank, 30)).split(3000)
    stored = store_vectors(sample, 40, classifier)
    points, rows = (stored.embedding(h) - stored.centre for h in (fresh, sample[:40]))
    metric = (stored.metric if classifier else torch.eye(points.shape[1])).double()
    nearest = torch.cdist(points.double() @ metric, stored.vectors.double() @ metric).amin(1).float()
    torch.testing.assert_close(stored.distance(points), nearest.clamp_min(1e-5), rtol=1e-3, atol=1e-4)
    to_rows = torch.cdist(points.double() @ metric, rows.double() @ metric).amin(1)
    assert nearest.square().mean() < 0.85 * to_rows.square().mean()


@pytest.mark.parametrize("rows", [10, 19, 200, 1000])
def test_no_stored_vector_stands_for_fewer_than_ten_rows(rows):
    points = torch.randn(rows, 3) ** 3
    group = tightened(points, grouped(points, k_means(points, rows // 10)))
    assert group.bincount(minlength=rows // 10).min() >= 10
    model, x = mlp(), points + torch.randn(rows, 3)
    stored = fitted(model, x, torch.randn(50, 3), noise="gaussian")._fitted.posterior.stored
    own = stored.embedding(model[0](x).detach()) - stored.centre
    assert len(stored.vectors) == rows // 10
    assert torch.cdist(own.double(), stored.vectors.double()).min() > 1e-3


def test_under_ten_training_rows_leave_no_vector():
    assert fitted(mlp(), torch.randn(9, 3), torch.randn(50, 3))._fitted.posterior.stored is None


def test_groups_tell_unfamiliar_rows_as_well_as_the_rows_themselves_would():
    place = 3 * torch.rand(1600, 2)
    x = torch.cat([place, place.sin(), (place[:, :1] * place[:, 1:]).cos()], 1) + 0.02 * torch.randn(1600, 5)
    known, real = x[:600], x[600:]
    strange, stored = (
        torch.stack([c[torch.randperm(1000)] for c in real.T], 1),
        store_vectors(known, 1000, False),
    )

    def auroc(score):
        return float((score(strange) > score(real)[:, None]).float().mean())

    by_rows = auroc(lambda h: torch.cdist(stored.embedding(h), stored.embedding(known)).amin(1))
    assert auroc(lambda h: stored.measure(h)[0]) > by_rows - 0.005


@pytest.mark.parametrize("draw", [torch.randn, lambda *shape: torch.randint(7, shape) / 3])
def test_half_precision_does_not_make_familiar_rows_novel(draw):
    gapa, x = fitted(mlp(1, width=64), draw(2000, 1), draw(390, 1), noise="gaussian"), draw(2000, 1)
    exact = (gapa(x).novelty > 0.95).float().mean()
    with torch.autocast("cpu", torch.bfloat16):
        assert abs((gapa(x).novelty > 0.95).float().mean() - exact) < 0.02
        assert gapa(x[:5] + 9).novelty.min() == 1


@pytest.mark.parametrize("rank", [8, 600])
def test_a_wide_layers_directions_are_the_principal_ones(rank):
    directions = torch.linalg.qr(torch.randn(700, rank)).Q.T
    sample = torch.randn(1000, rank) / torch.arange(1, rank + 1) @ directions + 3
    embedding, centred = fit_embedding(sample, False), sample - sample.mean(0)
    assert embedding.basis.shape[1] == min(rank, 256)
    expected = torch.linalg.svdvals(centred)[: min(rank, 50)]
    torch.testing.assert_close(
        (centred @ embedding.basis).norm(dim=0).flip(0)[:50], expected, rtol=1e-3, atol=0
    )
