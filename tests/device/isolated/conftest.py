import pytest
import torch
from triton.runtime.interpreter import GridExecutor

from tests.device.standin import DEVICE, synchronize
from tests.device.stores import STORAGES


@pytest.fixture(params=STORAGES)
def storage(request, tmp_path):
    return STORAGES[request.param](tmp_path / "rows")


@pytest.fixture(autouse=True)
def copies_finish():
    """The last wait of a test reports any pinned buffer that was reused too early."""
    yield
    synchronize()


@pytest.fixture(autouse=True)
def kernels_follow_copies(monkeypatch):
    """As on a stream. The stand-in lands its copies before its own ops, which these are not."""
    run, scratch = GridExecutor.__call__, torch.empty(1, device=DEVICE)

    def in_order(*args, **options):
        scratch.zero_()
        return run(*args, **options)

    monkeypatch.setattr(GridExecutor, "__call__", in_order)
