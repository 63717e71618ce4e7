import pytest
import torch

import pmt
from pmt.interop import copy_from_fbgemm, copy_to_fbgemm
from tests.helpers import assert_same, dense, random_bags

training = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")

TABLES = {"user": (30, 8), "item": (20, 4)}


def make_tbe(optimizer="EXACT_ROWWISE_ADAGRAD"):
    place = training.EmbeddingLocation.HOST, training.ComputeDevice.CPU
    return training.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *place) for shape in TABLES.values()],
        optimizer=training.OptimType[optimizer],
        learning_rate=0.1,
    )


def train(module, optimizer, batches):
    for ids, offsets in batches:
        (module(ids, offsets) - 1).square().sum().backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("copy", [copy_from_fbgemm, copy_to_fbgemm])
def test_training_goes_on_alike_after_a_copy(storage, small_blocks, copy):
    tbe, ours = make_tbe(), pmt.EmbeddingBagCollection(TABLES, storage=storage)
    optimizer = pmt.optim.RowWiseAdagrad(ours.parameters(), lr=0.1)
    batches = [random_bags(20, 2 * 5) for _ in range(6)]
    train(tbe, None, batches[:2])
    train(ours, optimizer, batches[2:4])
    source = ours.parameters() if copy is copy_to_fbgemm else tbe.split_embedding_weights()
    before = dense(next(iter(source))).clone()
    copy(tbe, ours.parameters(), optimizer)
    assert_same(ours.embedding_bags.user.weight, before)
    train(tbe, None, batches[4:])
    train(ours, optimizer, batches[4:])
    theirs = tbe.split_embedding_weights(), tbe.split_optimizer_states()
    for weight, rows, (sums,) in zip(ours.parameters(), *theirs, strict=True):
        assert_same(weight, rows)
        assert_same(optimizer.state[weight]["sum"], sums.unsqueeze(1))


def test_a_mismatch_is_refused_before_anything_is_copied():
    weights = [pmt.table(30, 8), pmt.table(20, 4)]
    optimizer = pmt.optim.RowWiseAdagrad(weights[:1], lr=0.1)
    with pytest.raises(ValueError, match="has 2 tables"):
        copy_from_fbgemm(make_tbe(), weights[:1])
    with pytest.raises(ValueError, match=r"table 1 .*\[20, 4\].*\[21, 4\]"):
        copy_from_fbgemm(make_tbe(), [weights[0], pmt.table(21, 4)])
    with pytest.raises(ValueError, match="EXACT_SGD"):
        copy_from_fbgemm(make_tbe("EXACT_SGD"), weights, optimizer)
    with pytest.raises(ValueError, match=r"does not train the weights numbered \[1\]"):
        copy_from_fbgemm(make_tbe(), weights, optimizer)
    assert not dense(weights[0]).any()


def test_from_tensor_takes_a_partially_materialized_tensor_in_blocks(storage, small_blocks):
    from fbgemm_gpu.tbe.ssd.utils.partially_materialized_tensor import PartiallyMaterializedTensor

    class Watched(PartiallyMaterializedTensor):
        def narrow(self, dim, start, length):
            assert length <= 8
            return super().narrow(dim, start, length)

    rows = torch.randn(50, 4)
    assert_same(pmt.from_tensor(Watched(rows), storage), rows)
