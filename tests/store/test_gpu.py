"""What only a GPU can show. The contract suite has more cases marked `gpu`."""

import pytest
import torch
from torch import nn

import pmt
from tests.helpers import assert_same, twins


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_uvm_says_what_is_missing():
    with pytest.raises(pmt.Error, match=r"pmt.Uvm needs CUDA, and this torch"):
        pmt.Uvm()
    with pytest.raises(pmt.Error, match="needs a CUDA device"):
        pmt.Uvm("cpu")


def train_on_gpu(storage):
    managed, plain = twins(nn.Sequential(nn.EmbeddingBag(1000, 16), nn.Linear(16, 1)), storage)
    ids = torch.randint(0, 1000, (64, 5), device="cuda")
    for model in (managed.cuda(), plain.cuda()):
        optimizer = pmt.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            assert model[0](ids).is_cuda
            model(ids).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    assert_same(managed[0].weight, plain[0].weight, check_device=False)
    return managed[0].weight


@pytest.mark.gpu
def test_host_rows_stay_put_under_a_gpu_model(tmp_path):
    for storage in (pmt.Host(), pmt.Disk(tmp_path)):
        assert train_on_gpu(storage).device.type == "cpu"


@pytest.mark.gpu
@pytest.mark.parametrize("host_mapped", [False, True])
def test_uvm_rows_train_on_the_gpu_outside_torchs_allocator(host_mapped):
    storage = pmt.Uvm(host_mapped=host_mapped)
    assert train_on_gpu(storage).is_cuda
    size, before = min(2**28, torch.cuda.mem_get_info()[0] // 4), torch.cuda.memory_allocated()
    w = pmt.table(size // 256, 64, storage=storage).fill_(2)
    assert w[-1].cpu().eq(2).all() and torch.cuda.memory_allocated() - before < size // 8
