import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import gapa_lightning as gl
from tests.support import PAPER, loader, loaders, mlp

# Runs with the package and torch made unimportable.
RUNTIME = """
import sys
sys.modules["gapa_lightning"] = sys.modules["torch"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession("gapa.onnx")
names = [output.name for output in session.get_outputs()]
for rows in (1, 33):
    numpy.savez(f"out{rows}.npz", **dict(zip(names, session.run(None, {"x": numpy.load("x.npy")[:rows]}))))
"""


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4), nn.GELU(), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    ).eval()


def first(columns, rows):
    return {name: values[:rows] for name, values in columns.items()}


def adaptive():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d((5, 4))),
        *(nn.Conv2d(4, 4, 2), nn.Tanh(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    )


@pytest.mark.parametrize(("make", "shape"), [(mlp, (3,)), (cnn, (2, 16, 16)), (adaptive, (2, 14, 10))])
def test_the_program_and_its_onnx_file_predict_as_gapa_does_for_any_batch_size(make, shape):
    model, x = make(), torch.randn(800, *shape)
    y = model(x).detach()
    y = (
        y + y.abs() * torch.empty_like(y).exponential_()
        if make is mlp
        else (5 * y).softmax(1).multinomial(1)[:, 0]
    )
    gapa = gl.fit(model, loader(x[:400], y[:400]), loader(x[400:], y[400:]), stored_vectors=30)
    x = x[:33] * torch.linspace(0.5, 6, 33).reshape(-1, *[1] * len(shape))
    prediction = gapa(x)
    expected = {"mean": prediction.mean, "variance": prediction.variance}
    expected |= (
        dict(zip(("lower", "upper"), prediction.interval(0.8), strict=True))
        if make is mlp
        else {"probs": prediction.probs}
    )
    program = gapa.export(x[:1], level=0.8)
    torch.export.save(program, "gapa.pt2")
    loaded = torch.export.load("gapa.pt2").module()
    for rows in (1, 33):
        torch.testing.assert_close(loaded(x[:rows]), first(expected, rows), rtol=1e-3, atol=1e-6)
    assert all(parameter.requires_grad for parameter in model.parameters())
    onnx = pytest.importorskip("onnx")
    torch.onnx.export(program, f="gapa.onnx", output_names=list(expected), verbose=False)
    graph = onnx.load("gapa.onnx").graph
    widths = {value.name: value.type.tensor_type.shape.dim[-1:] for value in graph.value_info}
    expanded = [axis.dim_value for n in graph.node if n.op_type == "Expand" for axis in widths[n.output[0]]]
    assert max(expanded, default=0) < min(len(t.below) for t in gapa._fitted.posterior.tables)
    np.save("x.npy", x.numpy())
    subprocess.run([sys.executable, "-c", RUNTIME], check=True)
    for rows in (1, 33):
        result = {name: torch.from_numpy(values) for name, values in np.load(f"out{rows}.npz").items()}
        torch.testing.assert_close(result, first(expected, rows), rtol=1e-3, atol=1e-6)


def test_a_model_that_branches_on_its_data_is_refused():
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.isfinite().all() else x.nan_to_num())

    model, x = Branching(*mlp()), torch.randn(50, 3)
    with pytest.raises(gl.GAPAError, match="cannot be exported"):
        gl.fit(model, *loaders(model, 50, 50)).export(x)


def test_a_gaussian_interval_and_the_tables_stay_constants_of_a_small_graph():
    model, x = mlp(), torch.randn(50, 3)
    graph = gl.fit(model, *loaders(model, 50, 50), **PAPER).export(x).graph
    assert len(graph.nodes) < 150
    assert not any(node.target is torch.ops.aten.gather.default for node in graph.nodes)


class Mixed(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embed, self.net = nn.Embedding(5, 2), mlp(7, outputs)

    def forward(self, numbers, codes):
        return self.net(torch.cat([numbers, self.embed(codes).flatten(1)], 1))


@pytest.mark.parametrize(("named", "outputs"), [(False, 1), (True, 40)])
def test_several_inputs_and_integer_ones_are_exported(named, outputs, tmp_path):
    model, numbers, codes = Mixed(outputs), torch.randn(200, 3), torch.randint(5, (200, 2))
    y = torch.randn(200, 1) if outputs == 1 else torch.randint(outputs, (200,))
    gapa = gl.fit(
        model, *([((numbers[rows], codes[rows]), y[rows])] for rows in (slice(100), slice(100, None)))
    )
    inputs = {"numbers": numbers[:9], "codes": codes[:9]}
    program = gapa.export(
        {name: part[:4] for name, part in inputs.items()} if named else (numbers[:4], codes[:4])
    )
    torch.export.save(program, tmp_path / "gapa.pt2")
    module = torch.export.load(tmp_path / "gapa.pt2").module()
    found = module(**inputs) if named else module(*inputs.values())
    torch.testing.assert_close(found, gapa(**inputs)._exported(0.9), rtol=1e-4, atol=1e-6)
