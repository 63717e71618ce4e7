"""Which of torch.distributed's collectives this process is in. Any thread may ask."""

from __future__ import annotations

import contextlib
import json
from typing import Any, NamedTuple

import torch.distributed as dist


class Progress(NamedTuple):
    """One rank's progress in one process group."""

    size: int
    begun: int  # its collectives, sends and receives
    unfinished: bool  # whether one of its collectives still waits


def default_store() -> Any:
    """The key-value store through which the ranks found one another."""
    return dist.distributed_c10d._get_default_store()


def progress() -> dict[str, Progress]:
    """This rank's progress in each of its groups, by the group's name."""
    unfinished, found = _unfinished(), {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with contextlib.suppress(RuntimeError):  # a backend that does not count
            begun = group._get_sequence_number_for_group()
            found[name] = Progress(group.size(), begun, name in unfinished)
    return found


def waits_for(theirs: dict[str, Progress]) -> bool:
    """Whether this rank is in a collective that another, with that progress, has not joined."""
    for name, ours in progress().items():
        if other := theirs.get(name):
            # Sends and receives show only in the count, which in a larger group may differ anyway.
            ahead = ours.size == 2 and ours.begun > other.begun
            if ahead or (ours.unfinished and not other.unfinished):
                return True
    return False


def _unfinished() -> set[str]:
    """The groups that have an unfinished collective, according to torch's flight recorders."""
    from torch import _C

    names = set()
    for recorder in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if dump := getattr(_C._distributed_c10d, recorder, None):
            entries = json.loads(dump(True, True)).get("entries", ())
            names |= {entry["process_group"][0] for entry in entries if not entry["retired"]}
    return names
