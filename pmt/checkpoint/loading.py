"""Restoring a checkpoint. Everything is verified and matched before anything changes."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pmt import atomic, trainers
from pmt.checkpoint import live
from pmt.checkpoint.chunks import Chunk, SavedTable
from pmt.checkpoint.folder import Checkpoint, open_checkpoint
from pmt.checkpoint.plan import Plan
from pmt.files import Location, PathLike, location_of
from pmt.files.manifest import again_if_replaced
from pmt.trainers import messages

# The first rank opens a checkpoint and describes it to the others, who need not see its files.
messages.register(Checkpoint)
messages.register(SavedTable)
messages.register(Chunk)
messages.register(Location, lambda place: [str(place)], location_of)


def load(
    path: PathLike, model: nn.Module, optimizer: live.Optimizers = None, *, strict: bool = True
) -> Any:
    """Restore a model, and one optimizer or a list of them, and return the `extra` that was saved.

    The tables may be in any storage, or plain tensors. Gradients are dropped, and lost shards are
    replaced. A damaged or mismatched checkpoint raises `CheckpointError` before anything changes.
    A load that stops halfway leaves tables that refuse all use until the next one.
    If a save replaces the checkpoint meanwhile, the load starts again with the new one.
    With several trainers, every rank calls this.

    With `strict=False`, tables may have more or fewer rows than in the checkpoint, and tensors may
    be new or gone. What it lacks keeps its value, except that a lazy table takes its initialiser.
    One warning lists the differences.
    """
    model, optimizers = live.unwrap(model), live.as_list(optimizer)
    return again_if_replaced(partial(_load, location_of(path), model, optimizers, strict))


def _load(folder: Location, model: nn.Module, optimizers: list[Optimizer], strict: bool) -> Any:
    state = model.state_dict(keep_vars=True)
    stores = live.stores_of(state.values())
    for store in stores:
        store.restore([], lambda: None)  # so that state can be made on new shards
    checkpoint = trainers.once(stores, partial(open_checkpoint, folder), "load a checkpoint")

    plan = Plan(folder, checkpoint.manifest, strict)
    plan.match_model(model, state, checkpoint.model)
    if optimizers and len(optimizers) != len(checkpoint.optimizers):
        raise plan.mismatch(
            f"it has the state of {len(checkpoint.optimizers)} optimizers, "
            f"and {len(optimizers)} were given"
        )
    states = list(map(partial(plan.match_optimizer, model), optimizers, checkpoint.optimizers))
    if plan.differences:  # first, in case warnings are errors
        text = f"the checkpoint {folder} differs from the model: {'; '.join(plan.differences)}"
        warnings.warn(text, stacklevel=4)

    things = [*(table for table, _ in plan.tables()), *optimizers]

    def rewrite() -> None:
        atomic.mark_consistent(things)
        model.zero_grad(set_to_none=True)
        plan.read_rows(stores)
        model.load_state_dict(state, strict=False)
        for each, its_state in zip(optimizers, states, strict=True):
            each.load_state_dict(its_state)

    atomic.commit("pmt.load", things, rewrite)
    return checkpoint.extra
