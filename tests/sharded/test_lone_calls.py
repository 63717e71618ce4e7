"""What all ranks must call is an error if one calls it alone, but a slow rank is waited for."""

import time

import pytest
import torch
import torch.distributed as dist

import pmt
from tests.sharded.trainers import two_trainers  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.alone]

TIMEOUT = 3


@pytest.fixture(scope="module")
def both(two_trainers):  # noqa: F811
    return two_trainers(on=pmt.Host(lazy=True), timeout=TIMEOUT)


def build(storage):
    model = pmt.DistributedDataParallel(pmt.Embedding(30, 4, storage=storage))
    return model, pmt.optim.SGD(model.parameters(), lr=1)


def step(model, optimizer):
    before = model.module.weight.full_tensor()
    model(torch.tensor([dist.get_rank()])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    before[:2] -= 0.5
    torch.testing.assert_close(model.module.weight.full_tensor(), before)


def refused(action, seconds=TIMEOUT):
    started = time.monotonic()
    with pytest.raises(pmt.Error, match="every rank must call"):
        action()
    assert time.monotonic() - started < seconds


def hand_over(caller):
    (dist.send if dist.get_rank() == caller else dist.recv)(torch.zeros(1), 1 - dist.get_rank())


CALLS = {
    "save": lambda path, storage, run: pmt.save(path, *run),
    "load": lambda path, storage, run: pmt.load(path, *run),
    "evict": lambda path, storage, run: pmt.evict(*run, ids=[0]),
    "table": lambda path, storage, run: pmt.table(5, 4, storage=storage),
    "storage": lambda path, *_: pmt.table(5, 4, storage=pmt.Sharded(1, timeout=TIMEOUT)),
}


@pytest.mark.parametrize(
    ("call", "caller", "collective"),
    [
        ("save", 0, lambda _: dist.barrier()),
        ("save", 1, hand_over),
        ("load", 0, lambda _: dist.all_reduce(torch.zeros(1))),
        ("evict", 0, lambda _: dist.barrier()),
        ("table", 1, lambda _: dist.monitored_barrier()),
        ("storage", 0, lambda _: dist.barrier()),
    ],
)
def test_a_lone_call_is_an_error_and_the_job_goes_on(both, tmp_path, call, caller, collective):
    def check(rank, storage):
        run = build(storage)
        step(*run)
        pmt.save(tmp_path, *run)
        if rank == caller:
            refused(lambda: CALLS[call](tmp_path, storage, run))
        collective(caller)
        step(*run)
        if call == "storage":
            pmt.Sharded(1).coordinator.destroy()  # a group that all make later still pairs up
        else:
            CALLS[call](tmp_path, storage, run)
        step(*run)

    both(check)


def test_a_rank_that_works_alone_is_waited_for_beyond_the_timeout(both, tmp_path):
    def check(rank, storage):
        run = build(storage)
        time.sleep(1.2 * TIMEOUT * (rank == 0))
        step(*run)
        time.sleep(1.2 * TIMEOUT * (rank == 1))
        pmt.save(tmp_path, *run)

    both(check)


def test_a_lone_save_under_fully_shard_is_an_error_too(both, tmp_path):
    def check(rank, _):
        from torch.distributed.fsdp import fully_shard

        pmt.trainers.TIMEOUT = TIMEOUT  # there is no storage to give it
        model = fully_shard(torch.nn.Linear(4, 6))
        if rank == 0:
            refused(lambda: pmt.save(tmp_path, model))
        dist.barrier()
        pmt.save(tmp_path, model)
        pmt.load(tmp_path, plain := torch.nn.Linear(4, 6))
        assert torch.equal(plain.weight, model.weight.full_tensor())

    both(check)
