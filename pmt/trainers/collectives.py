"""Which of torch.distributed's collectives this process is in. Any thread may ask."""

from __future__ import annotations

from typing import NamedTuple

from pmt.internals import process_groups, unfinished_groups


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
