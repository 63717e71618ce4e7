import re
from pathlib import Path

import torch

import pmt
from bench.export import DLRM, LAZY_ROWS, bags
from tests.helpers import run_python

DOCS = Path(__file__).parents[2] / "docs" / "export.md"


def test_the_documented_lines_serve_26_huge_lazy_tables_without_pmt(tmp_path):
    model = DLRM(collection=True)
    dense, (ids, offsets) = torch.randn(9, 13), bags(26 * 9, LAZY_ROWS)
    model(dense, (ids, offsets)).sum().backward()
    pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.1).step()
    pmt.export(model, (dense[:2], bags(26 * 2, 5)), tmp_path / "export")
    ids[::2] += 1  # half of them were never trained
    torch.save([(dense, ids, offsets), model(dense, (ids, offsets)).detach()], tmp_path / "case")

    (lines,) = re.findall(
        r"## Serving with torch alone\s+```python\n(.*?)```", DOCS.read_text(), re.S
    )
    program = [
        "import sys",
        "sys.modules.update(dict.fromkeys(['pmt', 'pmt_kernels', 'ray', 'numba', 'fbgemm_gpu']))",
        lines,
        "inputs, expected = torch.load('case')",
        "print(float((load('export')(*inputs) - expected).abs().max()))",
    ]
    assert float(run_python("\n".join(program), cwd=tmp_path)) < 1e-5
