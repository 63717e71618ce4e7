"""While a model is traced, turns whatever it does with a table into lookups."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pmt.errors import Error
from pmt.exporter.banks import Bank, Member
from pmt.exporter.lowering.bags import Pooling, bounds_of, padded
from pmt.exporter.targets import Target
from pmt.exporter.tracing.program import Read, look_up, search
from pmt.exporter.tracing.renorms import Norm
from pmt.exporter.tracing.sizes import upper_bound
from pmt.internals import assert_size, pytree, root_of, version_of
from pmt.nn.collection import pool_features
from pmt.serving.inputs import ID_DTYPES
from pmt.serving.lookups import NO_IDS
from pmt.serving.signature import NO_PACKING
from pmt.snapshot import identity
from pmt.store.lookup import Lookup
from pmt.tensor import ManagedTensor, retrieval
from pmt.tensor.tensor import padding_of

# The most values of a lazy or quantised table that a program may compute at every call.
MAX_COMPUTED = 1 << 26
_MAX_GATHERED = 1 << 16  # rows; a longer slice is a view of the whole table

_METADATA = (
    *("dim", "dtype", "element_size", "is_floating_point", "is_nested", "is_sparse", "is_meta"),
    *("layout", "ndim", "numel", "requires_grad", "shape", "size", "__len__"),
)

_ON_CPU = torch.empty(0, device="cpu")

Function = Callable[..., Any]

# By function, or by the name of a method or property. Each takes the `Redirect`, the function and
# its arguments. It gives NotImplemented to let the function have its tables as whole matrices.
_HANDLERS: dict[Function | str, Function] = {}


def _handles(*keys: Function | str) -> Callable[[Function], Function]:
    def register(handler: Function) -> Function:
        _HANDLERS.update(dict.fromkeys(keys, handler))
        return handler

    return register


class Redirect(TorchFunctionMode):
    """The tables themselves are never touched, so tracing reads no rows wherever they are."""

    def __init__(self, tables: Tensor, banks: Sequence[Bank], target: Target) -> None:
        super().__init__()
        self.target, self.reads = target, list[Read]()
        self._tables, self._quantized = tables, any(bank.quantizer for bank in banks)
        self._members = {identity(each.weight): each for bank in banks for each in bank.members}
        self._named = {each.name: each for each in self._members.values()}
        self.norms: dict[Member, set[Norm]] = {}  # of all reads of each table
        self.padding: dict[Member, set[int]] = {}  # as a live table learns it from its lookups
        self._read_only: list[tuple[Tensor, int, Member]] = []  # each with its version counter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            raise Error(
                f"the model passes a torch.Generator to {name}, which an export cannot hold; "
                "leave the generator out in eval mode"
            )
        handler = _HANDLERS.get(func) or _HANDLERS.get(name)
        if handler and (result := handler(self, func, *args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = pytree.tree_map_only(Tensor, lambda t: self.whole(t, name), (args, kwargs))
        result = func(*args, **kwargs)
        # The `_foreach` ops do not bump version counters while they are traced.
        is_foreach = name.endswith("_") and args and isinstance(args[0], list | tuple)
        written = {id(root_of(x)) for x in args[0] if isinstance(x, Tensor)} if is_foreach else ()
        for rows, version, member in self._read_only:
            if version_of(rows) != version or (written and id(root_of(rows)) in written):
                raise _written(member, f"calls {name}")
        return result

    def find(self, value: Any) -> Member | None:
        member = self._members.get(identity(value))
        if member is None and isinstance(value, ManagedTensor):
            raise Error(
                "the model uses a managed tensor that none of its modules holds; "
                "register it as a parameter or a buffer to export it"
            )
        return member

    def record(
        self, read: Read, shape: Sequence[int], dtype: torch.dtype, norm: Norm = None
    ) -> Tensor:
        """Enter a lookup, or the read of a whole table, in the trace. Gives its result."""
        tensors: tuple[Tensor | None, ...] = None, None, None
        if not isinstance(read, str):
            _check(read)
            tensors = read.ids, read.offsets, read.weights
            read = read._replace(ids=NO_IDS, offsets=None, weights=None)
        self.reads.append(read)
        for name in [read] if isinstance(read, str) else read.tables:
            self.norms.setdefault(self._named[name], set()).add(norm)
        rows = look_up(self._tables, len(self.reads) - 1, *tensors, shape, dtype)
        if not norm:
            return rows
        max_norm, norm_type = norm
        lengths = torch.linalg.vector_norm(rows, norm_type, dim=-1, keepdim=True)
        return rows * torch.where(lengths > max_norm, max_norm / (lengths + 1e-7), 1)

    def rows(self, member: Member, ids: Tensor, norm: Norm = None) -> Tensor:
        _, dim, dtype, *_ = member.spec
        return self.record(Lookup([member.name], ids), (*ids.shape, dim), dtype, norm)

    def search(self, member: Member, queries: Tensor, k: int, exclude: Tensor) -> retrieval.TopK:
        self.norms.setdefault(member, set()).add(None)
        dtype = retrieval.score_dtype(member.spec, queries)
        return retrieval.TopK(*search(self._tables, member.name, queries, k, exclude, dtype))

    def note_padding(self, member: Member, id: int | None) -> None:
        if id is not None:
            self.padding.setdefault(member, set()).add(range(member.spec.rows)[id])

    def whole(self, tensor: Tensor, name: str) -> Tensor:
        """A table as a matrix, for ops other than lookups. Other tensors stay as they are."""
        if not (member := self.find(tensor)):
            return tensor
        rows, dim, dtype, *_ = member.spec
        if (member.init or self._quantized) and rows * dim > MAX_COMPUTED:
            raise Error(
                f"the model passes all of table '{member.name}' to {name}, but a "
                f"{'lazy' if member.init else 'quantised'} table of this size can only be "
                "looked up by id in an export"
            )
        return self.forbid_writes(self.record(member.name, (rows, dim), dtype), member)

    def forbid_writes(self, rows: Tensor, member: Member) -> Tensor:
        """For rows that are a view in the live model, where a write would change the table."""
        self._read_only.append((rows, version_of(rows), member))
        return rows


@_handles(*_METADATA)
def _metadata(redirect: Redirect, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


@_handles("device", "get_device", "is_cpu", "is_cuda")
def _device(redirect: Redirect, func: Function, tensor: Tensor) -> Any:
    """An export is traced and served on the CPU, wherever the live table is."""
    return func(_ON_CPU if redirect.find(tensor) else tensor)


@_handles("_pack_padded_sequence")
def _packing(*args: Any, **kwargs: Any) -> None:
    raise Error(NO_PACKING)


@_handles("_set_grad_enabled")
def _ignore_grad_mode(*args: Any) -> None:
    return None


@_handles(Tensor.data.__get__)  # type: ignore[attr-defined]
def _data(redirect: Redirect, func: Function, tensor: Tensor) -> Tensor:
    return tensor  # torch.export loses track of any tensor here


@_handles(Tensor.data.__set__)  # type: ignore[attr-defined]
def _assign_data(redirect: Redirect, func: Function, tensor: Tensor, value: Tensor) -> Any:
    if member := redirect.find(tensor):
        raise _written(member, "sets .data")
    return NotImplemented


@_handles("__repr__")
def _repr(redirect: Redirect, func: Function, tensor: Tensor, /, **kwargs: Any) -> Any:
    """Torch 2.11 prints the modules that it traces."""
    return "a table" if redirect.find(tensor) else NotImplemented


@_handles("contiguous", "detach", "detach_")
def _alias(redirect: Redirect, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    return args[0] if args and redirect.find(args[0]) else NotImplemented


@_handles("to", "type_as", *(name for name in dir(Tensor) if name.startswith("new_")))
def _of_the_same_dtype(redirect: Redirect, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    at = int(_name_of(func) in ("to", "type_as"))
    if len(args) <= at or not redirect.find(args[at]):
        return NotImplemented
    example = torch.empty(0, dtype=args[at].dtype, device="cpu")
    rest = [redirect.whole(each, _name_of(func)) for each in (*args[:at], example, *args[at + 1 :])]
    return func(*rest, **kwargs)


@_handles("asynchronous_complete_cumsum")
def _offsets(redirect: Redirect, func: Function, lengths: Tensor) -> Tensor:
    """FBGEMM's op, behind TorchRec's offsets."""
    return bounds_of(lengths)


@_handles(Tensor.split)
def _split(redirect: Redirect, func: Function, whole: Tensor, sizes: Any, dim: int = 0) -> Any:
    """Gives a limit to sizes that depend on the data, as those of a jagged tensor's keys do."""
    if redirect.target.bounded and isinstance(sizes, list | tuple):
        limit = upper_bound(whole.shape[dim])
        for size in sizes if limit is not None else ():
            assert_size(size <= limit)
    return NotImplemented


@_handles("jagged_to_padded_dense")
def _padded(
    redirect: Redirect,
    func: Function,
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[int],
    padding_value: float = 0.0,
) -> Any:
    """FBGEMM's op, behind `JaggedTensor.to_padded_dense`."""
    if len(offsets) > 1 or redirect.find(values):
        return NotImplemented
    return padded(values, offsets[0], max_lengths[0], padding_value)


@_handles("jagged_2d_to_dense")
def _padded_matrix(
    redirect: Redirect, func: Function, values: Tensor, offsets: Tensor, max_sequence_length: int
) -> Any:
    return _padded(redirect, func, values, [offsets], [max_sequence_length])


@_handles(F.embedding)
def _embedding(redirect: Redirect, func: Function, ids: Tensor, weight: Tensor, **rest: Any) -> Any:
    if not (member := redirect.find(weight)):
        return NotImplemented
    redirect.note_padding(member, rest["padding_idx"])
    return redirect.rows(member, ids, _norm_of(rest))


@_handles(F.embedding_bag)
def _bags(redirect: Redirect, func: Function, ids: Tensor, weight: Tensor, **rest: Any) -> Any:
    if not (member := redirect.find(weight)):
        return NotImplemented
    offsets, mode, include_last_offset = rest["offsets"], rest["mode"], rest["include_last_offset"]
    if ids.dim() == 2 and offsets is None:
        bags = ids.shape[0]
    elif ids.dim() == 1 and offsets is not None and offsets.dim() == 1:
        bags = offsets.shape[0] - int(include_last_offset)
    else:
        raise ValueError("a bag takes 1-D ids with offsets, or 2-D ids without")
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    rows, dim, dtype, *_ = member.spec
    weights, padding = rest["per_sample_weights"], rest["padding_idx"]
    padding = None if padding is None else range(rows)[padding]
    redirect.note_padding(member, padding)
    lookup = Lookup([member.name], ids, offsets, weights, mode, padding_idx=padding)
    lookup = lookup._replace(include_last_offset=include_last_offset, allow_trailing_ids=True)
    if not (norm := _norm_of(rest)):
        return redirect.record(lookup, (bags, dim), dtype)
    gathered = redirect.rows(member, ids.flatten(), norm)
    return Pooling.of(lookup, redirect.target).reduce(gathered, redirect.target)


@_handles(pool_features)
def _collection(redirect: Redirect, func: Function, tables: Sequence[Tensor], *bags: Any) -> Tensor:
    ids, offsets, weights, mode = bags
    if ids.dim() != 1 or offsets.dim() != 1:
        raise ValueError("a collection takes 1-D ids and offsets")
    members = list(map(redirect.find, tables))
    names = [member.name for member in members if member]
    if len(names) < len(tables):
        raise Error(
            "a collection's weight is computed, as by a parametrization; remove that to export it"
        )
    if len({table.dtype for table in tables}) > 1:
        raise Error("a collection's tables differ in dtype; give them one dtype to export it")
    batch = (offsets.shape[0] - 1) // len(tables)
    assert_size(offsets.shape[0] == len(tables) * batch + 1)
    shape = batch, sum(table.shape[1] for table in tables)
    return redirect.record(Lookup(names, ids, offsets, weights, mode), shape, tables[0].dtype)


@_handles(retrieval.find_best)
def _topk(
    redirect: Redirect, func: Function, w: Tensor, queries: Tensor, k: int, exclude: Tensor | None
) -> retrieval.TopK:
    member = redirect.find(w)
    assert member  # `topk` takes only managed tables
    if not redirect.target.eager:
        raise Error(
            f"the model calls pmt.topk on table '{member.name}', which only pmt's own scan can "
            "serve; use target='torch' and load_exported"
        )
    retrieval.check_enough(member.table, k, member.held_rows)
    queries = redirect.whole(queries, "topk")
    padding = sorted({*padding_of(w), *redirect.padding.get(member, ())})
    return redirect.search(member, queries, k, retrieval.left_out(queries, exclude, padding))


@_handles(Tensor.index_select, torch.index_select)
def _index_select(redirect: Redirect, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
    member = redirect.find(given["input"])
    if member and given["dim"] in (0, -2) and "out" not in given:
        return redirect.rows(member, given["index"].flatten())
    return NotImplemented


@_handles("__getitem__")
def _index(redirect: Redirect, func: Function, table: Tensor, index: Any) -> Any:
    """Handles the indices that pick whole rows."""
    key, *rest = index if isinstance(index, tuple) and index else [index]
    member = redirect.find(table)
    if not member or not all(isinstance(item, slice) and item == slice(None) for item in rest):
        return NotImplemented
    if _is_ids(key):
        return redirect.rows(member, torch.where(key < 0, key.long() + len(table), key))
    parts = (key.start, key.stop, key.step) if isinstance(key, slice) else ()
    if type(key) is int:
        ids = torch.full((), range(len(table))[key])
        return redirect.forbid_writes(redirect.rows(member, ids), member)
    if parts and all(part is None or type(part) is int for part in parts):
        rows = range(*key.indices(len(table)))
        if len(rows) <= _MAX_GATHERED and rows.step > 0:
            ids = torch.arange(len(rows)) * rows.step + rows.start
            return redirect.forbid_writes(redirect.rows(member, ids), member)
    return NotImplemented


def _check(lookup: Lookup[str]) -> None:
    for each in lookup.ids, lookup.offsets:
        if each is not None and not _is_ids(each):
            raise TypeError(f"ids and offsets must be int32 or int64, not {each.dtype}")
    weights = lookup.weights
    if weights is not None and (lookup.mode != "sum" or weights.shape != lookup.ids.shape):
        raise ValueError("per_sample_weights need mode='sum', and the shape of the ids")


def _written(member: Member, action: str) -> Error:
    return Error(
        f"the model {action} on table '{member.name}' in eval mode, "
        "but the tables of an export never change"
    )


def _norm_of(options: dict[str, Any]) -> Norm:
    return None if options["max_norm"] is None else (options["max_norm"], options["norm_type"])


def _name_of(func: Function) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def _is_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in ID_DTYPES
