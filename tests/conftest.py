import gc
import os

import pytest
import torch

import pmt
from tests.helpers import TINY_CACHE, UvmOnCpu

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

pytest_plugins = ["tests.ray_fixtures", "tests.s3_fixtures"]


def in_process(*args, **options):
    from tests import ray_fixtures

    return ray_fixtures.in_process(*args, **options)


STORAGES = {
    "host": lambda path: pmt.Host(),
    "lazy": lambda path: pmt.Host(lazy=True),
    "disk": lambda path: pmt.Disk(path),
    "uvm-on-cpu": lambda path: UvmOnCpu("cpu"),
    "by-row": lambda path: in_process(3, by="row"),
    "by-table": lambda path: in_process(2, on=pmt.Disk(path, True, TINY_CACHE), by="table"),
}


@pytest.fixture(params=STORAGES)
def storage(request, tmp_path):
    """Each kind of store. The sharded ones route as on Ray, but within this process."""
    return STORAGES[request.param](tmp_path / "rows")


@pytest.fixture
def small_blocks(monkeypatch):
    """Make tiny tables span many blocks, and their larger slices too big to fetch."""
    monkeypatch.setattr("pmt.store.blocks.BLOCK_ELEMENTS", 32)
    monkeypatch.setattr("pmt.tensor.tensor.SLICE_ELEMENTS", 48)


@pytest.fixture
def quick_inductor():
    """Skip the trial builds and precompiled headers, which pay off only over many compilations."""
    from torch._inductor import config

    headers = {"cpp_cache_precompile_headers": False, "aot_inductor.precompile_headers": False}
    with config.patch({"cpp.vec_isa_ok": True, **headers}):
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    """The libraries and the collected tests last to the end, so the collector can skip them."""
    gc.freeze()
    gc.set_threshold(20_000)
