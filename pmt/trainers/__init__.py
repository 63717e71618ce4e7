"""Several trainers on one set of shards: starting them, and what they have to agree on."""

from pmt.store.sharded import Sharded
from pmt.trainers.coordinator import Coordinator, all_ranks, coordinator_of, once, restore
from pmt.trainers.launch import launch

Sharded.team_type = Coordinator

__all__ = ["all_ranks", "coordinator_of", "launch", "once", "restore"]
