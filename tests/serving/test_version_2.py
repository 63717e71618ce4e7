"""Exports that were written once must open for ever. Never regenerate the fixture.

It is a lazy, quantised table under a layer. The delta rewrites row 3, adds row 9 and evicts row
2**39. Each `extra` has ids, and what the live model gave for them.
"""

from pathlib import Path

import pytest
import torch

import pmt
from bench.serving import torch_alone

FIXTURE = Path(__file__).parent / "version_2"


def assert_serves(serve, extra):
    found = serve(torch.tensor(extra["ids"]))
    torch.testing.assert_close(found, torch.tensor(extra["results"]), rtol=0, atol=0.01)


@pytest.mark.parametrize("name", ["base", "delta"])
def test_a_version_2_export_still_serves(name):
    served = pmt.load_exported(FIXTURE / name)
    assert_serves(served, served.extra)


def test_it_serves_with_torch_alone_and_takes_its_delta():
    served = pmt.load_exported(FIXTURE / "base")
    before = served.extra
    assert_serves(torch_alone(FIXTURE / "base"), before)
    served.update(FIXTURE / "delta")
    assert served.extra != before
    assert_serves(served, served.extra)
