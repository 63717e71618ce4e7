"""Restoring a checkpoint. Everything is verified and matched before anything changes."""

import logging
import warnings
from contextlib import closing
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pmt import atomic, background, trainers
from pmt.checkpoint import live
from pmt.checkpoint.chunks import Chunk, SavedTable
from pmt.checkpoint.folder import Checkpoint, open_checkpoint
from pmt.checkpoint.plan import LoadPlan
from pmt.files import Location, PathLike, location_of
from pmt.files.manifest import again_if_replaced
from pmt.nn.holders import note_padding_rows
from pmt.pauses import changing
from pmt.snapshot import unwrap
from pmt.trainers import messages

_PURPOSE = "load a checkpoint"

# The first rank opens a checkpoint and describes it to the others, who need not see its files.
messages.register(Checkpoint)
messages.register(SavedTable)
messages.register(Chunk)
messages.register(Location, lambda folder: [str(folder)], location_of)


def load(
    path: PathLike, model: nn.Module, optimizer: live.Optimizers = None, *, strict: bool = True
) -> Any:
    """Restore a model and its optimizers, and return the `extra` that was saved.

    It first waits for this process's background writes. Gradients are dropped, and lost shards are
    replaced. A load that stops halfway leaves tables that refuse all use until the next one. If a
    save replaces the checkpoint meanwhile, the load starts again with the new one. With several
    trainers, every rank calls this.

    Args:
        path: The folder or URL of a checkpoint, which may be a delta.
        model: The model. Its tables may be in any storage, or plain tensors.
        optimizer: One optimizer, or a list of them.
        strict: If false, tables may have more or fewer rows than in the checkpoint, and tensors may
            be new or gone. What the checkpoint lacks keeps its value, except that a lazy table
            takes its initialiser. One warning lists the differences.

    Raises:
        pmt.CheckpointError: The checkpoint is missing, damaged or does not fit. Nothing changes.

    Example:
        >>> pmt.save("checkpoint", pmt.Embedding(100, 8), extra={"step": 7})
        >>> pmt.load("checkpoint", pmt.Embedding(100, 8))
        {'step': 7}
    """
    model, optimizers = unwrap(model), live.as_list(optimizer)
    note_padding_rows(model)
    background.wait()
    return again_if_replaced(partial(_load, location_of(path), model, optimizers, strict))


def _load(folder: Location, model: nn.Module, optimizers: list[Optimizer], strict: bool) -> Any:
    state = model.state_dict(keep_vars=True)
    stores = live.stores_of(state.values())
    for store in stores:
        store.restore([], lambda: None)  # so that state can be made on new shards
    checkpoint = trainers.once(stores, partial(open_checkpoint, folder), _PURPOSE)
    plan = LoadPlan(folder, checkpoint.manifest, strict)
    with closing(plan.staging):
        _restore(plan, checkpoint, model, state, optimizers)
    logging.getLogger("pmt.checkpoint").info("loaded the checkpoint in %s", folder)
    return checkpoint.extra


def _restore(
    plan: LoadPlan,
    checkpoint: Checkpoint,
    model: nn.Module,
    state: dict[str, Any],
    optimizers: list[Optimizer],
) -> None:
    folder, stores = plan.folder, live.stores_of(state.values())
    plan.match_model(model, state, checkpoint.model)
    if optimizers and len(optimizers) != len(checkpoint.optimizers):
        saved, given = len(checkpoint.optimizers), len(optimizers)
        raise plan.mismatch(f"it has the state of {saved} optimizers, and {given} were given")
    states = list(map(partial(plan.match_optimizer, model), optimizers, checkpoint.optimizers))
    if checkpoint.unverified:
        trainers.once(stores, partial(plan.fetch, checkpoint.unverified, True), _PURPOSE)
        plan.fetch(checkpoint.unverified, False)
    if plan.differences:  # first, in case warnings are errors
        text = f"the checkpoint {folder} differs from the model: {'; '.join(plan.differences)}"
        warnings.warn(text, stacklevel=5)

    changed = [*(table for table, _ in plan.tables()), *optimizers]

    def rewrite() -> None:
        atomic.mark_consistent(changed)
        model.zero_grad(set_to_none=True)
        plan.read_rows(stores)
        model.load_state_dict(state, strict=False)
        for each, its_state in zip(optimizers, states, strict=True):
            each.load_state_dict(its_state)

    atomic.commit("pmt.load", changed, partial(changing, (model, changed), rewrite))
