"""Tables on Ray actors. Importing this package does not load Ray; starting a store does."""

from pmt.store.sharded.launch import connect, launch
from pmt.store.sharded.store import Sharded

__all__ = ["Sharded", "connect", "launch"]
