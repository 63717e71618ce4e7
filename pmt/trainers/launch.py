"""Starting trainers on Ray."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from pmt.store.sharded import connect

T = TypeVar("T")


def launch(
    function: Callable[[], T], trainers: int, *, gpus: float = 0, address: str | None = None
) -> T:
    """Call `function()` in Ray Train workers, and return rank 0's result.

    There are `trainers` workers. In each, torch.distributed is initialised with gloo, and the
    environment has `torchrun`'s variables, such as RANK. Create the `Sharded` storage and the model
    inside `function`. Rank 0 runs on this node if that has a free CPU.

    With `gpus=1`, each trainer gets a GPU of its own as its current CUDA device, and NCCL carries
    the tensors there. With a fraction, they are spread evenly over the idle GPUs, and gloo carries
    all tensors.

    If the program has not initialised Ray, this connects to the cluster at `address` or at
    RAY_ADDRESS, or else starts a private Ray. An exception in a trainer is raised here, and a
    trainer that dies raises `ShardError`.
    """
    if not isinstance(trainers, int) or trainers < 1:
        raise ValueError(f"trainers must be a positive integer, not {trainers!r}")
    if not isinstance(gpus, int | float) or not 0 <= gpus <= 1:
        raise ValueError(f"gpus is each trainer's share of a GPU, from 0 to 1, not {gpus!r}")
    connect(address)
    from pmt.trainers import ray_train

    return ray_train.fit(function, trainers, gpus)
