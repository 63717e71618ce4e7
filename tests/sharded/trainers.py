"""Two trainers for tests, which start faster than Ray Train's do."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import pmt
from pmt.store.sharded import connect


class Trainer:
    def __init__(self, rank, rendezvous, settings):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=120)}
        dist.init_process_group("gloo", f"file://{rendezvous}", **options)
        self.storage = pmt.Sharded(2, **settings)

    def run(self, function, by):
        torch.manual_seed(0)
        self.storage.by = by
        return function(dist.get_rank(), self.storage)


@pytest.fixture(scope="module")
def two_trainers(tmp_path_factory):
    """Given a storage's settings, gives what calls `function(rank, storage)` in both trainers."""
    import ray

    connect()
    started = []

    def start(**settings):
        rendezvous = tmp_path_factory.mktemp("gloo") / "store"
        own = [ray.remote(num_cpus=0)(Trainer).remote(r, rendezvous, settings) for r in range(2)]
        started.extend(own)
        return lambda check, by="row": ray.get([t.run.remote(check, by) for t in own], timeout=150)

    yield start
    for trainer in started:
        ray.kill(trainer)
