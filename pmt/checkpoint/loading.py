"""Restoring a checkpoint. Everything is verified and matched before anything changes."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pmt import atomic, trainers
from pmt.checkpoint import live, spread, transfer
from pmt.checkpoint.chunks import SavedTable
from pmt.checkpoint.folder import FORMAT, open_checkpoint
from pmt.checkpoint.manifest import again_if_replaced
from pmt.checkpoint.places import PathLike, Place, place_at
from pmt.errors import CheckpointError
from pmt.internals import pytree
from pmt.optim import RowWiseAdagrad
from pmt.optim.base import FusedOptimizer
from pmt.store.base import Spec, Store, Table
from pmt.tensor import ManagedTensor, is_table, table_of, wrap

Saved = SavedTable | Tensor


def load(path: PathLike, model: nn.Module, optimizer: live.Optimizers = None) -> Any:
    """Restore a model, and one optimizer or a list of them, and return the `extra` that was saved.

    The tables may be in any storage, or plain tensors. Gradients are dropped, and lost shards are
    replaced. A damaged or mismatched checkpoint raises `CheckpointError` before anything changes.
    A load that stops halfway leaves tables that refuse all use until the next one.
    If a save replaces the checkpoint meanwhile, the load starts again with the new one.
    With several trainers, every rank calls this.
    """
    model, optimizers = live.unwrap(model), live.as_list(optimizer)
    return again_if_replaced(partial(_load, place_at(path), model, optimizers))


def _load(folder: Place, model: nn.Module, optimizers: list[Optimizer]) -> Any:
    state = model.state_dict(keep_vars=True)
    stores = live.stores_of(state.values())
    for store in stores:
        trainers.restore(store, [], lambda: None)  # so that state can be made on new shards
    checkpoint = trainers.once(stores, partial(open_checkpoint, folder))

    plan = _Plan(folder, checkpoint.manifest)
    plan.match_model(model, state, checkpoint.model)
    if optimizers and len(optimizers) != len(checkpoint.optimizers):
        raise plan.mismatch(
            f"it has the state of {len(checkpoint.optimizers)} optimizers, "
            f"and {len(optimizers)} were given"
        )
    states = list(map(partial(plan.match_optimizer, model), optimizers, checkpoint.optimizers))

    things = [*(table for table, _ in plan.tables()), *optimizers]

    def rewrite() -> None:
        atomic.mend(things)
        model.zero_grad(set_to_none=True)
        plan.read_rows(stores)
        model.load_state_dict(state, strict=False)
        for each, its_state in zip(optimizers, states, strict=True):
            each.load_state_dict(its_state)

    atomic.commit("pmt.load", things, rewrite)
    return checkpoint.extra


class _Plan:
    """Pairs what a checkpoint holds with where it goes."""

    def __init__(self, folder: Place, manifest: dict[str, Any]) -> None:
        self.folder = folder
        self.following = partial(FORMAT.following, folder, manifest)
        self.rows: list[tuple[Tensor, Saved]] = []  # pairs that have a table on either side
        self.weights: dict[Table, Table] = {}  # of the lazy state of pmt's optimizers

    def tables(self) -> list[tuple[Table, Saved]]:
        return [(table_of(t), saved) for t, saved in self.rows if isinstance(t, ManagedTensor)]

    @torch.no_grad()
    def read_rows(self, stores: list[Store]) -> None:
        for store in stores:
            rows = [(table, saved) for table, saved in self.tables() if table.store is store]
            read = partial(self._read_tables, rows)
            trainers.restore(store, [table for table, _ in rows], read)
        for target, saved in self.rows:
            if isinstance(target, ManagedTensor):
                torch.autograd.graph.increment_version(target)
            elif isinstance(saved, SavedTable):
                self._read_tensor(target, saved)

    def _read_tables(self, rows: list[tuple[Table, Saved]]) -> None:
        with self.following():
            transfer.read_tables(rows, self.weights)

    def _read_tensor(self, target: Tensor, saved: SavedTable) -> Tensor:
        with self.following():
            return transfer.read_tensor(target, saved)

    def _whole(self, saved: Any) -> Any:
        if not isinstance(saved, SavedTable):
            return saved
        return self._read_tensor(torch.empty(saved.shape, dtype=saved.dtype, device="cpu"), saved)

    def mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(f"the checkpoint {self.folder} does not fit: {reason}")

    def match_model(self, model: nn.Module, state: dict[str, Any], saved: dict[str, Any]) -> None:
        """Turn the model's own state_dict into the one to load, which lacks the tables."""
        self._match_names([live.plain_name(key) for key in state], saved, "the model")
        first_names: dict[int, str] = {}
        own = {live.identity(tensor) for tensor in (*model.parameters(), *model.buffers())}
        for key, target in list(state.items()):
            name = live.plain_name(key)
            if not isinstance(target, Tensor) or key.endswith("_extra_state"):
                state[key] = _own(saved[name])
                continue
            source, managed = saved[name], isinstance(target, ManagedTensor)
            if target.is_meta:
                raise self.mismatch(f"'{name}' is on the meta device, which holds no values")
            if not nn.parameter.is_lazy(target) and _kind(source) != _kind(target):
                raise self.mismatch(
                    f"'{name}' is {_kind(source)} in it, and {_kind(target)} in the model"
                )
            first = first_names.setdefault(live.identity(target), name)
            if saved[first] is not source:
                raise self.mismatch(f"'{first}' and '{name}' are tied in the model, but not in it")
            if spread.is_spread(target):
                state[key] = spread.like(target, self._whole(source))
            elif managed or isinstance(source, SavedTable):
                if live.identity(target) in own:  # else it is a copy, made by a state_dict hook
                    del state[key]
                if first == name:
                    self.rows.append((target, source))
            else:
                state[key] = source

    def match_optimizer(
        self, model: nn.Module, optimizer: Optimizer, saved: dict[str, Any]
    ) -> dict[str, Any]:
        """Make the state_dict to load, whose tables are still to be filled."""
        kind, groups = type(optimizer).__name__, live.parameter_names(model, optimizer)
        if saved["type"] != kind:
            raise self.mismatch(f"its optimizer is {saved['type']}, not {kind}")
        if len(saved["param_groups"]) != len(groups):
            raise self.mismatch(
                f"its optimizer has {len(saved['param_groups'])} groups, not {len(groups)}"
            )
        state: dict[int, Any] = {}
        loaded: dict[str, Any] = {**saved, "state": state, "param_groups": []}
        del loaded["type"]
        count = 0
        for names, group, old in zip(
            groups, optimizer.param_groups, saved["param_groups"], strict=True
        ):
            self._match_names(names, old["params"], "the optimizer's group")
            numbers = list(range(count, count := count + len(names)))
            loaded["param_groups"].append({**_own(old), "params": numbers})
            for number, name, p in zip(numbers, names, group["params"], strict=True):
                if name in saved["state"]:
                    state[number] = {
                        key: self._state(optimizer, name, p, key, value)
                        for key, value in saved["state"][name].items()
                    }
        return loaded

    def _state(self, optimizer: Optimizer, name: str, p: Tensor, key: str, saved: Any) -> Any:
        """One value of a parameter's state. What has a row for each of its rows goes beside it."""
        if spread.is_spread(p):
            return spread.like(p, _own(self._whole(saved)))
        if not isinstance(saved, Saved) or len(saved.shape) != 2 or saved.shape[0] != p.shape[0]:
            return _own(saved)
        spec, managed = Spec(p.shape[0], saved.shape[1], saved.dtype), is_table(p)
        if isinstance(optimizer, RowWiseAdagrad) and spec.dim != (1 if managed else p.shape[1]):
            raise self.mismatch(
                f"'{name}' is managed on one side and plain on the other, and RowWiseAdagrad keeps "
                "different state for the two; load it without the optimizer"
            )
        target = optimizer.state.get(p, {}).get(key)
        if not managed:
            if not isinstance(saved, SavedTable):
                return _own(saved)
            target = torch.empty(saved.shape, dtype=saved.dtype, device=p.device)
        elif not _suits(target, spec, weight := table_of(p)):
            # Stock optimizers rely on lazy state to leave untouched rows alone.
            was_lazy = isinstance(saved, SavedTable) and saved.init is not None
            lazy = weight.lazy or (was_lazy and not isinstance(optimizer, FusedOptimizer))
            target = wrap(weight.store.create(spec, lazy=lazy, beside=weight))
        if managed and isinstance(optimizer, FusedOptimizer) and table_of(target).lazy:
            self.weights[table_of(target)] = table_of(p)
        self.rows.append((target, saved))
        return target

    def _match_names(self, ours: Collection[str], saved: Collection[str], owner: str) -> None:
        if missing := set(ours) - set(saved):
            raise self.mismatch(f"it lacks {_some(missing)} of {owner}")
        if unexpected := set(saved) - set(ours):
            raise self.mismatch(f"it has {_some(unexpected)}, which {owner} lacks")


def _suits(state: Any, spec: Spec, weight: Table) -> bool:
    """Whether existing state can be overwritten, which saves holding two copies."""
    return is_table(state) and table_of(state).spec == spec and table_of(state).beside(weight)


def _own(value: Any) -> Any:
    """Copy tensors out of the mapped file, which a later save may remove."""
    return pytree.tree_map_only(Tensor, Tensor.clone, value)


def _kind(value: Any) -> str:
    if isinstance(value, Saved):
        sparse = getattr(value, "layout", torch.strided) != torch.strided
        return f"{'sparse ' * sparse}{value.dtype} {list(value.shape)}"
    return f"a {type(value).__name__}"


def _some(names: Collection[str], limit: int = 5) -> str:
    shown = ", ".join(f"'{name}'" for name in sorted(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
