"""`ManagedTensor`, and the handlers that give torch's operations their meaning for it."""

# Importing a family of handlers registers them.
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
from pmt.tensor.tables import from_tensor, stats, table
from pmt.tensor.tensor import ManagedTensor, is_table, rebind, table_of, wrap

__all__ = [
    "ManagedTensor",
    "from_tensor",
    "is_table",
    "rebind",
    "stats",
    "table",
    "table_of",
    "wrap",
]
