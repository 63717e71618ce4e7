"""Writing a checkpoint."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pmt import background, trainers
from pmt.atomic import check_consistent
from pmt.capture import Capture
from pmt.checkpoint import live, transfer
from pmt.checkpoint.folder import FORMAT, BaseCheckpoint
from pmt.errors import CheckpointError
from pmt.files import Directory, Location, PathLike, location_of, tensor_file, tree
from pmt.files.commit import drafting, new_name
from pmt.files.tensor_file import Stream
from pmt.optim.base import FusedOptimizer
from pmt.snapshot import mark_of, plain_name, unwrap
from pmt.store.base import Marks, Table
from pmt.tensor import ManagedTensor, table_of
from pmt.trainers import driver, outcome

_TENSORS = "tensors.safetensors"
_PURPOSE = "save a checkpoint"


@overload
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: live.Optimizers = None,
    *,
    extra: Any = None,
    base: PathLike | None = None,
    wait: Literal[True] = True,
) -> None: ...
@overload
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: live.Optimizers = None,
    *,
    extra: Any = None,
    base: PathLike | None = None,
    wait: Literal[False],
) -> Future[None]: ...
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: live.Optimizers = None,
    *,
    extra: Any = None,
    base: PathLike | None = None,
    wait: bool = True,
) -> Future[None] | None:
    """Save a model and its optimizers, atomically and durably, also over an older checkpoint.

    The checkpoint holds the state of one instant, whatever other threads do meanwhile. If several
    trainers share its tables, each calls this in its training thread, and the first one's state is
    saved.

    Args:
        path: A folder or a URL.
        model: The model, with its tables in any storage.
        optimizer: One optimizer, or a list of them.
        extra: What `load` returns: numbers, strings and plain tensors, in lists, tuples and dicts.
        base: An earlier checkpoint, which must be kept. Only what has changed since is written.
        wait: If false, return once the state is fixed, and write it while training goes on. A
            process's writes commit in the order of their calls.

    Returns:
        With `wait=False`, a `concurrent.futures.Future` that ends with the commit or its error.

    Raises:
        pmt.CheckpointError: `path` cannot be written, or `base` is missing or damaged.
        pmt.Error: The call has interrupted a step, as a signal's handler may.
        TypeError: A value cannot be stored without pickle.

    Example:
        >>> model = pmt.Embedding(100, 8)
        >>> pmt.save("monday", model, extra={"step": 7})
        >>> saving = pmt.save("tuesday", model, base="monday", wait=False)
        >>> saving.result()
    """
    model, folder, given = unwrap(model), location_of(path), live.as_list(optimizer)
    held = [*model.parameters(), *model.buffers()]
    is_split = any(map(live.is_dtensor, held)) and trainers.has_peers()
    shared = is_split or any(store.trainers > 1 for store in live.stores_of(held))
    title, results = f"saving {folder}", list[Any]()
    if base is not None:
        background.wait()
    with Capture(model, given, wait, shared) as capture:
        state = {plain_name(name): v for name, v in model.state_dict(keep_vars=True).items()}
        optimizers = [_optimizer_state(model, each) for each in given]

        def begin() -> str:
            check_consistent(given)
            name, trees = new_name(), {"model": state, "optimizers": optimizers, "extra": extra}
            results.append(capture.write(title, _fix(capture, folder, name, trees, base)))
            return name

        stores = live.stores_of(state.values())
        purpose = _PURPOSE if wait else f"{_PURPOSE} in the background"
        if not any(map(live.is_dtensor, state.values())):
            name = trainers.once(stores, begin, purpose)
        else:  # all ranks must be here, or the all-gather could pair with another collective
            with trainers.all_ranks(stores, purpose) as once:
                state, optimizers = live.gathered((state, optimizers))
                name = once(begin)
    future = results[0] if results else None
    return outcome.shared(name, title, future) if shared and not wait else future


def _fix(
    capture: Capture, folder: Location, name: str, values: dict[str, Any], base: PathLike | None
) -> Callable[[], None]:
    """Fix all that the checkpoint holds, and give what writes it to a data folder of that name."""
    contents = _Contents()
    trees = {
        "model": tree.encode(values["model"], "model", contents.add),
        "optimizers": tree.encode(values["optimizers"], "optimizer", contents.add),
        "extra": tree.encode(values["extra"], "extra", contents.add_tensor),
    }
    previous, reference = None, None
    if base is not None:
        previous, reference = FORMAT.open_base(location_of(base), folder, BaseCheckpoint)
    olds = {key: transfer.continued(previous, key, table) for key, table in contents.tables.items()}
    marks = {key: Marks(mark_of(name, key), old.mark if old else None) for key, old in olds.items()}
    tensors = capture.copies(contents.tensors)
    tables = capture.take(contents.tables, marks)

    def write() -> None:
        with drafting(folder, FORMAT, name) as draft:
            if isinstance(draft.data, Directory) and not driver.sees(draft.data.path):
                raise CheckpointError(
                    f"the node that called pmt.launch had no room for the first trainer, and "
                    f"does not see that trainer's {folder}; save to a bucket or a shared file "
                    "system, or launch from a node with a free CPU"
                )
            entries, files = transfer.write_tables(capture, draft, tables, olds, previous)
            streams = {key: Stream.of(tensor) for key, tensor in tensors.items()}
            files[file := f"{name}/{_TENSORS}"] = tensor_file.write(draft.data, _TENSORS, streams)
            stored = {"files": files, "tensors": file, "tables": entries}
            draft.commit({"base": reference, **stored, **trees})

    return write


def _optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's state_dict, with parameters by name instead of by number."""
    # pmt's optimizers would first create any missing state, which this skips.
    makes_state = type(optimizer).state_dict is FusedOptimizer.state_dict
    state = Optimizer.state_dict(optimizer) if makes_state else optimizer.state_dict()
    groups = list(zip(state["param_groups"], live.parameter_names(model, optimizer), strict=True))
    names = {i: name for g, names in groups for i, name in zip(g["params"], names, strict=True)}
    return {
        **state,
        "type": type(optimizer).__name__,
        "param_groups": [{**group, "params": names} for group, names in groups],
        "state": {name: state["state"][i] for i, name in names.items() if i in state["state"]},
    }


class _Contents:
    """The tensors and tables of a checkpoint, each stored once under the first name it has."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.tensors: dict[str, Tensor] = {}
        self.tables: dict[str, Table] = {}

    def add(self, value: Any, where: str) -> dict[str, str]:
        if isinstance(value, ManagedTensor):
            return {"table": self._enter(self.tables, table_of(value), where)}
        return self.add_tensor(value, where)

    def add_tensor(self, value: Any, where: str) -> dict[str, str]:
        if getattr(type(value), "__torch_dispatch__", None) is not Tensor.__torch_dispatch__:
            tree.refuse(value, where)
        if value.dtype not in tensor_file.DTYPES or value.is_meta:
            raise TypeError(f"cannot save {where}, a {value.dtype} tensor on {value.device}")
        if value.layout != torch.strided and where.startswith("model."):
            raise TypeError(f"cannot save {where}, which is sparse; give it persistent=False")
        return {"tensor": self._enter(self.tensors, value, where)}

    def _enter(self, entries: dict[str, Any], value: Any, name: str) -> str:
        if id(value) not in self.names:
            while name in entries:  # two paths can be spelled alike, as with keys 1 and "1"
                name += "'"
            self.names[id(value)], entries[name] = name, value
        return self.names[id(value)]
