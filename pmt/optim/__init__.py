"""Optimizers that update a managed table in one fused pass, where its rows are."""

from pmt.optim import builtin  # noqa: F401  # importing it lets torch's optimizers run fused
from pmt.optim.rules import FTRL, SGD, Adagrad, LazyAdam, RowWiseAdagrad

__all__ = ["FTRL", "SGD", "Adagrad", "LazyAdam", "RowWiseAdagrad"]
