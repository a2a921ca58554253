"""`NNGP(sharded=True)` on two forked ranks, whose group acts like NCCL for the simulated device."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gapa_lightning as gl
from gapa_lightning.methods.nngp import fitting
from tests.devices import simulated
from tests.methods.nngp.test_model import curve
from tests.support import QUICK

pytestmark = pytest.mark.skipif(QUICK != "ddp_fork" or not simulated.AVAILABLE, reason="needs both")
TIMEOUT_MINUTES, SEARCH_MINUTES = 10, 60


def act_like_nccl():
    """Collectives take device tensors only, and fail if a rank is late by a clock that searching moves."""
    minutes, gather, select = [0], dist.all_gather_object, fitting.select

    def in_time():
        gather(clocks := [None, None], minutes[0])
        if max(clocks) - min(clocks) > TIMEOUT_MINUTES:
            raise TimeoutError("a rank waited for longer than the timeout")

    def for_tensors(collective):
        def checked(tensor, *args):
            in_time()
            if tensor.is_cpu:
                raise RuntimeError("No backend type associated with device type cpu")
            collective(tensor.on_host, *args)

        return checked

    def for_objects(*args):
        in_time()
        gather(*args)

    def slow_select(*args):
        minutes[0] += SEARCH_MINUTES
        return select(*args)

    dist.all_reduce, dist.broadcast = for_tensors(dist.all_reduce), for_tensors(dist.broadcast)
    dist.all_gather_object, fitting.select = for_objects, slow_select
    dist.get_backend_config = lambda: f"{simulated.NAME}:nccl"


def made(**options):
    return gl.NNGP(gl.NNGPKernel(depth=1), scaling="none", **options)


def one_rank(rank, x, y, new):
    dist.init_process_group("gloo", f"file://{Path.cwd()}/group", rank=rank, world_size=2)
    simulated.install()
    act_like_nccl()
    loaded = gl.NNGP.load("gp.pt")
    loaded.sharded = True
    gps = [made(sharded=True, inducing_points=points).fit(x.numpy(), y.numpy()) for points in (None, 5)]
    torch.save([gp(new[rank].numpy()).variance.cpu() for gp in (loaded, *gps)], f"rank{rank}.pt")


def test_numpy_rows_a_loaded_gp_and_a_long_search_all_work():
    (x, y), new = curve(40), curve(6)[0].view(2, 3, 3)
    exact, inducing = (made(inducing_points=points).fit(x, y) for points in (None, 5))
    exact.save("gp.pt")
    torch.multiprocessing.start_processes(one_rank, (x, y, new), 2, start_method="fork")
    for rank in range(2):
        expected = [gp(new[rank]).variance for gp in (exact, exact, inducing)]
        torch.testing.assert_close(torch.load(f"rank{rank}.pt"), expected)
