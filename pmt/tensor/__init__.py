"""`ManagedTensor`, and the handlers that give torch's operations their meaning for it."""

# ruff: noqa: F401
# Importing a family of handlers registers them.
from pmt.tensor import devices
from pmt.tensor.ops import (
    clipping,
    copying,
    factories,
    indexing,
    lookups,
    penalties,
    pickling,
    pointwise,
    products,
    reductions,
    sparse,
    state,
    views,
)
from pmt.tensor.retrieval import topk
from pmt.tensor.tables import from_tensor, held_ids, stats, table
from pmt.tensor.tensor import ManagedTensor, is_table, rebind, table_of, wrap
