"""Several trainers: starting them, and running something once for all of them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from pmt.store.base import Store
from pmt.store.sharded import connect
from pmt.store.sharded.group import messages
from pmt.store.sharded.group.barrier import TIMEOUT, TrainerGroup
from pmt.store.sharded.group.watchdog import has_peers

__all__ = ["all_ranks", "has_peers", "launch", "messages", "once"]

T = TypeVar("T")


def once(stores: Sequence[Store], action: Callable[[], T], purpose: str = "act once for all") -> T:
    """`Store.run_once`, for the trainers that share any of several stores."""
    for store in stores:
        action = functools.partial(store.run_once, action, purpose)
    return action()


@contextlib.contextmanager
def all_ranks(
    stores: Sequence[Store], purpose: str
) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Enter a block with all ranks, or raise. Yields a `once` that needs no shared store."""
    if any(store.trainers > 1 for store in stores):
        once(stores, lambda: None, purpose)
        yield functools.partial(once, stores, purpose=purpose)
        return
    group = TrainerGroup(TIMEOUT, purpose)
    try:
        group.barrier(None, purpose)
        yield functools.partial(group.run_on_first, None)
    finally:
        group.destroy()


def launch(
    function: Callable[[], T], trainers: int, *, gpus: float = 0, address: str | None = None
) -> T:
    """Call `function()` in several Ray Train workers, and return rank 0's result.

    Each has torch.distributed initialised, and `torchrun`'s variables, such as RANK. Rank 0 runs on
    this node if that has a free CPU.

    Args:
        function: The training program, which must create the `Sharded` storage and the model.
        trainers: The number of workers.
        gpus: Each trainer's share of a GPU. With 1, that GPU is its current device, and NCCL
            carries CUDA tensors. Fractions are spread evenly over the idle GPUs, and use gloo.
        address: The cluster to use unless Ray is initialised. Default: RAY_ADDRESS, or else a
            private Ray on this machine.

    Raises:
        ShardError: If the trainers cannot start, or one dies. A trainer's exception is raised too.
        ValueError: If `trainers` or `gpus` is out of range.

    Example:
        >>> pmt.launch(torch.distributed.get_world_size, trainers=2)  # doctest: +SKIP
        2
    """
    if not isinstance(trainers, int) or trainers < 1:
        raise ValueError(f"trainers must be a positive integer, not {trainers!r}")
    if not isinstance(gpus, int | float) or not 0 <= gpus <= 1:
        raise ValueError(f"gpus is each trainer's share of a GPU, from 0 to 1, not {gpus!r}")
    connect(address)
    from pmt.trainers import ray_train

    return ray_train.fit(function, trainers, gpus)
