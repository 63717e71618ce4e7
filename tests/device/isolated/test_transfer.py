"""What crosses between the host and the device in a step, and the Triton backend on the device."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F

import pmt
from bench import gpu
from bench.workloads import Workload
from tests.device.standin import DEVICE, traffic
from tests.helpers import UvmOnCpu, assert_same, random_bags
from tests.ray_fixtures import in_process

TABLES = {"a": (50, 4), "b": (70, 4), "c": (50, 7)}


def step_of(storage, bags):
    torch.manual_seed(0)
    model = pmt.EmbeddingBagCollection(TABLES, storage=storage)
    optimizer = pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.1)

    def step():
        out = model(*bags)
        out.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return out

    return model, step


@pytest.mark.parametrize("make", [pmt.Host, lambda: pmt.Host(lazy=True), lambda: in_process(2)])
def test_ids_outputs_and_gradients_cross_once(make):
    ids, offsets = random_bags(50, 3 * 40)
    (_, step), (_, on_host) = (
        step_of(make(), (ids.to(device), offsets.to(device))) for device in (DEVICE, "cpu")
    )
    for _ in range(2):
        with traffic() as counted:
            out = step()
        assert_same(out.cpu(), on_host())
    assert (counted.to_host, counted.to_device) == (3, 1)
    assert counted.bytes_to_host == ids.nbytes + offsets.nbytes + out.nbytes
    assert counted.waits == 3  # the output's copy is not waited for


def test_deferred_lookups_fill_their_results_on_the_device():
    class Model(torch.nn.ModuleList):
        def forward(self, ids):
            rows = [table(ids).unsqueeze(1) for table in self]
            return self[0](ids).sum(1)[:, None, None] * torch.cat(rows, 1)

    plain, ids = Model(torch.nn.Embedding(50, 4) for _ in range(3)), torch.randint(50, (6,))
    managed = pmt.manage(copy.deepcopy(plain), storage := in_process(2))
    before, out = storage.traffic(), managed(ids.to(DEVICE))
    assert (storage.traffic() - before).waits == 1 and out.device.type == torch.device(DEVICE).type
    out.square().sum().backward()
    plain(ids).square().sum().backward()
    assert_same(out.cpu(), plain(ids))
    assert_same([p.grad for p in managed.parameters()], [p.grad for p in plain.parameters()])


def test_ids_stay_on_the_device_that_has_the_rows():
    ids, offsets = random_bags(50, 3 * 100)
    ours, step = step_of(UvmOnCpu(DEVICE), (ids.to(DEVICE), offsets.to(DEVICE)))
    theirs, on_host = step_of(pmt.Host(), (ids, offsets))
    for _ in range(2):
        with traffic() as counted:
            out = step()
        assert_same(out.cpu(), on_host())
    assert counted.bytes_to_host < 100 and counted.bytes_to_device < 1000
    for each, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same(each, other, check_device=False)


@pytest.mark.parametrize(
    ("ids", "offsets", "error", "message"),
    [
        ([0, 69, 50], [0, 1, 2, 3], IndexError, r"id 50 is out of range for table 'c'"),
        ([0, 70, 1], [0, 1, 2, 3], IndexError, r"id 70 is out of range for table 'b'"),
        ([-1, 0, 0], [0, 3, 3, 3], IndexError, r"id -1 is out of range for table 'a'"),
        ([0, 0, 0], [1, 1, 2, 3], pmt.Error, "must start at 0"),
        ([0, 0, 0], [0, 2, 1, 3], pmt.Error, "must not decrease"),
        ([0, 0, 0], [0, 1, 2, 4], pmt.Error, "there are only 3 ids"),
    ],
)
def test_bad_input_on_the_device_is_named(ids, offsets, error, message):
    model = pmt.EmbeddingBagCollection(TABLES, storage=UvmOnCpu(DEVICE))
    with pytest.raises(error, match=message):
        model(torch.tensor(ids, device=DEVICE), torch.tensor(offsets, device=DEVICE))


@pytest.mark.parametrize("shards", [0, 2])
@pytest.mark.parametrize("device", [DEVICE, "cpu"], ids=str)
@pytest.mark.parametrize(
    "look_up",
    [
        lambda w, ids, s: F.embedding(ids, w, padding_idx=3, scale_grad_by_freq=True),
        lambda w, ids, s: F.embedding_bag(ids.int(), w, mode="max"),
        lambda w, ids, s: F.embedding_bag(ids, w, mode="mean", padding_idx=3),
        lambda w, ids, s: F.embedding_bag(ids, w, mode="sum", per_sample_weights=s, padding_idx=3),
        lambda w, ids, s: F.embedding_bag(ids[:0], w, mode="sum"),
    ],
)
def test_every_option_of_a_lookup_in_rows_on_the_device(look_up, device, shards):
    plain, ids, scales = torch.randn(6, 3), torch.randint(6, (5, 4)), torch.rand(5, 4)
    storage = in_process(shards, on=UvmOnCpu(DEVICE), by="row") if shards else UvmOnCpu(DEVICE)
    results = []
    for w, place in (pmt.from_tensor(plain, storage), device), (plain, "cpu"):
        own, given = scales.to(place, copy=True).requires_grad_(), ids.to(place, copy=True)
        out = look_up(w.requires_grad_(), given, own)
        assert out.device == given.device
        if isinstance(w, pmt.ManagedTensor):
            given.data.zero_()  # a loader may refill its buffer before the step
        out.square().sum().backward()
        torch.optim.SGD([w], lr=0.1).step()
        results.append([out, w, w.grad, own.grad])
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs, check_device=False)


def test_the_benchmark_runs(capsys):
    work = dataclasses.replace(Workload(2, 30, 4, 2, 8), device=str(DEVICE))
    gpu.measure(work, {"pmt.Gpu": UvmOnCpu(DEVICE), "pmt.Host": pmt.Host()}, rounds=1, steps=2)
    assert capsys.readouterr().out.count("x nn.EmbeddingBag") == 2
