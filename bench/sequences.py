"""A step of the sequence collection, against TorchRec's: python -m bench.sequences"""

from collections.abc import Callable
from typing import Any

import torch
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from torch import Tensor

import pmt
from bench.workloads import LR, Contender, Timing, Workload, race, show

WORK = Workload(tables=1, rows=100_000, dim=64, ids_per_bag=200, batch=256)
EPS = 1e-4  # large enough that Adagrad does not magnify the rounding of a sum near zero


def _histories(ids: Tensor) -> Any:
    lengths = torch.full((WORK.batch,), WORK.ids_per_bag)
    return torchrec.KeyedJaggedTensor(["item"], ids.view(-1), lengths=lengths)


def _collection(model: Any, adagrad: Callable[..., Any], upstream: Tensor) -> Contender:
    optimizer = adagrad(model.parameters(), LR, eps=EPS)

    def finish(rows: Tensor) -> None:
        rows.backward(upstream)
        optimizer.step()
        optimizer.zero_grad()

    weights = list(model.parameters())
    return Contender(lambda ids: model(_histories(ids))["item"].values(), finish, weights)


def _torchrec(sparse: bool) -> Any:
    model = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(WORK.rows, WORK.dim, "item")])
    model.embeddings["item"].sparse = sparse
    return model


def _fused(upstream: Tensor) -> Contender:
    """TorchRec's `FusedEmbeddingCollection` refuses the CPU, so this is the operator within it."""
    model = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(WORK.rows, WORK.dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
        pooling_mode=tbe.PoolingMode.NONE,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
        stochastic_rounding=False,
    )
    return Contender(
        lambda ids: model(ids.view(-1), _histories(ids).offsets()),
        lambda rows: rows.backward(upstream),
        model.split_embedding_weights(),
    )


def measure() -> dict[str, Timing]:
    """Time each, and fail unless all have trained to the same weights."""
    torch.sparse.check_sparse_tensor_invariants.disable()
    generator = torch.Generator().manual_seed(1)
    start = torch.randn(WORK.rows, WORK.dim, generator=generator)
    upstream = torch.randn(WORK.batch * WORK.ids_per_bag, WORK.dim, generator=generator)
    ours = pmt.EmbeddingCollection({"item": (WORK.rows, WORK.dim)})
    contenders = {
        "pmt": _collection(ours, pmt.optim.Adagrad, upstream),
        "TorchRec, dense gradients": _collection(_torchrec(False), torch.optim.Adagrad, upstream),
        "TorchRec, sparse gradients": _collection(_torchrec(True), torch.optim.Adagrad, upstream),
        "TorchRec's fused operator": _fused(upstream),
    }
    weights: list[Any] = [each.weights[0].detach() for each in contenders.values()]
    for weight in weights:
        weight.copy_(start)
    timings = race(contenders, WORK)
    for weight in weights[1:]:
        torch.testing.assert_close(weights[0].full_tensor(), weight, rtol=0, atol=LR / 10)
    return timings


def compare() -> tuple[float, float]:
    """The median step in milliseconds: pmt's, and that of TorchRec at its fastest."""
    ours, *theirs = (timing.step for timing in measure().values())
    return ours, min(theirs)


if __name__ == "__main__":
    show(measure())
