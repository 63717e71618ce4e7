"""Exports that were written once must open for ever. Never regenerate the fixture."""

from pathlib import Path

import torch

import pmt
from pmt.serving import describe

FIXTURE = Path(__file__).parent / "version_1"


def test_a_version_1_export_still_serves():
    """It is a lazy, quantised table. Its `extra` has ids, written and not, and their rows."""
    served = pmt.load_exported(FIXTURE)
    rows = served(torch.tensor(served.extra["ids"]))
    torch.testing.assert_close(rows, torch.tensor(served.extra["rows"]))
    (table,) = describe(FIXTURE).tables
    assert (table.rows, table.lazy, table.stored_rows) == (2**40, True, 1)
