"""Pairing what a checkpoint holds with where it goes. Nothing changes until `read_rows`."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pmt import progress
from pmt.checkpoint import live, staging, transfer
from pmt.checkpoint.chunks import SavedTable
from pmt.checkpoint.folder import FORMAT
from pmt.errors import CheckpointError, Error
from pmt.files import Location, schema
from pmt.files.manifest import reading
from pmt.files.parallel import in_parallel
from pmt.internals import parameters_of, pytree
from pmt.optim import RowWiseAdagrad, usage
from pmt.optim.base import FusedOptimizer
from pmt.snapshot import identity, plain_name
from pmt.store.base import Spec, Store, Table
from pmt.tensor import ManagedTensor, is_table, table_of, wrap

Saved = SavedTable | Tensor

_LENIENT = "strict=False would load what fits"


class LoadPlan:
    def __init__(self, folder: Location, manifest: dict[str, Any], strict: bool) -> None:
        self.folder, self.strict = folder, strict
        self.differences: list[str] = []
        self.staging = staging.Staging()
        self.following = partial(FORMAT.following, folder, manifest)
        self.rows: list[tuple[Tensor, Saved]] = []  # pairs that have a table on either side
        self._read_early: set[str] = set()  # the tables that became plain tensors while matching
        self._listed: set[str] = set()  # the names that `differences` mentions
        self.resized: dict[int, int] = {}  # by id(), the saved row count of each resized parameter
        # Puts lazy optimizer state on its weight's index, so that the next step need not move it.
        self.layouts: dict[Table, Callable[[], None]] = {}
        self.ages: dict[Table, tuple[Table, int]] = {}  # for each row's last step: (weight, step)

    def tables(self) -> list[tuple[Table, Saved]]:
        return [(table_of(t), saved) for t, saved in self.rows if isinstance(t, ManagedTensor)]

    def fetch(self, unverified: list[SavedTable], for_all: bool) -> None:
        """Verify tables in a bucket, and stage those that this rank will read.

        One rank does so `for_all`, also on the shards and for the tables that nothing takes.
        """
        rows = [(saved, t) for t, saved in self.rows if isinstance(saved, SavedTable)]
        wanted = [
            (saved, table_of(t) if isinstance(t, ManagedTensor) else None) for saved, t in rows
        ]
        stores = {table.store for _, table in wanted if table}
        wanted = [(saved, t) for saved, t in wanted if for_all or not (t and t.store.remote)]
        taken = {saved.name for saved, _ in rows} | self._read_early
        others = [
            (saved, saved.chunks) for saved in unverified if for_all and saved.name not in taken
        ]
        total = sum(saved.nbytes for saved, _ in (*wanted, *others))
        peers = [peer for store in stores if for_all for peer in store.peers]
        with (
            self.following(),
            progress.showing(f"fetching {self.folder}", "verified", total, peers),
        ):
            in_parallel(self.staging.fetch, wanted, transfer.TABLES_AT_ONCE)
            in_parallel(staging.verify, others, transfer.TABLES_AT_ONCE)

    def read_rows(self, stores: list[Store]) -> None:
        total = sum(saved.nbytes for _, saved in self.rows if isinstance(saved, SavedTable))
        peers = [peer for store in stores for peer in store.peers]
        with torch.no_grad(), progress.showing(f"loading {self.folder}", "loaded", total, peers):
            self._read_rows(stores)

    def _read_rows(self, stores: list[Store]) -> None:
        for store in stores:
            rows = [(table, saved) for table, saved in self.tables() if table.store is store]
            store.restore([table for table, _ in rows], partial(self._read_tables, rows))
        for target, saved in self.rows:
            if isinstance(target, ManagedTensor):
                torch.autograd.graph.increment_version(target)
            elif isinstance(saved, SavedTable):
                self._read_tensor(target, saved)

    def _read_tables(self, rows: list[tuple[Table, Saved]]) -> None:
        with self.following():
            transfer.read_tables(rows, self.layouts, self.staging.name)
        for table, _ in rows:
            if table in self.ages:
                usage.date_after_load(table, *self.ages[table])

    def _read_tensor(self, target: Tensor, saved: SavedTable) -> Tensor:
        with self.following():
            return transfer.read_tensor(target, saved, self.staging.name)

    def _whole(self, saved: Any) -> Any:
        if not isinstance(saved, SavedTable):
            return saved
        with self.following():
            self.staging.fetch(saved, None)
        self._read_early.add(saved.name)
        return self._read_tensor(torch.empty(saved.shape, dtype=saved.dtype, device="cpu"), saved)

    def mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(f"the checkpoint {self.folder} does not fit: {reason}")

    def match_model(self, model: nn.Module, state: dict[str, Any], saved: dict[str, Any]) -> None:
        """Turn the model's own state_dict into the one to load, which lacks the tables."""
        self._match_names([plain_name(key) for key in state], saved, "the model")
        first_names: dict[int, str] = {}
        own = {identity(tensor) for tensor in (*model.parameters(), *model.buffers())}
        lookups = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        weights = {id(parameters_of(module).get("weight")) for module in lookups}
        for key, target in list(state.items()):
            if (name := plain_name(key)) not in saved:
                del state[key]
                continue
            if not isinstance(target, Tensor) or key.endswith("_extra_state"):
                state[key] = _copied(saved[name])
                continue
            source, managed = saved[name], isinstance(target, ManagedTensor)
            has_rows = managed or isinstance(source, SavedTable)
            self._match_shape(name, target, source, has_rows or id(target) in weights)
            first = first_names.setdefault(identity(target), name)
            if saved[first] is not source:
                raise self.mismatch(f"'{first}' and '{name}' are tied in the model, but not in it")
            if live.is_dtensor(target):
                state[key] = live.distributed_like(target, self._whole(source))
            elif has_rows:
                if identity(target) in own:  # else it is a copy, made by a state_dict hook
                    del state[key]
                if first == name:
                    self.rows.append((target, source))
            else:
                state[key] = _overlaid(target, source) if id(target) in self.resized else source

    def _match_shape(self, name: str, target: Tensor, source: Any, is_table: bool) -> None:
        if target.is_meta:
            raise self.mismatch(f"'{name}' is on the meta device, which holds no values")
        if nn.parameter.is_lazy(target) or _kind(source) == _kind(target):
            return
        problem = f"'{name}' is {_kind(source)} in it, and {_kind(target)} in the model"
        if not is_table or live.is_dtensor(target) or _kind(source, 1) != _kind(target, 1):
            raise self.mismatch(problem)
        if self.strict:
            raise self.mismatch(f"{problem}; {_LENIENT}")
        self.resized[id(target)] = source.shape[0]
        self.differences.append(f"'{name}' has {source.shape[0]:,} rows in it, not {len(target):,}")

    def match_optimizer(
        self, model: nn.Module, optimizer: Optimizer, saved: dict[str, Any]
    ) -> dict[str, Any]:
        """Make the state_dict to load, whose tables are still to be filled."""
        kind, groups = type(optimizer).__name__, live.parameter_names(model, optimizer)
        if saved["type"] != kind:
            raise self.mismatch(f"its optimizer is {saved['type']}, not {kind}")
        old_groups = self._match_groups(groups, saved["param_groups"])
        known = {name for old in saved["param_groups"] for name in old["params"]}
        if type(optimizer).__module__.startswith(("torch.", "pmt.")):
            with reading(self.folder, FORMAT.manifest):
                schema.check(saved, _usual_fields(optimizer), "optimizer")
        state: dict[int, Any] = {}
        loaded: dict[str, Any] = {**saved, "state": state, "param_groups": []}
        del loaded["type"]
        count, fused = 0, isinstance(optimizer, FusedOptimizer)
        for names, group, old in zip(groups, optimizer.param_groups, old_groups, strict=True):
            numbers = list(range(count, count := count + len(names)))
            settings = group if old is None else _copied(old)
            if len(settings.get("param_names", names)) != len(names):
                settings = {key: value for key, value in settings.items() if key != "param_names"}
            loaded["param_groups"].append({**settings, "params": numbers})
            for number, name, p in zip(numbers, names, group["params"], strict=True):
                if name in saved["state"]:
                    lazy = is_table(p) and table_of(p).lazy
                    state[number] = {
                        key: self._state(optimizer, name, p, key, value)
                        for key, value in saved["state"][name].items()
                        if lazy or not (fused and key in usage.NAMES)
                    }
                    if fused and is_table(p):
                        self._lay_out(table_of(p), state[number])
                elif name not in known and p in optimizer.state:
                    state[number] = optimizer.state[p]
        if isinstance(optimizer, FusedOptimizer):
            try:
                optimizer.checked_state_dict(loaded)
            except (Error, TypeError, ValueError) as error:
                raise self.mismatch(f"{kind} cannot take its optimizer's state: {error}") from error
        return loaded

    def _match_groups(self, groups: list[list[str]], saved: list[dict[str, Any]]) -> list[Any]:
        """The saved group whose settings each group takes, if there is one."""
        if self.strict:
            if len(saved) != len(groups):
                raise self.mismatch(f"its optimizer has {len(saved)} groups, not {len(groups)}")
            for names, old in zip(groups, saved, strict=True):
                self._match_names(names, old["params"], "the optimizer's group")
            return saved
        by_name = {name: old for old in saved for name in old["params"]}
        self._match_names([name for names in groups for name in names], by_name, "the optimizer")
        return [next((by_name[n] for n in names if n in by_name), None) for names in groups]

    def _state(self, optimizer: Optimizer, name: str, p: Tensor, key: str, saved: Any) -> Any:
        """One value of a parameter's state. State with a row for each id is colocated with it."""
        if live.is_dtensor(p):
            return live.distributed_like(p, _copied(self._whole(saved)))
        is_matrix = isinstance(saved, Saved) and len(saved.shape) == 2
        if not is_matrix or saved.shape[0] != self.resized.get(id(p), p.shape[0]):
            return _copied(saved)
        spec, managed = Spec(p.shape[0], saved.shape[1], saved.dtype), is_table(p)
        if isinstance(optimizer, RowWiseAdagrad) and spec.dim != (1 if managed else p.shape[1]):
            raise self.mismatch(
                f"'{name}' is managed on one side and plain on the other, and RowWiseAdagrad keeps "
                "different state for the two; load it without the optimizer"
            )
        target = optimizer.state.get(p, {}).get(key)
        if not managed:
            if not isinstance(saved, SavedTable) and id(p) not in self.resized:
                return _copied(saved)
            fits = type(target) is Tensor and _kind(target) == f"{spec.dtype} {[*spec[:2]]}"
            target = target.clone() if fits else p.new_zeros(spec[:2], dtype=spec.dtype)
            if not isinstance(saved, SavedTable):
                return _overlaid(target, saved.to_dense())
        elif not _reusable(target, spec, weight := table_of(p)):
            # Torch's own optimizers rely on lazy state to leave untouched rows alone.
            was_lazy = isinstance(saved, SavedTable) and saved.init is not None
            lazy = weight.lazy or (was_lazy and not isinstance(optimizer, FusedOptimizer))
            target = wrap(weight.store.create(spec, lazy=lazy, colocate_with=weight))
        self.rows.append((target, saved))
        return target

    def _lay_out(self, weight: Table, state: dict[str, Any]) -> None:
        for key, value in state.items():
            if not is_table(value) or not (own := table_of(value)).grows:
                continue
            if key == usage.LAST_STEP:
                self.layouts[own] = partial(usage.date, own, weight, usage.NO_AGE)
                self.ages[own] = weight, int(state.get("step", 0))
            else:
                self.layouts[own] = own.pack if key == usage.WAITING else partial(own.join, weight)

    def _match_names(self, ours: Collection[str], saved: Collection[str], owner: str) -> None:
        missing, unexpected = set(ours) - set(saved), set(saved) - set(ours)
        problems = []
        if missing - self._listed:
            problems.append(f"it lacks {_listing(missing - self._listed)} of {owner}")
        if unexpected - self._listed:
            problems.append(f"it has {_listing(unexpected - self._listed)}, which {owner} lacks")
        if problems and self.strict:
            raise self.mismatch(f"{problems[0]}; {_LENIENT}")
        self.differences += problems
        self._listed |= missing | unexpected


def _usual_fields(optimizer: Optimizer) -> dict[str, Any]:
    """The schema for one of torch's or pmt's optimizers. Any other may save what it likes."""
    number = *schema.NUMBER, Tensor
    numeric = [name for name, value in optimizer.defaults.items() if type(value) in schema.NUMBER]
    group = {f"{name}?": number for name in numeric if name in ("lr", "eps", "weight_decay")}
    state: dict[str, Any] = {"step?": number}
    if isinstance(optimizer, FusedOptimizer):
        state["seed?"] = int, Tensor
        state |= {f"{name}?": (SavedTable, Tensor) for name in optimizer.tensor_names()}
    return {"state": {str: state}, "param_groups": [group]}


def _overlaid(target: Tensor, source: Tensor) -> Tensor:
    """A plain matrix, with as many of its first rows as possible taken from another."""
    return torch.cat([source[: len(target)].to(target.device), target.detach()[len(source) :]])


def _reusable(state: Any, spec: Spec, weight: Table) -> bool:
    """Whether existing state can be overwritten, which saves holding two copies."""
    return is_table(state) and table_of(state).spec == spec and table_of(state).colocated(weight)


def _copied(value: Any) -> Any:
    """Copy tensors out of the mapped file, which a later save may remove."""
    return pytree.tree_map_only(Tensor, Tensor.clone, value)


def _kind(value: Any, first_axis: int = 0) -> str:
    if isinstance(value, Saved):
        sparse = getattr(value, "layout", torch.strided) != torch.strided
        return f"{'sparse ' * sparse}{value.dtype} {list(value.shape[first_axis:])}"
    return f"a {type(value).__name__}"


def _listing(names: Collection[str], limit: int = 20) -> str:
    shown = ", ".join(f"'{name}'" for name in sorted(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"
