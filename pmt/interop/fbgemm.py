"""Copies between managed tables and FBGEMM's SplitTableBatchedEmbeddingBagsCodegen, in blocks."""

import importlib
import importlib.metadata
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pmt.errors import Error
from pmt.optim import RowWiseAdagrad
from pmt.store.base import wide_dtype
from pmt.tensor import table_of, wrap
from pmt.tensor.tables import like

_TORCH_AHEAD = 5  # FBGEMM 1.8 is built for torch 2.13


@torch.no_grad()
def copy_from_fbgemm(
    tbe: Any, weights: Iterable[Tensor], optimizer: RowWiseAdagrad | None = None
) -> None:
    """Copy the tables of an FBGEMM TBE into managed weights, and its state into an optimizer.

    Args:
        tbe: A `SplitTableBatchedEmbeddingBagsCodegen`.
        weights: One managed weight for each of its tables, in its order.
        optimizer: If given, it gets the sums of the TBE's `EXACT_ROWWISE_ADAGRAD`. The learning
            rate and other options are not copied.

    Raises:
        ValueError: If the tables or the optimizers do not match. Nothing has been copied.

    Example:
        >>> from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
        >>> on_cpu = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        >>> tbe = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([(100, 8, *on_cpu)])
        >>> pmt.interop.copy_from_fbgemm(tbe, [pmt.table(100, 8)])
    """
    for weight, rows, sums in _match(tbe, list(weights), optimizer):
        weight.copy_(rows)
        if optimizer is not None:
            state = wrap(like(table_of(weight), dim=1, dtype=wide_dtype(weight.dtype)))
            optimizer.state[weight].setdefault("step", 0)
            optimizer.state[weight]["sum"] = state.copy_(sums)


@torch.no_grad()
def copy_to_fbgemm(
    tbe: Any, weights: Iterable[Tensor], optimizer: RowWiseAdagrad | None = None
) -> None:
    """Copy managed weights into the tables of an FBGEMM TBE, and an optimizer's state into its own.

    Args:
        tbe, weights, optimizer: As for `copy_from_fbgemm`.

    Raises:
        ValueError: If the tables or the optimizers do not match. Nothing has been copied.

    Example:
        >>> from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
        >>> on_cpu = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        >>> tbe = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([(100, 8, *on_cpu)])
        >>> pmt.interop.copy_to_fbgemm(tbe, [pmt.table(100, 8)])
    """
    for weight, rows, sums in _match(tbe, list(weights), optimizer):
        rows.copy_(weight)
        if optimizer is not None:
            sums.copy_(optimizer.state.get(weight, {}).get("sum", torch.zeros(())))
    tbe.reset_cache_states()  # or rows cached on a GPU would hide the new ones


def _match(
    tbe: Any, weights: list[Tensor], optimizer: RowWiseAdagrad | None
) -> list[tuple[Tensor, Tensor, Any]]:
    """Check that all shapes fit, and pair each weight with the TBE's rows and sums."""
    import_fbgemm()  # which refuses one that was built for another torch
    tbe.flush()  # rows cached on a GPU go back to the tables
    tables = tbe.split_embedding_weights()
    if len(tables) != len(weights):
        raise ValueError(f"the TBE has {len(tables)} tables, but {len(weights)} weights were given")
    for number, (weight, rows) in enumerate(zip(weights, tables, strict=True)):
        if table_of(weight).spec[:2] != rows.shape or not rows.is_floating_point():
            raise ValueError(
                f"table {number} of the TBE is {rows.dtype} {list(rows.shape)}, "
                f"but its weight is {weight.dtype} {list(weight.shape)}"
            )
    if optimizer is None:
        return [(weight, rows, None) for weight, rows in zip(weights, tables, strict=True)]
    if not isinstance(optimizer, RowWiseAdagrad) or tbe.optimizer.name != "EXACT_ROWWISE_ADAGRAD":
        raise ValueError(
            "state moves only between pmt.optim.RowWiseAdagrad and EXACT_ROWWISE_ADAGRAD, "
            f"not between {type(optimizer).__name__} and {tbe.optimizer.name}"
        )
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if missing := [number for number, weight in enumerate(weights) if id(weight) not in trained]:
        raise ValueError(f"the optimizer does not train the weights numbered {missing}")
    sums = [state[0].unsqueeze(1) for state in tbe.split_optimizer_states()]
    return list(zip(weights, tables, sums, strict=True))


def import_fbgemm() -> None:
    """Each release works with one torch. Pip installs any pair, and a wrong one may crash."""
    wanted = int(torch.__version__.split(".")[1]) - _TORCH_AHEAD
    for name in ("fbgemm-gpu", "fbgemm-gpu-cpu"):
        for package in importlib.metadata.distributions(name=name):
            release = re.match(r"(\d)\.(\d+)\.", package.version)  # a nightly build has a date
            if release and release.groups() != ("1", str(wanted)):
                raise Error(
                    f"{name} {package.version} does not work with torch {torch.__version__}; "
                    f"run pip install '{name}==1.{wanted}.*'"
                )
    importlib.import_module("fbgemm_gpu")
