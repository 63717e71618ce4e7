"""Several trainers on one set of shards: starting them, and what they have to agree on."""

from pmt.store.sharded import Sharded
from pmt.trainers.coordinator import Coordinator, coordinator_of, once, restore
from pmt.trainers.launch import launch

Sharded.find_team = Coordinator

__all__ = ["coordinator_of", "launch", "once", "restore"]
