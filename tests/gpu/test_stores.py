"""What `Gpu` and `Uvm` need, and what only a GPU can show. The contract suite has more cases."""

import gc
import pickle
import sys

import pytest
import torch
from torch import nn

import pmt
from pmt.store import uvm
from tests.helpers import assert_same, twins

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")

STORES = {
    "gpu": lambda path: pmt.Gpu(),
    "uvm": lambda path: pmt.Uvm(),
    "host-mapped": lambda path: pmt.Uvm(host_mapped=True),
    "host": lambda path: pmt.Host(),
    "lazy": lambda path: pmt.Host(lazy=True),
    "disk": pmt.Disk,
}


@without_gpu
@pytest.mark.parametrize("kind", [pmt.Gpu, pmt.Uvm])
def test_a_store_says_what_is_missing(kind, monkeypatch):
    with pytest.raises(pmt.Error, match=rf"pmt.{kind.__name__} needs CUDA, and this torch"):
        kind()
    with pytest.raises(pmt.Error, match="needs a CUDA device"):
        kind("cpu")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(pmt.Error, match="cannot use 'cuda:1': this process sees 1 GPU"):
        kind("cuda:1")
    assert repr(pickle.loads(pickle.dumps(kind("cuda:0")))) == repr(kind("cuda:0"))
    assert pmt.Sharded(2, on=kind("cuda:0")).resources == {"GPU": 1}
    assert pmt.Sharded(2, on=kind("cuda:0"), resources={"GPU": 0.5}).resources == {"GPU": 0.5}
    for name in [name for name in sys.modules if name.startswith(("pmt.store.gpu.", "triton"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(pmt.Error, match=rf"pmt.{kind.__name__} needs Triton"):
        kind("cuda:0")


@without_gpu
@pytest.mark.parametrize("host_mapped", [False, True])
def test_unified_memory_says_why_it_cannot_be_had(host_mapped, monkeypatch):
    """CUDA's real bindings take the arguments, and then find no driver."""
    with pytest.raises(pmt.Error, match=r"cuda(MallocManaged|HostAlloc) gave cudaError"):
        uvm._Block(64, 0, host_mapped)
    with pytest.raises(pmt.Error, match=r"cudaMemAdvise\w* gave cudaError"):
        uvm._keep_on_host(4096, 64, 0)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(pmt.Error, match="needs the package cuda-bindings"):
        uvm._Block(64, 0, host_mapped)


@pytest.mark.gpu
@pytest.mark.parametrize("name", STORES)
def test_a_gpu_model_trains_saves_and_exports(name, tmp_path):
    storage = STORES[name](tmp_path / "rows")
    managed, plain = twins(nn.Sequential(nn.EmbeddingBag(1000, 64), nn.Linear(64, 1)), storage)
    ids = torch.randint(0, 1000, (64, 5), device="cuda")
    for model in (managed.cuda(), plain.cuda()):
        optimizer, scaler = pmt.optim.SGD(model.parameters(), lr=0.1), torch.GradScaler()
        for step in range(4):
            optimizer.zero_grad()
            assert model[0](ids).is_cuda
            scaler.scale(model(ids).square().mean()).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
    assert managed[0].weight.device == storage.device
    assert_same(managed[0].weight, plain[0].weight, check_device=False)
    with pytest.raises(IndexError, match="id 1000 is out of range"):
        managed(ids * 0 + 1000)

    pmt.save(tmp_path / "checkpoint", managed)
    nn.init.zeros_(managed[0].weight)
    pmt.load(tmp_path / "checkpoint", managed)
    pmt.export(managed, (ids,), tmp_path / "export")
    assert_same(pmt.load_exported(tmp_path / "export")(ids), plain(ids).cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("host_mapped", [False, True])
def test_uvm_rows_are_outside_torchs_allocator_and_are_freed(host_mapped):
    size, before = min(2**28, torch.cuda.mem_get_info()[0] // 4), torch.cuda.memory_allocated()
    w = pmt.table(size // 256, 64, storage=pmt.Uvm(host_mapped=host_mapped)).fill_(2)
    assert w[-1].cpu().eq(2).all() and torch.cuda.memory_allocated() - before < size // 8

    def blocks():
        gc.collect()
        return sum(type(each) is uvm._Block for each in gc.get_objects())

    held = blocks()
    del w
    assert blocks() == held - 1


@pytest.mark.gpu
def test_a_table_too_large_for_the_gpu_is_refused():
    with pytest.raises(pmt.Error, match="does not fit in the memory of cuda"):
        pmt.table(2**36, 64, storage=pmt.Gpu())
