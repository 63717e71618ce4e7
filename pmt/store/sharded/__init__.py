"""Tables on Ray actors. Importing this package does not load Ray; starting a store does."""

from pmt.store.sharded.cluster import connect
from pmt.store.sharded.store import Sharded

__all__ = ["Sharded", "connect"]
