"""A save and an export behind one interface, for tests that hold for both."""

import pytest
import torch

import pmt
from pmt.serving import describe


def save(path, extra, rows=9):
    pmt.save(path, pmt.Embedding(rows, 64), extra=extra)


def export(path, extra, rows=9):
    pmt.export(pmt.Embedding(rows, 64), (torch.tensor([1, 2]),), path, extra=extra)


def extra_at(path, write):
    """Verifies every byte."""
    return (pmt.checkpoint.describe if write is save else describe)(path).extra


both = pytest.mark.parametrize("write", [save, export])
