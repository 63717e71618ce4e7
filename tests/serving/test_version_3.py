"""Exports that were written once must open for ever. Never regenerate the fixture.

It searches a lazy table, without the history and the padding row 0. The delta rewrites row 3, adds
row 9 and evicts row 2**39. Each `extra` has what the live model gave, with -100 for -inf.
"""

from pathlib import Path

import pytest
import torch

import pmt


@pytest.mark.parametrize("name", ["base", "delta"])
def test_a_version_3_export_still_serves(name):
    served = pmt.load_exported(Path(__file__).parent / "version_3" / name)
    scores, ids = served(torch.tensor(served.extra["history"]))
    assert ids.tolist() == served.extra["ids"]
    torch.testing.assert_close(scores.clamp(min=-100), torch.tensor(served.extra["scores"]))
