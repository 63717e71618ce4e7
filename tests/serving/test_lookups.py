"""Every way to use a table gives the live model's answer, whatever form its rows are stored in."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmt
from pmt.exporter.quantize import QUANTIZERS
from pmt.serving import describe
from tests.helpers import random_bags
from tests.ray_fixtures import in_process
from tests.serving.models import (
    Ranker,
    assert_refuses_bad_input,
    assert_serves,
    assert_serves_any_batch,
    batch,
)


class Everything(nn.Module):
    def __init__(self, storage, dtype):
        super().__init__()
        self.first, self.table, self.normed = (
            pmt.Embedding(rows, 5, dtype=dtype, storage=storage) for rows in (3, 9, 9)
        )
        self.normed.max_norm = 1.5
        with torch.no_grad():
            self.table.weight[::2] = torch.randn(5, 5, dtype=dtype)

    def forward(self, ids, offsets, scales, grid):
        w = self.table.weight
        return [
            F.embedding_bag(ids, w, offsets, mode="sum", per_sample_weights=scales),
            F.embedding_bag(ids, w, offsets[:-1], mode="max", include_last_offset=True),
            F.embedding_bag(ids, w.detach(), offsets, mode="mean", padding_idx=-2),
            F.embedding_bag(grid, w, mode="max", padding_idx=0),
            self.normed(grid),
            w.data[ids - 4],
            F.linear(w.index_select(0, ids), w) / w.shape[1],
        ]


def inputs(bags, longest, dtype):
    ids, offsets = random_bags(9, bags, longest)
    return ids.int(), offsets.int(), torch.rand(len(ids), dtype=dtype), torch.randint(9, (bags, 3))


@pytest.mark.parametrize(
    ("lazy", "dtype", "atol"),
    [(False, torch.float64, 1e-12), (True, torch.float32, 1e-5), (False, torch.float16, 5e-3)],
)
def test_every_kind_of_lookup(tmp_path, lazy, dtype, atol):
    model = Everything(pmt.Host(lazy), dtype)
    pmt.export(model, inputs(4, 3, dtype), tmp_path)
    served = pmt.load_exported(tmp_path)
    for bags, longest in [(9, 5), (1, 2), (3, 0)]:
        assert_serves(served, model, *inputs(bags, longest, dtype), atol=atol)


def test_huge_lazy_tables_answer_for_written_and_unwritten_ids(tmp_path):
    model = Ranker(in_process(2, pmt.Host(lazy=True)), rows=2**40)
    seen, bags = batch(6, rows=2**40), model.tables.embedding_bags
    nn.init.normal_(bags.shop.weight, mean=3, std=0.1)
    nn.init.uniform_(bags.user.weight, -2, 1)
    model.tables(*seen[1:]).sum().backward()
    pmt.optim.SGD(model.parameters(), lr=1).step()
    pmt.export(model, batch(2), tmp_path)
    served = pmt.load_exported(tmp_path)
    assert sum(table.stored_rows for table in describe(tmp_path).tables) == len(seen[1])
    assert_serves(served, model, *seen)
    assert_serves(served, model, seen[0], seen[1] + torch.arange(len(seen[1])) % 2, seen[2])
    assert_serves_any_batch(served, model, rows=2**40)
    assert_refuses_bad_input(served, rows=2**40)


def test_a_huge_lazy_table_cannot_be_used_whole(tmp_path):
    model = pmt.Embedding(2**40, 2, storage=pmt.Host(lazy=True))
    model.register_forward_hook(lambda _, args, rows: F.linear(rows, model.weight))
    with pytest.raises(pmt.Error, match="all of table 'weight' to linear"):
        pmt.export(model, (torch.arange(3),), tmp_path)


def test_the_graph_does_not_grow_with_the_features(tmp_path):
    def nodes(features):
        model = pmt.EmbeddingBagCollection({f"t{i}": (5 + i, 2) for i in range(features)})
        pmt.export(model, random_bags(5, 2 * features), tmp_path)
        assert_serves(pmt.load_exported(tmp_path), model, *random_bags(5, 3 * features))
        return len(torch.export.load(tmp_path / "model.pt2").graph.nodes)

    assert nodes(200) == nodes(2)


class Modes(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(weight)

    def forward(self, ids, offsets):
        modes = ("sum", "mean", "max")
        return [F.embedding_bag(ids, self.table.weight, offsets, mode=mode) for mode in modes]


@pytest.mark.parametrize(("quantize", "bits", "width"), [("int8", 8, 16), ("int4", 4, 8)])
def test_quantised_rows_are_fbgemm_s_and_pool_in_every_mode(
    tmp_path, small_blocks, quantize, bits, width
):
    pytest.importorskip("fbgemm_gpu")
    fbgemm, weight = torch.ops.fbgemm, torch.randn(30, 8)
    model = pmt.manage(Modes(weight.clone()))
    report = pmt.export(model, random_bags(30, 3), tmp_path, quantize=quantize)
    stored = torch.from_file(str(tmp_path / "rows0.bin"), size=30 * width, dtype=torch.uint8)
    if bits == 8:
        packed = fbgemm.FloatToFused8BitRowwiseQuantized(weight)
        rounded = fbgemm.Fused8BitRowwiseQuantizedToFloat(packed)
    else:
        packed = fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(weight, 4)
        rounded = fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(packed, 4)
    assert torch.equal(stored, packed.flatten())
    assert report.max_error == pytest.approx((rounded - weight).abs().max().item(), abs=1e-6)
    assert report.bytes == describe(tmp_path).bytes
    assert_serves(pmt.load_exported(tmp_path), Modes(rounded), *random_bags(30, 20))


@pytest.mark.parametrize("quantizer", QUANTIZERS.values(), ids=QUANTIZERS)
def test_unpacking_without_a_view_of_the_bits_is_exact(quantizer):
    rows = torch.randn(100, 5) * torch.logspace(-45, 3, 100).unsqueeze(1)
    packed, _ = quantizer.pack(rows)
    assert torch.equal(quantizer.unpack(packed, 5, portable=True), quantizer.unpack(packed, 5))


@pytest.mark.parametrize(("quantize", "value"), [("int8", float("nan")), ("int4", -1e5)])
def test_a_row_that_cannot_be_quantised_is_named(tmp_path, quantize, value):
    model = pmt.Embedding(9, 4)
    model.weight.data[7, 1] = value
    with pytest.raises(pmt.Error, match="row 7 of table 'weight'"):
        pmt.export(model, (torch.arange(3),), tmp_path / "export", quantize=quantize)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_last_row_is_right_past_2_to_the_31_values_and_bytes(tmp_path):
    """The untouched rows of a dense table take no memory."""
    model = nn.Embedding.from_pretrained(pmt.table(2**21 + 1, 1024, torch.bfloat16))
    model.weight[-1] = torch.arange(1024) % 256
    ids = torch.tensor([0, 2**21], dtype=torch.int32)
    pmt.export(model, (ids,), tmp_path, quantize="int8")
    assert_serves(pmt.load_exported(tmp_path), model, ids)
    (tmp_path / "rows0.bin").unlink()
