"""Which of torch.distributed's collectives this process is in. Any thread may ask."""

from __future__ import annotations

import contextlib
import json
from typing import Any, NamedTuple

import torch


class Progress(NamedTuple):
    """One rank's progress in one process group."""

    size: int
    begun: int  # its collectives, sends and receives
    unfinished: bool  # whether one of its collectives still waits


def progress() -> dict[str, Progress]:
    """This rank's progress in each of its groups, by the group's name."""
    unfinished = unfinished_groups()
    return {
        name: Progress(size, begun, name in unfinished)
        for name, (size, begun) in process_groups().items()
    }


def waits_for(theirs: dict[str, Progress]) -> bool:
    """Whether this rank is in a collective that another, with that progress, has not joined."""
    for name, ours in progress().items():
        if other := theirs.get(name):
            # Sends and receives show only in the count, which in a larger group may differ anyway.
            ahead = ours.size == 2 and ours.begun > other.begun
            if ahead or (ours.unfinished and not other.unfinished):
                return True
    return False


def default_store() -> Any:
    """The key-value store through which the ranks found one another."""
    return torch.distributed.distributed_c10d._get_default_store()


def process_groups() -> dict[str, tuple[int, int]]:
    """The size of each of this rank's groups, and how many operations it has begun there."""
    groups: Any = torch.distributed.distributed_c10d._world.pg_names
    found = {}
    for group, name in list(groups.items()):
        with contextlib.suppress(RuntimeError):  # a backend that does not count
            found[name] = group.size(), group._get_sequence_number_for_group()
    return found


def unfinished_groups() -> set[str]:
    """The groups that have an unfinished collective, according to torch's flight recorders."""
    names = set()
    for recorder in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if dump := getattr(torch._C._distributed_c10d, recorder, None):
            entries = json.loads(dump(True, True)).get("entries", ())
            names |= {entry["process_group"][0] for entry in entries if not entry["retired"]}
    return names
