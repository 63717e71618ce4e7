import pytest

from tests.device.standin import synchronize
from tests.device.stores import STORAGES


@pytest.fixture(params=STORAGES)
def storage(request, tmp_path):
    return STORAGES[request.param](tmp_path / "rows")


@pytest.fixture(autouse=True)
def copies_finish():
    """The last wait of a test reports any pinned buffer that was reused too early."""
    yield
    synchronize()
