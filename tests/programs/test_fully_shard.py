"""`fully_shard` is refused before it changes a model that holds a table, whoever calls it."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import BaseTorchFunctionMode

import pmt
from tests.helpers import run_python

MODES = {
    "none": contextlib.nullcontext,
    "device": lambda: torch.device("cpu"),
    "own": BaseTorchFunctionMode,
}


@pytest.fixture
def fully_shard():
    """On a process group that has no other rank to talk to."""
    from torch.distributed import fsdp
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    yield lambda module, **options: fsdp.fully_shard(module, mesh=mesh, **options)
    dist.destroy_process_group()


@pytest.mark.parametrize("mode", MODES)
def test_a_table_is_refused_and_then_taken_as_an_ignored_parameter(fully_shard, storage, mode):
    from torch.distributed.tensor import DTensor

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Module())
    model[2].rows = table = nn.Parameter(pmt.table(10, 4, storage=storage))
    fully_shard(model[0])
    before = list(model.parameters())
    with MODES[mode]():
        with pytest.raises(pmt.Error, match="ignored_params"):
            fully_shard(model)
        assert type(model) is nn.Sequential
        assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
        fully_shard(model, ignored_params={table})
    assert model[2].rows is table and isinstance(model[1].weight, DTensor)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["pmt, torch.distributed.fsdp", "torch.distributed.fsdp, pmt"])
def test_the_order_of_the_imports_does_not_matter(order):
    run_python(f"""
        import {order}, pytest
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        with torch.device("cpu"), pytest.raises(pmt.Error, match="ignored_params"):
            torch.distributed.fsdp.fully_shard(pmt.Embedding(10, 4), mesh=mesh)
    """)
