"""Making tables, and asking what they hold and where."""

import operator
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pmt.errors import Error
from pmt.store import blocks, host
from pmt.store.base import Spec, Stats, Store, Table
from pmt.tensor.strided import TensorSpec
from pmt.tensor.tensor import ManagedTensor, is_table, respec, table_of, wrap

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
MAX_ROWS = 1 << 48


def table(
    rows: int, dim: int, dtype: torch.dtype = torch.float32, storage: Store | None = None
) -> ManagedTensor:
    """Make a table of zeros. To train it, initialise it with `nn.init` and make it a parameter.

    Args:
        rows: The number of rows, up to 2**48 if the storage is lazy.
        dim: The number of columns.
        dtype: float32, float64, float16 or bfloat16.
        storage: Where the rows live; `pmt.Host()` by default.

    Raises:
        ValueError: If the shape is out of range.
        TypeError: For any other dtype, or if `storage` is not a storage.
        pmt.Error: If a dense table does not fit in the storage.

    Example:
        >>> pmt.table(2**40, 2, storage=pmt.Host(lazy=True))[2**39].tolist()
        [0.0, 0.0]
    """
    rows, dim = operator.index(rows), operator.index(dim)
    if not 0 <= rows <= MAX_ROWS or dim < 1 or rows * dim >= 1 << 60:
        raise ValueError(
            f"a table cannot be {rows:,} x {dim:,}: it has 0 to 2**48 rows, at least one column "
            "and fewer than 2**60 values"
        )
    if dtype not in DTYPES:
        raise TypeError(f"a table holds float32, float64, float16 or bfloat16, not {dtype}")
    if storage is not None and not isinstance(storage, Store):
        raise TypeError(f"storage must be like pmt.Host() or pmt.Disk(path), not {storage!r}")
    return wrap((storage or host.DEFAULT).create(Spec(rows, dim, dtype)))


def from_tensor(t: Any, storage: Store | None = None) -> ManagedTensor:
    """Copy a matrix to a new table, in blocks.

    Args:
        t: A 2-D tensor, or an object with a tensor's `shape`, `dtype` and `narrow`, such as
            FBGEMM's `PartiallyMaterializedTensor`.
        storage: Where the rows go; `pmt.Host()` by default.

    Raises:
        ValueError: If `t` is not 2-D.
        TypeError: If it is not a tensor of floats.
        pmt.Error: If it is on the meta device, or does not fit in the storage.

    Example:
        >>> pmt.from_tensor(torch.eye(2))[1].tolist()
        [0.0, 1.0]
    """
    is_tensor = issubclass(type(t), Tensor)  # FBGEMM's wrapper claims to be one by its __class__
    if not hasattr(t, "narrow"):
        raise TypeError(f"expected a tensor, but got {type(t).__name__}")
    if len(t.shape) != 2:
        raise ValueError(f"a table has two dimensions, but the tensor's shape is {tuple(t.shape)}")
    if is_tensor and t.is_meta:
        raise Error("a tensor on the meta device has no values to copy; use pmt.table(rows, dim)")
    result = table(t.shape[0], t.shape[1], t.dtype, storage)
    with torch.no_grad():
        if is_tensor:
            device = t._spec.model_device if isinstance(t, ManagedTensor) else t.device
            respec(result, model_device=device).copy_(t)
        else:
            for run in result._strided.runs(0):
                table_of(result).write(run, t.narrow(0, run.start, len(run)))
    return result


def held_ids(w: Tensor) -> Tensor:
    """The ids of the rows that a table holds, as sorted int64 on the CPU.

    Args:
        w: A table. A dense one holds all its rows, and a lazy one those that have been written.

    Raises:
        pmt.Error: If `w` is a plain tensor, or a view of a table.

    Example:
        >>> w = pmt.table(2**40, 8, storage=pmt.Host(lazy=True))
        >>> w[7] = 1.0
        >>> pmt.held_ids(w)
        tensor([7])
    """
    return blocks.as_tensor(table_of(w).written())


@overload
def stats(w: Tensor) -> list[Stats]: ...
@overload
def stats(w: nn.Module | Optimizer) -> dict[str, list[Stats]]: ...
def stats(w: Tensor | nn.Module | Optimizer) -> list[Stats] | dict[str, list[Stats]]:
    """Report how many rows and bytes a table takes, and where.

    Args:
        w: A table, a module or an optimizer.

    Returns:
        For a table, a list with one record for each shard, or just one if the table is local. A
        record has the `rows` held, their `bytes`, the `grad_rows` of `.grad`, a `node` and a `pid`.
        Behind the cache of a `pmt.Disk`, `misses` counts the rows that were loaded from the
        disk, and `hits` all other ids that were looked up.
        For a module, a dict of such lists by parameter name. For an optimizer, one for the tables
        in its state, with keys such as "0.sum": the parameter's name or number, and the entry.

    Raises:
        pmt.Error: If `w` is a plain tensor, or a view of a table.

    Example:
        >>> pmt.stats(pmt.Embedding(100, 8))["weight"][0].rows
        100
    """
    if isinstance(w, nn.Module):
        return {name: stats(each) for name, each in w.named_parameters() if is_table(each)}
    if isinstance(w, Optimizer):
        parameters = [each for group in w.param_groups for each in group["params"]]
        names = [name for group in w.param_groups for name in group.get("param_names", ())]
        return {
            f"{name}.{key}": stats(value)
            for name, parameter in zip(names or range(len(parameters)), parameters, strict=True)
            for key, value in w.state.get(parameter, {}).items()
            if is_table(value)
        }
    own = table_of(w)
    gradient = w.grad if w.is_leaf or w.retains_grad else None
    return own.store.stats(own, None if gradient is None else colocated_table(own, gradient))


def like(source: Table, *, lazy: bool | None = None, **changes: Any) -> Table:
    """A table of zeros colocated with `source`, and with its spec except for `changes`."""
    spec = source.spec._replace(**changes)
    if spec.dtype.is_complex:
        raise Error(f"a managed table cannot hold {spec.dtype}; call .full_tensor() first")
    colocate_with = source if spec.rows == source.spec.rows else None
    lazy = source.lazy if lazy is None else lazy
    return source.store.create(spec, lazy=lazy, colocate_with=colocate_with)


def blank(
    model: ManagedTensor, dtype: torch.dtype | None, lazy: bool | None = None, layout: Any = None
) -> Tensor:
    """Zeros of a large tensor's shape: managed, unless that shape is not a matrix of rows.

    They have its strides too, unless `layout` is `torch.contiguous_format`.
    """
    strided, dtype = model._strided, dtype or model.dtype
    if strided.covers and (layout != torch.contiguous_format or model.is_contiguous()):
        return ManagedTensor(like(strided.table, lazy=lazy, dtype=dtype), TensorSpec.of(strided))
    if model.dim() == 2 and strided.lead == 0:
        rows, dim = strided.size
        return wrap(like(strided.table, lazy=lazy, rows=rows, dim=dim, dtype=dtype))
    blocks.check_walk("a plain result", strided.numel, strided.table)
    return torch.zeros(strided.size, dtype=dtype, device=model.device)


def colocated_table(
    neighbour: Table, values: Tensor, dtype: torch.dtype | None = None, lazy: bool | None = None
) -> Table:
    """The table behind `values` if it is colocated with `neighbour`, or else a copy that is."""
    dtype = dtype or values.dtype
    if is_table(values):
        own = table_of(values)
        lazy = own.lazy if lazy is None else lazy
        if own.spec.dtype == dtype and own.lazy == lazy and own.colocated(neighbour):
            return own
    elif lazy is None:
        lazy = values.layout == torch.sparse_coo or neighbour.lazy
    copy = like(neighbour, lazy=lazy, dim=values.shape[1], dtype=dtype)
    with torch.no_grad():
        if values.layout == torch.sparse_coo:
            _write_coo(copy, values.coalesce())
        else:
            wrap(copy).copy_(values)
    return copy


def _write_coo(target: Table, coo: Tensor) -> None:
    ids, rows = coo.indices()[0], coo.values()
    if coo.sparse_dim() == 2:
        ids, inverse = ids.unique_consecutive(return_inverse=True)
        zeros = rows.new_zeros(len(ids), target.spec.dim)
        rows = zeros.index_put((inverse, coo.indices()[1]), rows)
    for run in blocks.split(range(len(ids)), target.spec.dim):
        part = slice(run[0], run[-1] + 1)
        target.write(ids[part].cpu(), rows[part].to(target.spec.dtype))
