"""Writing a checkpoint."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pmt import trainers
from pmt.atomic import check_consistent
from pmt.checkpoint import live, transfer
from pmt.checkpoint.folder import FORMAT, BaseCheckpoint
from pmt.errors import CheckpointError
from pmt.files import Directory, PathLike, location_of, tensor_file, tree
from pmt.files.commit import Draft, drafting
from pmt.files.parallel import in_parallel
from pmt.files.tensor_file import Stream
from pmt.optim.base import FusedOptimizer
from pmt.snapshot import plain_name, unwrap
from pmt.store.base import Table
from pmt.tensor import ManagedTensor, table_of
from pmt.trainers import driver

_TENSORS = "tensors.safetensors"
_PURPOSE = "save a checkpoint"


def save(
    path: PathLike,
    model: nn.Module,
    optimizer: live.Optimizers = None,
    *,
    extra: Any = None,
    base: PathLike | None = None,
) -> None:
    """Save a model and its optimizers, atomically and durably, also over an older checkpoint.

    With several trainers, every rank calls this and the first one's state is saved.

    Args:
        path: A folder or a URL.
        model: The model, with its tables in any storage.
        optimizer: One optimizer, or a list of them.
        extra: What `load` returns: numbers, strings and plain tensors, in lists, tuples and dicts.
        base: An earlier checkpoint, which must be kept. Only what has changed since is written.

    Raises:
        pmt.CheckpointError: `path` cannot be written, or `base` is missing or damaged.
        TypeError: A value cannot be stored without pickle.

    Example:
        >>> model = pmt.Embedding(100, 8)
        >>> pmt.save("monday", model, extra={"step": 7})
        >>> pmt.save("tuesday", model, base="monday")
    """
    model = unwrap(model)
    state = {plain_name(name): v for name, v in model.state_dict(keep_vars=True).items()}
    folder = location_of(path)
    optimizers = [_optimizer_state(model, each) for each in live.as_list(optimizer)]

    def write() -> None:
        check_consistent(live.as_list(optimizer))
        contents = _Contents()
        trees = {
            "model": tree.encode(state, "model", contents.add),
            "optimizers": tree.encode(optimizers, "optimizer", contents.add),
            "extra": tree.encode(extra, "extra", contents.add_tensor),
        }
        previous, reference = None, None
        if base is not None:
            previous, reference = FORMAT.open_base(location_of(base), folder, BaseCheckpoint)
        with drafting(folder, FORMAT) as draft:
            if isinstance(draft.data, Directory) and not driver.sees(draft.data.path):
                raise CheckpointError(
                    f"the node that called pmt.launch had no room for the first trainer, and "
                    f"does not see that trainer's {folder}; save to a bucket or a shared file "
                    "system, or launch from a node with a free CPU"
                )
            draft.commit({"base": reference, **contents.write(draft, previous), **trees})

    stores = live.stores_of(state.values())
    if not any(map(live.is_dtensor, state.values())):
        return trainers.once(stores, write, _PURPOSE)
    # Check first that all ranks are here, or the all-gather could pair with another collective.
    with trainers.all_ranks(stores, _PURPOSE) as once:
        state, optimizers = live.gathered((state, optimizers))
        once(write)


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

    def write(self, draft: Draft, base: BaseCheckpoint | None) -> dict[str, Any]:
        """Fill the data folder, and return the manifest's fields for it."""
        write = partial(transfer.write_table, draft, base)
        calls = [(f"table{number}", *item) for number, item in enumerate(self.tables.items())]
        written = in_parallel(write, calls, transfer.TABLES_AT_ONCE)
        tables = {name: entry for name, (entry, _) in zip(self.tables, written, strict=True)}
        files = {path: digest for _, digests in written for path, digest in digests.items()}
        streams = {name: Stream.of(tensor) for name, tensor in self.tensors.items()}
        tensors = f"{draft.name}/{_TENSORS}"
        files[tensors] = tensor_file.write(draft.data, _TENSORS, streams)
        return {"files": files, "tensors": tensors, "tables": tables}
