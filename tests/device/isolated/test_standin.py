"""The stand-in must be as strict as CUDA, or the tests that use it show nothing."""

import copy
import ctypes
import io

import pytest
import torch
from torch import nn

from tests.device.standin import DEVICE, synchronize, traffic


def test_its_memory_can_be_read_by_address():
    values = torch.arange(4.0, device=DEVICE)[1:]
    assert values.device == DEVICE
    assert list((ctypes.c_float * 3).from_address(values.data_ptr())) == [1, 2, 3]


@pytest.mark.parametrize(
    "mix",
    [
        lambda there, here: there + here,
        lambda there, here: here.add_(there.sum()),
        lambda there, here: there @ here,
        lambda there, here: torch.cat([there, here]),
        lambda there, here: here[there.long()],
        lambda there, here: there.index_select(0, here.long()),
        lambda there, here: there.index_put_((here.long(),), here),
    ],
)
def test_it_refuses_a_mix_of_devices(mix):
    with pytest.raises(RuntimeError, match="device"):
        mix(torch.ones(3, device=DEVICE), torch.ones(3))


def test_it_takes_scalars_and_indices_from_the_cpu():
    values = torch.arange(3.0, device=DEVICE)
    assert (values * torch.tensor(2.0))[torch.tensor([2, 1])].tolist() == [4, 2]


@pytest.mark.parametrize(
    "wait",
    [synchronize, lambda: torch.ones((), device=DEVICE).item(), lambda: torch.ones(1).to(DEVICE)],
)
def test_a_copy_to_the_host_lands_at_a_wait(wait):
    values, buffer = torch.ones(2, device=DEVICE), torch.zeros(2, pin_memory=True)
    fresh = values.to("cpu", non_blocking=True)
    buffer.copy_(values, non_blocking=True)
    values.mul_(2)
    assert fresh.isnan().all() and buffer.isnan().all()
    wait()
    assert fresh.tolist() == buffer.tolist() == [1, 1]


def test_an_event_waits_only_for_the_copies_before_it():
    values, event = torch.ones(1, device=DEVICE), torch.Event(DEVICE)
    before = values.to("cpu", non_blocking=True)
    event.record()
    after = values.to("cpu", non_blocking=True)
    assert not event.query()
    event.synchronize()
    assert event.query() and before == 1 and after.isnan()


def test_a_copy_to_the_device_lands_before_its_next_op():
    values = torch.tensor([7]).pin_memory().to(DEVICE, non_blocking=True)
    assert ctypes.c_int64.from_address(values.data_ptr()).value == -1
    assert (values + 1).item() == 8


def test_a_pinned_buffer_must_not_be_reused_before_a_wait():
    buffer = torch.ones(2).pin_memory()
    assert buffer.is_pinned() and not torch.ones(2).is_pinned()
    buffer.to(DEVICE, non_blocking=True)
    buffer.zero_()
    with pytest.raises(RuntimeError, match="overwritten"):
        synchronize()


def test_it_counts_the_copies_that_cross():
    with traffic() as crossed:
        values = torch.ones(4).to(DEVICE, non_blocking=True)
        values.clone()[:2].cpu()
        values[:1].cpu()
    assert (crossed.to_device, crossed.bytes_to_device) == (1, 16)
    assert (crossed.to_host, crossed.bytes_to_host, crossed.waits) == (2, 12, 2)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_plain_model_trains_as_on_the_cpu(sparse):
    here = nn.Sequential(nn.EmbeddingBag(9, 4, sparse=sparse), nn.Linear(4, 1))
    there, ids = copy.deepcopy(copy.deepcopy(here).to(DEVICE)), torch.randint(9, (5, 3))
    for model, device in (here, "cpu"), (there, DEVICE):
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
        for _ in range(2):
            model(ids.to(device)).square().mean().backward()
            optimizer.step()
    torch.save(there.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert {tensor.device for tensor in loaded.values()} == {DEVICE}
    torch.testing.assert_close(loaded, here.state_dict(), check_device=False)
