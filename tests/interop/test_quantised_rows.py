"""How an export's quantised rows relate to FBGEMM's layouts, as docs/export.md says."""

from pathlib import Path

import pytest
import torch

import pmt

inference = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")

ROWS, DIM = 20, 16
IDS = torch.arange(ROWS)


def exported(path, quantize):
    """The live rows, the stored ones, and those that are served."""
    model = pmt.Embedding(ROWS, DIM)
    pmt.export(model, (IDS,), path, quantize=quantize)
    stored = torch.frombuffer(bytearray((path / "rows0.bin").read_bytes()), dtype=torch.uint8)
    return model(IDS).detach(), stored.view(ROWS, -1), pmt.load_exported(path)(IDS)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_rows_are_in_the_fused_format_and_the_inference_module_needs_them_moved(tmp_path, quantize):
    live, stored, served = exported(tmp_path, quantize)
    if quantize == "int8":
        fused = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(live)
        codes, numbers = stored[:, :-8], stored[:, -8:].contiguous().view(torch.float32).half()
    else:
        fused = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(live, 4)
        codes, numbers = stored[:, :-4], stored[:, -4:].contiguous()
    assert torch.equal(stored, fused)

    kind, place = inference.SparseType[quantize.upper()], inference.EmbeddingLocation.HOST
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", ROWS, DIM, kind, place)], device="cpu", output_dtype=inference.SparseType.FP32
    )
    module.initialize_weights()
    ((whole, _),) = module.split_embedding_weights(split_scale_shifts=False)

    def look_up(rows):
        whole[:] = rows[:, : whole.shape[1]]
        return module(IDS.int(), torch.arange(ROWS + 1).int())

    moved = torch.cat([numbers.view(torch.uint8), codes], 1)
    torch.testing.assert_close(look_up(moved), served, rtol=0, atol=0.01)
    assert not torch.allclose(look_up(stored), served, atol=0.1)


def test_the_manual_names_both_layouts():
    manual = (Path(__file__).parents[2] / "docs/export.md").read_text()
    section = manual.partition("## Quantising")[2].partition("\n## ")[0]
    assert "fused" in section and "IntNBitTableBatchedEmbeddingBagsCodegen" in section
