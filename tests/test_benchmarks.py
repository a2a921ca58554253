import pytest
import torch

from benchmarks.layerwise import Layerwise
from gapa_lightning.methods.laplace.approximation import Approximation, Units
from tests.support import mlp


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("method", ["diag", "kfac", "ella", "valla"])
def test_the_comparisons_shortcut_fits_and_predicts_as_laplace_torch_does(method, task):
    net, x = mlp(outputs=2, width=4).double(), torch.randn(40, 3).double()
    y = net(x).detach() + torch.randn(40, 2)
    data = torch.utils.data.TensorDataset(x, y if task == "regression" else y.argmax(1))
    units = Units(x.mean(0), x.std(0), torch.tensor([0.5, 2]).double())
    variances = []
    for kind in (Approximation, Layerwise):
        approximation = kind(net, method, task, units, None, 5)
        steps = {"iterations": 4, "lr": 0.05} if method == "valla" else {}
        approximation.estimator.fit(torch.utils.data.DataLoader(data, 20), **steps)
        if method != "valla":
            approximation.estimator.prior_precision = 3.0
        variances.append(approximation.variance(2 * x))
    torch.testing.assert_close(*variances, rtol=1e-5, atol=0)
