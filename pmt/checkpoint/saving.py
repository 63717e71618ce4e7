"""Writing a checkpoint."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pmt import trainers
from pmt.atomic import check_consistent
from pmt.checkpoint import live, spread, transfer
from pmt.checkpoint.folder import FORMAT, Chain, mark_of, read_chain, staging
from pmt.errors import CheckpointError
from pmt.files import Digest, Directory, Location, PathLike, location_of, tensor_file, tree
from pmt.files.commit import Draft
from pmt.files.manifest import again_if_replaced
from pmt.files.tensor_file import Stream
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
    """Save a model, and one optimizer or a list of them, to the folder or URL `path`.

    The save is atomic and durable, also over an older checkpoint. `extra` is what `load` will
    return: numbers, strings and plain tensors, in lists, tuples and dicts. With `base`, a
    checkpoint that must then be kept, only what has changed since is written.
    With several trainers, every rank calls this and the first one's state is saved.
    """
    model = live.unwrap(model)
    state = {live.plain_name(name): v for name, v in model.state_dict(keep_vars=True).items()}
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
        previous = None if base is None else _open_base(location_of(base), folder)
        reference = previous and FORMAT.refer(folder, previous.links)
        try:
            with staging(folder) as draft:
                if isinstance(draft.data, Directory) and not driver.sees(draft.data.path):
                    raise CheckpointError(
                        f"the node that called pmt.launch had no room for the first trainer, and "
                        f"does not see that trainer's {folder}; save to a bucket or a shared file "
                        "system, or launch from a node with a free CPU"
                    )
                written = contents.write(draft, previous)
                draft.commit({"base": reference, **written, **trees})
        except OSError as error:
            raise CheckpointError(f"cannot save to {folder}: {error}") from error

    stores = live.stores_of(state.values())
    if not any(map(spread.is_spread, state.values())):
        return trainers.once(stores, write, _PURPOSE)
    # A rank that came alone would pair its gathering with whatever collective the others are in.
    with trainers.all_ranks(stores, _PURPOSE) as once:
        state, optimizers = spread.gathered((state, optimizers))
        once(write)


def _optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's state_dict, with parameters by name instead of by number."""
    state = live.state_of(optimizer)
    groups = list(zip(state["param_groups"], live.parameter_names(model, optimizer), strict=True))
    names = {i: name for g, names in groups for i, name in zip(g["params"], names, strict=True)}
    return {
        **state,
        "type": type(optimizer).__name__,
        "param_groups": [{**group, "params": names} for group, names in groups],
        "state": {name: state["state"][i] for i, name in names.items() if i in state["state"]},
    }


def _open_base(base: Location, folder: Location) -> Chain:
    """Only the tables that have to be compared with the base are read, and verified then."""

    def read() -> Chain:
        manifest = FORMAT.read(base)
        with FORMAT.following(base, manifest):
            chain = read_chain(base, manifest)
            chain.check_sizes()
        return chain

    FORMAT.check_reaches(folder, base)
    return again_if_replaced(read)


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

    def write(self, draft: Draft, base: Chain | None) -> dict[str, Any]:
        """Fill the data folder, and return the manifest's account of it."""
        files: dict[str, Digest] = {}

        def write_table(number: int, name: str) -> dict[str, Any]:
            table, old = self.tables[name], base.tables.get(name) if base else None
            init = transfer.init_of(table)
            if old and (old.spec, old.init) != (table.spec, init):
                old = None
            if base and old and not table.remembers(old.mark):
                base.verify(old)
            chunks: dict[str, list[Any]] = {"chunks": [], "removed": []}
            mark = mark_of(draft.name, name)
            written = transfer.write_table(table, draft.data, f"table{number}", old, mark)
            for chunk, digest in written.items():
                file = f"{draft.name}/{chunk.file}"
                files[file] = digest
                kind = "removed" if chunk.removes else "chunks"
                chunks[kind].append({"file": file, **chunk.extent()})
            return {
                "rows": table.spec.rows,
                "dim": table.spec.dim,
                "dtype": tree.dtype_name(table.spec.dtype),
                "init": init and tree.encode(init._asdict(), name),
                "delta": old is not None,
                **chunks,
            }

        tables = transfer.in_parallel(write_table, enumerate(self.tables))
        tensors = f"{draft.name}/{_TENSORS}"
        streams = {name: Stream.of(tensor) for name, tensor in self.tensors.items()}
        files[tensors] = tensor_file.write(draft.data, _TENSORS, streams)
        return {
            "files": files,
            "tensors": tensors,
            "tables": dict(zip(self.tables, tables, strict=True)),
        }
