"""Quantising rows, and the ops with which an exported program reads them."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pmt.errors import Error
from pmt.files import tree
from pmt.serving.stored import PACKINGS, Packing
from pmt.store.base import Ids, Spec
from pmt.store.blocks import as_tensor


class Quantizer(NamedTuple):
    packing: Packing
    op: str  # how the names of torch's ops for it begin

    def pack(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The packed rows, and what they read as."""
        # Repeating a column keeps the row's range.
        even = torch.cat([rows, rows[:, -1:]], 1) if rows.shape[1] % self.packing.per_byte else rows
        packed = getattr(torch.ops.quantized, f"{self.op}_prepack")(even.float().contiguous())
        served = getattr(torch.ops.quantized, f"{self.op}_unpack")(packed)
        return packed, served[:, : rows.shape[1]].to(rows.dtype)

    def sum_bags(
        self, packed: Tensor, dim: int, rows: Tensor, offsets: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """Sum bags of packed rows in float32, by torch's own op."""
        _register_4_bit_meta_kernel()
        op = getattr(torch.ops.quantized, f"{self.op}_rowwise_offsets")
        weights = weights if weights is None else weights.contiguous()
        sums = op(packed, rows.contiguous(), offsets.contiguous(), per_sample_weights=weights)
        return sums[:, :dim].contiguous() if dim % self.packing.per_byte else sums

    def unpack(self, packed: Tensor, dim: int, portable: bool = False) -> Tensor:
        """The float32 rows, in ops that any runtime has."""
        per_byte, scale = self.packing
        split = -(-dim // per_byte)
        codes, tail = packed[:, :split].float(), packed[:, split:]
        if per_byte == 2:
            high = (codes / 16).floor()
            codes = torch.stack([codes - 16 * high, high], 2).flatten(1)[:, :dim]
        if portable:
            numbers = _floats_from_bytes(tail, scale)
        else:
            numbers = tail.clone(memory_format=torch.contiguous_format).view(scale).float()
        return codes * numbers[:, :1] + numbers[:, 1:]


class Encoder(NamedTuple):
    """Turns a table's rows into their stored form, and refuses those that cannot be served."""

    table: str
    quantizer: Quantizer | None

    def __call__(self, shard: Spec, ids: Ids, rows: Tensor) -> tuple[Tensor, float]:
        """Takes rows by a shard's own ids. Also gives the most that any value has moved."""

        def first(bad: Tensor) -> str:
            return f"row {int(shard.global_ids(as_tensor(ids)[bad])[0])} of table '{self.table}'"

        # A sum is finite unless a value is not or it overflows, and takes a tenth of the time.
        if not rows.sum().isfinite() and not (finite := rows.isfinite().all(1)).all():
            raise Error(
                f"{first(~finite)} is not finite, as happens when training diverges: "
                f"{rows[~finite][0, :8].tolist()}"
            )
        if self.quantizer is None:
            return rows, 0.0
        if not len(rows):
            width = self.quantizer.packing.width(shard.dim)
            return rows.new_empty(0, width, dtype=torch.uint8), 0.0
        packed, served = self.quantizer.pack(rows)
        errors = served.float().sub_(rows).abs_().amax(1)
        if not (finite := errors.isfinite()).all():
            raise Error(
                f"{first(~finite)} cannot be quantised: its values, and their range, must be "
                f"finite as {tree.dtype_name(self.quantizer.packing.scale)}"
            )
        return packed, float(errors.max())


@functools.cache
def _register_4_bit_meta_kernel() -> torch.library.Library:
    """Tracing needs one, and torch has it only for the 8-bit op. Serving needs none."""

    def shapes(packed: Tensor, rows: Tensor, offsets: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return packed.new_empty(offsets.shape[0], 2 * (packed.shape[1] - 4), dtype=torch.float32)

    op = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets.default
    library = torch.library.Library("quantized", "IMPL")
    if not op.has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
        library.impl(op, shapes, "Meta")
    return library


def _floats_from_bytes(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Exactly `data.view(dtype).float()` for finite numbers, where a runtime has no such view."""
    size, info = dtype.itemsize, torch.finfo(dtype)
    powers = torch.tensor([256**i for i in range(size)])
    bits = (data.long().unflatten(1, (-1, size)) * powers).sum(2)
    # The top bits, a sign and an exponent, give a first value and the step that the rest count.
    one = round(1 / info.eps)
    steps = [info.tiny * info.eps * 2.0 ** max(e - 1, 0) for e in range(256**size // one // 2 - 1)]
    positive = torch.tensor([[0, steps[0]], *([s * one, s] for s in steps[1:]), [0, 0]])
    top = torch.div(bits, one, rounding_mode="trunc")
    first, step = F.embedding(top, torch.cat([positive, -positive])).unbind(2)
    return first + (bits - top * one).float() * step


QUANTIZERS = {
    "int8": Quantizer(PACKINGS["int8"], "embedding_bag_byte"),
    "int4": Quantizer(PACKINGS["int4"], "embedding_bag_4bit"),
}
