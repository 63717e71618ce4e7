"""`ManagedTensor`, and the handlers that give torch's operations their meaning for it."""

# Importing a family of handlers registers them.
from pmt.tensor import devices  # noqa: F401
from pmt.tensor.ops import (  # noqa: F401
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

__all__ = [
    "ManagedTensor",
    "from_tensor",
    "held_ids",
    "is_table",
    "rebind",
    "stats",
    "table",
    "table_of",
    "topk",
    "wrap",
]
