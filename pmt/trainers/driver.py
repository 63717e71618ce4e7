"""The node of the program that called `launch` (Ray's driver), which will look for checkpoints."""

import os
from typing import Any

node: str | None = None
"""Its id, in a trainer that `launch` has started on another node."""


def sees(folder: os.PathLike[str]) -> bool:
    """Whether that node has a folder that this trainer has just made under a random name."""
    if node is None:
        return True
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    there = NodeAffinitySchedulingStrategy(node, soft=False)
    # Listing the parent refreshes what a network file system has cached.
    parent, name = os.path.split(folder)
    look: Any = ray.remote(lambda: os.path.isdir(parent) and name in os.listdir(parent))
    return bool(ray.get(look.options(num_cpus=0, scheduling_strategy=there).remote()))
