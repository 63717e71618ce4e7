"""`pmt compile`: fills the kernels' cache, by taking tiny models through all that compiles."""

import itertools
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor, nn

import pmt
from pmt.ctr.model import Storage

DTYPES = "float32", "bfloat16", "float16", "float64"
DIMS = 1, 4, 16, 24, 64, 96  # one of each class of widths that share their code

_ROWS = 1 << 14


def precompile(
    dtypes: Sequence[str], dims: Sequence[int], quantize: Sequence[str], sharded: bool
) -> None:
    dtypes, dims = dtypes or DTYPES[:1], dims or DIMS
    for values in ["text"], pa.array(["text"]), torch.tensor([1]):
        pmt.hash_ids(values, _ROWS)
    for name, dim in itertools.product(dtypes, dims):
        started, dtype = time.perf_counter(), getattr(torch, name)
        for lazy in False, True:
            model = _Model(dim, dtype, pmt.Host(lazy=lazy))
            with tempfile.TemporaryDirectory() as folder:
                _train(model, Path(folder), lazy)
                if lazy:
                    _serve(
                        model, Path(folder), [q for q in quantize if q != "int4" or dim % 2 == 0]
                    )
        print(f"{name}, dim {dim}: ready after {time.perf_counter() - started:.1f} s", flush=True)
    _outgrow_a_cache(dims[0], getattr(torch, dtypes[0]))
    if sharded:
        _route(dims[0], getattr(torch, dtypes[0]))
        print("shards: ready")


class _Model(nn.Module):
    def __init__(self, dim: int, dtype: torch.dtype, storage: Storage) -> None:
        super().__init__()
        self.rows = pmt.Embedding(_ROWS, dim, dtype=dtype, storage=storage)
        self.bags = pmt.EmbeddingBag(_ROWS, dim, dtype=dtype, storage=storage)

    def forward(self, ids: Tensor) -> Tensor:
        return torch.cat([self.rows(ids[:, 0]), self.bags(ids)], dim=1)


def _train(model: _Model, folder: Path, lazy: bool) -> None:
    optimizer = pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.1, admit_after=1 + lazy)
    many = torch.arange(_ROWS).view(-1, 8)
    for ids, clip in (many, False), (many[:2], False), (many[:4], True):
        optimizer.zero_grad()
        model(ids).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    # The rows of a shared buffer are set aside, as those of a step are during a background save.
    shared = None if lazy else model.rows.weight.untyped_storage()
    pmt.save(folder / "checkpoint", model, optimizer)
    del shared
    if lazy:
        pmt.evict(model, optimizer, keep=1)
    pmt.load(folder / "checkpoint", model, optimizer)


def _outgrow_a_cache(dim: int, dtype: torch.dtype) -> None:
    """Rows leave for the disk and come back. That code is the same for all widths and dtypes."""
    with tempfile.TemporaryDirectory() as folder:
        model = _Model(dim, dtype, pmt.Disk(folder, lazy=True, cache=1 << 16))
        optimizer = pmt.optim.SGD(model.parameters(), lr=0.1)
        for ids in 2 * torch.arange(_ROWS).view(-1, 8).chunk(4):
            optimizer.zero_grad()
            model(ids).square().mean().backward()
            optimizer.step()
        _train(model, Path(folder), lazy=True)


def _serve(model: _Model, folder: Path, quantize: Sequence[str]) -> None:
    ids = torch.arange(6).view(2, 3)
    for each in None, *quantize:
        pmt.export(model, (ids,), folder / "export", quantize=each, check=False)
        served = pmt.load_exported(folder / "export")
        served(ids)
        served.holds("bags.weight", ids[0])


@torch.no_grad()
def _route(dim: int, dtype: torch.dtype) -> None:
    """Within a node, bags travel as sums, or as rows if they have 16 bits or take a maximum."""
    with pmt.Sharded(2, by="row") as storage:
        dtype = dtype if dtype.itemsize >= 4 else torch.float32
        for mode in "sum", "max":
            bags = pmt.EmbeddingBag(_ROWS, dim, mode=mode, dtype=dtype, storage=storage)
            bags(torch.arange(64).view(-1, 8))
