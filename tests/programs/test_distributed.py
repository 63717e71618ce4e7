"""Torch's own data parallelism, on two ranks, around managed tables."""

import copy
import os
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pmt
from tests.helpers import assert_same, assert_same_models, dense, run_python, twins

pytestmark = pytest.mark.slow


def network(sparse=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.EmbeddingBag(30, 4, sparse=sparse), nn.Linear(4, 6), nn.Linear(6, 1))


def train(model, optimizer, steps=range(3)):
    for step in steps:
        generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
        optimizer.zero_grad()
        model(torch.randint(30, (6, 3), generator=generator)).square().mean().backward()
        optimizer.step()


def replicas(folder):
    for storage in (pmt.Host(), pmt.Disk(folder)):
        for sparse, kind in ((False, torch.optim.Adam), (True, torch.optim.SGD)):
            managed, plain = twins(network(sparse), storage)
            for model in (managed, plain):
                model[0].weight.data.add_(dist.get_rank())  # the first rank's values win
                train(nn.parallel.DistributedDataParallel(model), kind(model.parameters(), lr=0.1))
            assert_same_models(managed, plain)
    with pytest.raises(pmt.Error, match=r"pmt\.DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(pmt.manage(network(), pmt.Host(lazy=True)))


def fully_sharded(folder):
    from torch.distributed.fsdp import fully_shard

    def build():
        model = pmt.manage(network(), pmt.Disk(folder))
        model[0].requires_grad_(False)
        fully_shard(model, ignored_params={model[0].weight})
        return model, torch.optim.Adam(model[1:].parameters(), lr=0.1)

    first, second = build(), build()
    train(*first)
    first[0][0].weight.mul_(2)
    if dist.get_rank() == 0:  # the other has no watchdog yet, and so gets a time limit
        with (
            mock.patch("pmt.trainers.TIMEOUT", 1),
            pytest.raises(pmt.Error, match="did not come in time; every rank must call"),
        ):
            pmt.save(f"{folder}/run", *first)
    dist.barrier()
    pmt.save(f"{folder}/run", *first)
    pmt.load(f"{folder}/run", *second)
    for run in (first, second):
        train(*run, range(3, 5))
    assert_same(*([p.full_tensor() for p in run[0].parameters()] for run in (first, second)))
    pmt.load(f"{folder}/run", plain := network())
    assert_same(plain[0].weight, first[0][0].weight)

    model = pmt.manage(nn.Sequential(*reversed(network())), pmt.Disk(folder))
    before = copy.deepcopy(model)
    with pytest.raises(pmt.Error, match="ignored_params"):
        fully_shard(model)
    assert_same(*(list(map(dense, each.parameters())) for each in (model, before)))


def in_rank(rank, name, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", **options)
    globals()[name](folder)
    dist.destroy_process_group()


@pytest.mark.parametrize("name", ["replicas", "fully_sharded"])
def test_on_two_ranks(name, tmp_path, request):
    program = f"""
        import torch, {__name__} as m
        torch.multiprocessing.spawn(m.in_rank, ({name!r}, {str(tmp_path)!r}), nprocs=2)
    """
    run_python(program, cwd=request.config.rootpath)
