"""For a machine with GPUs: the CUDA and NCCL tests, then speed. Please send us the table that it prints.

python -m benchmarks.gpu

It needs pytest and no data. The NCCL tests need two GPUs.
"""

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import lightning
import torch
from torch import nn

import gapa_lightning as gl
from benchmarks.timing import relative_times

# Those with a test that needs a GPU.
FILES = [
    "devices/test_second_device",
    "test_ranks",
    "test_fit",
    "callbacks/test_gapa",
    "modules/test_gapa",
    "modules/test_nngp",
    "nngp/test_model",
]


def test_rows():
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        options = ["-q", "--tb=short", "-k", "cuda or gpu", f"--junitxml={report}"]
        subprocess.run([sys.executable, "-m", "pytest", *options, *(f"tests/{name}.py" for name in FILES)])
        for case in ElementTree.parse(report).iter("testcase"):
            outcomes = [part.tag for part in case if part.tag in ("failure", "error", "skipped")]
            yield case.get("name"), outcomes[0] if outcomes else "passed"


def finished(call, device):
    """A GPU works on after the call has returned."""

    def run(*args):
        result = call(*args)
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    return run


def speed_rows(device):
    torch.manual_seed(0)
    hidden = [part for size in (8, 200, 200) for part in (nn.Linear(size, 200), nn.Tanh())]
    model, x = nn.Sequential(*hidden, nn.Linear(200, 1)).to(device), torch.randn(81_920, 8, device=device)
    forward = torch.no_grad()(model)
    y = forward(x) + 0.01 * x[:, :1] * torch.randn_like(x[:, :1])
    batches = [*zip(x.split(1024), y.split(1024), strict=True)]
    start = time.perf_counter()
    gapa = gl.fit(model, batches[:64], batches[64:])
    yield f"Fitting GAPA-Free, 3×200 MLP, {len(x):,} rows", f"{time.perf_counter() - start:.1f} s"
    for rows in (256, 4096, 65_536):
        calls = {"forward": forward, "gapa": lambda x: gapa(x).interval(0.9)}
        calls = {name: functools.partial(finished(call, device), x[:rows]) for name, call in calls.items()}
        ratios, seconds = relative_times(calls, 15)
        yield f"Intervals of {rows:,} rows", f"{ratios['gapa']:.1f} forward passes of {1000 * seconds:.2f} ms"
    kernel = gl.NNGPKernel(depth=3, weight_variance=1.5, bias_variance=0.1)
    start = time.perf_counter()
    finished(lambda: gl.NNGP(kernel).fit(x[:10_000], y[:10_000])(x[10_000:20_000]), device)()
    yield "NNGP, fitting 10,000 rows and predicting 10,000", f"{time.perf_counter() - start:.1f} s"


def main():
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Install a CUDA build of it, or run python -m benchmarks.speed.")
    machine = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    versions = f"torch {torch.__version__}, Lightning {lightning.__version__}"
    tests = [*test_rows()]
    print(f"\n| {machine} | {versions} |\n|---|---|")
    for rows in (tests, speed_rows("cuda")):
        for name, result in rows:
            print(f"| {name} | {result} |", flush=True)
    sys.exit(any(result in ("failure", "error") for _, result in tests))


if __name__ == "__main__":
    main()
