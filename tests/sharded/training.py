"""A small click model and its training loop, the same for one trainer and for several."""

import contextlib
import os
import signal
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import pmt
from pmt.checkpoint import is_checkpoint

TABLES = {"user": (3000, 64), "item": (200, 64), "flag": (2, 64)}
LONGEST = {"user": 1, "item": 12, "flag": 1}
BATCH, MICRO_BATCHES = 256, 2


class Model(nn.Module):
    def __init__(self, storage):
        super().__init__()
        torch.manual_seed(0)
        self.tables = pmt.EmbeddingBagCollection(TABLES, storage=storage)
        self.head = nn.Linear(3 * 64, 1)

    def forward(self, ids, offsets):
        return self.head(self.tables(ids, offsets).tanh())[:, 0]


def ranks():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def batch(number):
    """This trainer's share of a global batch."""
    generator = torch.Generator().manual_seed(number)
    rank, size = ranks()
    own = slice(rank * BATCH // size, (rank + 1) * BATCH // size)
    ids, lengths = [], []
    for name, (rows, _) in TABLES.items():
        length = torch.randint(LONGEST[name] + 1, (BATCH,), generator=generator)[own]
        padded = torch.randint(rows, (BATCH, LONGEST[name]), generator=generator)[own]
        ids.append(padded[torch.arange(LONGEST[name]) < length[:, None]])
        lengths.append(length)
    labels = torch.rand(BATCH, generator=generator).round()[own]
    return torch.cat(ids), F.pad(torch.cat(lengths).cumsum(0), (1, 0)), labels


def weights(model):
    return {
        name: value.full_tensor() if isinstance(value, pmt.ManagedTensor) else value.clone()
        for name, value in model.state_dict().items()
    }


def train(storage, steps=6, folder=None, faults=(), make_optimizer=pmt.optim.RowWiseAdagrad):
    """Train with accumulation and clipping, going back to a checkpoint after each lost shard.

    It starts from the checkpoint in `folder`, if there is one.
    `faults` maps a step to a function of the model, which is called between forward and backward.
    Returns the final weights, and each ShardError with the seconds that it took to come.
    """
    model, faults, losses = Model(storage), dict(faults), []
    wrapped = pmt.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = make_optimizer(model.parameters(), lr=0.05)
    step = pmt.load(folder, model, optimizer) if folder and is_checkpoint(folder) else 0
    while step < steps:
        try:
            if folder and step % 2 == 0:
                pmt.save(folder, model, optimizer, extra=step)
            for micro in range(MICRO_BATCHES):
                ids, offsets, labels = batch(step * MICRO_BATCHES + micro)
                local = micro < MICRO_BATCHES - 1 and wrapped is not model
                with wrapped.no_sync() if local else contextlib.nullcontext():
                    loss = F.binary_cross_entropy_with_logits(wrapped(ids, offsets), labels)
                    if step in faults:
                        faults.pop(step)(model)
                        struck = time.monotonic()
                    loss.backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.05) > 0.05
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            step += 1
        except pmt.ShardError as error:
            losses.append((str(error), time.monotonic() - struck))
            step = pmt.load(folder, model, optimizer)
    return weights(model), losses


def signal_shard(shard, number):
    """A fault in which the first trainer sends a signal to a shard."""

    def fault(model):
        if dist.is_initialized():
            dist.barrier()  # so that it strikes all trainers at the same point
        if ranks()[0] == 0:
            os.kill(pmt.stats(model.tables.embedding_bags.user.weight)[shard].pid, number)

    return fault


KILL, STOP = signal_shard(1, signal.SIGKILL), signal_shard(2, signal.SIGSTOP)
