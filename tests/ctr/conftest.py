import pytest

from pmt.exporter.report import Difference, Report
from tests.ctr.logs import HEADER, as_text, write
from tests.ctr.runs import ROWS, train


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    return write(tmp_path_factory.mktemp("log") / "shop.csv", as_text([HEADER, *ROWS]))


@pytest.fixture(scope="session")
def reference(log, tmp_path_factory):
    """The folder of a run that nothing disturbed."""
    out = tmp_path_factory.mktemp("reference")
    assert train(log, out) == 0
    return out


@pytest.fixture
def without_export(reference, monkeypatch):
    """Tracing takes most of a small run's time, so tests of training alone leave it out."""
    report = Report(0, 0.0, outputs={"output": Difference(0.0, 0.0)})
    monkeypatch.setattr("pmt.export", lambda *_, **__: report)
