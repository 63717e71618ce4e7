"""A click-through model whose tables are on two Ray shards, with checkpoints.

It shows how to hash raw values to ids, look up several tables in one call, and resume a run.

    python examples/ctr_on_shards.py run --steps 100
    python examples/ctr_on_shards.py run --steps 200    # continues from step 100

The shards start in a private Ray on this machine. To use a cluster, set RAY_ADDRESS.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pmt

ROWS, DIM = 2**40, 16  # the tables are lazy, so only the rows that are trained take memory
FEATURES = {"user": 1000, "ad": 200, "site": 20}  # and their numbers of values in the made-up log
SAVE_EVERY = 50


def make_batch(seed: int, size: int = 256) -> tuple[dict[str, list[str]], Tensor]:
    """Made-up columns of strings, and labels. Each value raises or lowers the chance of a click."""
    random = torch.Generator().manual_seed(seed)
    columns, logits = {}, torch.zeros(size)
    for name, count in FEATURES.items():
        values = torch.randint(count, (size,), generator=random)
        columns[name] = [f"{name}-{value}" for value in values.tolist()]
        logits += 2 * values.sin()
    return columns, torch.bernoulli(logits.sigmoid(), generator=random)


def encode(columns: dict[str, list[str]]) -> tuple[Tensor, Tensor]:
    """The ids, feature by feature, and the offsets of their bags. Here each bag has one id."""
    ids = pmt.hash_ids([columns[name] for name in FEATURES], ROWS).flatten()
    return ids, torch.arange(len(ids) + 1)


class ClickModel(nn.Module):
    def __init__(self, storage: pmt.Sharded) -> None:
        super().__init__()
        shapes = dict.fromkeys(FEATURES, (ROWS, DIM))
        self.tables = pmt.EmbeddingBagCollection(shapes, storage=storage)
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=0.01)
        self.top = nn.Sequential(nn.Linear(len(FEATURES) * DIM, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return self.top(self.tables(ids, offsets)).squeeze(1)


def main(checkpoint: str, steps: int) -> None:
    torch.manual_seed(0)
    with pmt.Sharded(2, on=pmt.Host(lazy=True)) as storage:
        model = ClickModel(storage)
        optimizer = pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.05)
        done = 0
        if pmt.checkpoint.is_checkpoint(checkpoint):
            done = pmt.load(checkpoint, model, optimizer)["step"]
            print(f"resumed after step {done}")

        for step in range(done + 1, steps + 1):
            columns, labels = make_batch(seed=step)  # so a resumed run gets the same batches
            F.binary_cross_entropy_with_logits(model(*encode(columns)), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % SAVE_EVERY == 0 or step == steps:
                pmt.save(checkpoint, model, optimizer, extra={"step": step})

        columns, labels = make_batch(seed=0, size=10_000)
        with torch.no_grad():
            loss = F.binary_cross_entropy_with_logits(model(*encode(columns)), labels)
        print(f"held-out log loss: {loss:.3f} (guessing gives 0.693)")
        for name, shards in pmt.stats(model).items():
            print(f"rows of {name} on each shard: {[shard.rows for shard in shards]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a click-through model on two shards.")
    parser.add_argument("checkpoint", help="a folder or a URL")
    parser.add_argument("--steps", type=int, default=200)
    main(**vars(parser.parse_args()))
