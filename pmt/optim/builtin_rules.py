"""Torch's update rules, in the two forms that can run fused on a table.

A rule that leaves most rows alone becomes a `Rule` for the table's store. One that moves every row
runs torch's own fused kernel on the buffer. Whatever fits neither is left to torch's ops, and so is
a parameter's first step, in which torch makes its state.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from pmt.optim.base import by_store
from pmt.optim.state import State, usable_table
from pmt.store import host
from pmt.store.base import ADD, Rule, Table, Update
from pmt.store.profiling import profiled
from pmt.tensor import ManagedTensor, is_table, rebind
from pmt.tensor.plain import can_borrow, in_ram, values_of
from pmt.tensor.tensor import respec

Group = dict[str, Any]
Tensors = list[Tensor]

# Gradients are made dense for so many bytes of tables at a time, and so stay in the cache.
_BATCH_BYTES = 4 << 20

# Making a small table's dense gradient takes longer than filling it, so each table keeps its own.
_KEPT_BYTES = 256 << 10
_dense_gradients = weakref.WeakKeyDictionary[Table, Table]()


class Kind(ABC):
    """One of torch's optimizers."""

    counts_steps = True

    @abstractmethod
    def state_names(self, group: Group) -> tuple[str, ...]:
        """The entries of a parameter's state that have its shape."""

    @abstractmethod
    def by_rows(self, group: Group, coo: bool, step: int) -> Rule | None:
        """The rule for a gradient that holds some rows, if one has the same result."""

    def whole(self, group: Group, rows: Tensors, gradients: Tensors, *state: Tensors) -> None:
        """Update plain tensors. The last of `state` is their counts of steps, if they have any."""
        raise NotImplementedError


def _options(group: Group, *names: str) -> Any:
    return {name: group[name] for name in names} | {"lr": float(group["lr"]), "fused": True}


def _rate(group: Group) -> float:
    return -float(group["lr"]) if group["maximize"] else float(group["lr"])


class _SGD(Kind):
    counts_steps = False

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def by_rows(self, group: Group, coo: bool, step: int) -> Rule | None:
        return None if group["momentum"] or group["weight_decay"] else Rule("sgd", _rate(group))

    def whole(self, group: Group, rows: Tensors, gradients: Tensors, *state: Tensors) -> None:
        options = _options(group, "momentum", "dampening", "nesterov", "weight_decay", "maximize")
        buffers: Any = state[0] if state else [None] * len(rows)
        sgd(rows, gradients, buffers, **options)


class _Adagrad(Kind):
    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("sum",)

    def by_rows(self, group: Group, coo: bool, step: int) -> Rule | None:
        if group["weight_decay"] or not (coo or group["eps"] > _TINY):
            return None
        return Rule("adagrad", _rate(group) / (1 + (step - 1) * group["lr_decay"]), group["eps"])

    def whole(self, group: Group, rows: Tensors, gradients: Tensors, *state: Tensors) -> None:
        options = _options(group, "lr_decay", "eps", "weight_decay", "maximize")
        adagrad(rows, gradients, state[0], state[1], **options)


class _Adam(Kind):
    """AdamW too, which is Adam with `decoupled_weight_decay`."""

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]

    def by_rows(self, group: Group, coo: bool, step: int) -> Rule | None:
        beta1, beta2 = map(float, group["betas"])
        eps = group["eps"] * math.sqrt(1 - beta2**step)  # Adam adds it after the bias correction
        if coo or group["weight_decay"] or group["amsgrad"] or group["maximize"] or eps <= _TINY:
            return None
        return Rule("adam", float(group["lr"]), eps, 0.0, beta1, beta2, moves_held=True)

    def whole(self, group: Group, rows: Tensors, gradients: Tensors, *state: Tensors) -> None:
        options = _options(group, "eps", "weight_decay", "amsgrad", "maximize")
        options["beta1"], options["beta2"] = map(float, group["betas"])
        options["decoupled_weight_decay"] = group["decoupled_weight_decay"]
        largest = state[2] if group["amsgrad"] else []
        adam(rows, gradients, state[0], state[1], largest, state[-1], **options)


class _SparseAdam(Kind):
    def state_names(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def by_rows(self, group: Group, coo: bool, step: int) -> Rule | None:
        if not coo or group.get("maximize"):
            return None
        beta1, beta2 = map(float, group["betas"])
        return Rule("adam", float(group["lr"]), group["eps"], 0.0, beta1, beta2)


# With a smaller eps, torch's dense rules turn the rows that have no gradient into 0 / 0.
_TINY = torch.finfo(torch.float32).tiny

KINDS: dict[type[optim.Optimizer], Kind] = {
    optim.SGD: _SGD(),
    optim.Adagrad: _Adagrad(),
    optim.Adam: _Adam(),
    optim.AdamW: _Adam(),
    optim.SparseAdam: _SparseAdam(),
}


class GroupStep:
    """The fused updates of one parameter group in one step."""

    def __init__(self, kind: Kind, group: Group) -> None:
        self._kind, self._group, self._names = kind, group, kind.state_names(group)
        self._updates: dict[Rule, list[Update]] = defaultdict(list)
        self._rules: dict[tuple[bool, int], Rule | None] = {}  # most tables have the same
        self._counted: list[State] = []
        self._changed: list[Any] = []
        self._batch: dict[Table, Tensors] = {}  # for `Kind.whole`: rows, a dense gradient and state
        self._sums: dict[Table, Update] = {}  # which fill those gradients
        self._bytes = 0

    def take(self, weight: ManagedTensor, gradient: Tensor, state: State) -> bool:
        """Update a table, now or in `finish`, or return False to leave it to torch."""
        group, table = self._group, weight._table
        if group.get("differentiable") or group.get("capturable"):
            return False
        if table.spec.dtype not in (torch.float32, torch.float64):  # where each op rounds
            return False
        values, shape = list(map(state.get, self._names)), weight.shape
        for each in gradient, *values:
            if not isinstance(each, Tensor) or each.shape != shape:
                return False
        if self._kind.counts_steps and "step" not in state:
            return False
        if self._by_rows(table, gradient, state) or self._whole(weight, gradient, state):
            self._changed += weight, *values
            return True
        return False

    def finish(self) -> None:
        self._run_batch()
        for rule, updates in self._updates.items():
            for store, own in by_store(updates):
                profiled("update", (update.table for update in own), store.update, rule, own)
        for state in self._counted:
            state["step"] += 1
        torch.autograd.graph.increment_version(self._changed)

    def _by_rows(self, table: Table, gradient: Any, state: State) -> bool:
        _, dim, dtype, _, _ = table.spec
        own = usable_table(table, gradient, dim, dtype)
        if own is None or not own.sparse:
            return False
        step = int(state["step"]) + 1 if self._kind.counts_steps else 1
        if (key := (gradient._spec.coo, step)) not in self._rules:
            self._rules[key] = self._kind.by_rows(self._group, *key)
        if (rule := self._rules[key]) is None:
            return False
        tables: tuple[Table, ...] = ()
        for name in self._names:
            if table.in_ram and can_borrow(state[name], dtype):  # as `load_state_dict` leaves it
                each: Table | None = table.store.borrow(state[name])
            else:
                each = usable_table(table, state[name], dim, dtype)
            if each is None or (table.lazy and not each.lazy):
                return False
            if (rule.moves_held and not each.sparse) or (tables and each.lazy != tables[0].lazy):
                return False
            tables += (each,)
        self._updates[rule].append(Update(table, own, tables, step))
        self._counted += [state] * self._kind.counts_steps
        return True

    def _whole(self, weight: ManagedTensor, gradient: Tensor, state: State) -> bool:
        table = weight._table
        if not table.in_ram or gradient.is_sparse or isinstance(self._kind, _SparseAdam):
            return False
        steps = [state["step"]] if self._kind.counts_steps else []
        if not all(map(torch.is_tensor, steps)):
            return False
        if not all(_can_be_dense(each, table) for each in (gradient, *map(state.get, self._names))):
            return False
        rows = table.expose(writes=True)
        if self._bytes + rows.nbytes > _BATCH_BYTES or table in self._batch:
            self._run_batch()
        if is_table(gradient) and (sparse := gradient._table).sparse:
            self._sums[table] = Update(dense := _zeros_for(table), sparse)
            gradient = dense.expose()
        for name in self._names:
            if is_table(state[name]) and not in_ram(state[name]):  # a copy of a sparse gradient
                rebind(state[name], table.store.borrow(values_of(state[name]), table))
                respec(state[name], saves_plain=True)
        self._batch[table] = [rows, *map(_plain, (gradient, *map(state.get, self._names))), *steps]
        self._bytes += rows.nbytes
        return True

    def _run_batch(self) -> None:
        if self._batch:
            profiled("update", self._batch, self._update_whole)
        for table, (dense, *_) in self._sums.items():
            if dense.spec.nbytes <= _KEPT_BYTES:
                _dense_gradients[table] = dense
        self._batch, self._sums, self._bytes = {}, {}, 0

    def _update_whole(self) -> None:
        for store, sums in by_store([*self._sums.values()]):
            store.update(ADD, sums)
        self._kind.whole(self._group, *map(list, zip(*self._batch.values(), strict=True)))


def _zeros_for(table: Table) -> Table:
    """A dense gradient of zeros, which no other thread has."""
    if (kept := _dense_gradients.pop(table, None)) is not None:
        kept.expose(writes=True).zero_()
        return kept
    with torch.inference_mode(False):
        return table.store.borrow(torch.zeros_like(table.expose()))


def _plain(values: Any) -> Tensor:
    if not isinstance(values, ManagedTensor):
        return values
    return values._table.expose(writes=True) if values._table.in_ram else values_of(values)


def _can_be_dense(values: Any, table: Table) -> bool:
    """Whether a gradient or some state is contiguous in memory, or may be copied there."""
    rows, dim, dtype, _, _ = table.spec
    if (own := usable_table(table, values, dim, dtype)) is None:
        return can_borrow(values, dtype)
    size = rows * dim * dtype.itemsize
    return own.in_ram or (not values.is_sparse and host.has_ample_memory(size))
