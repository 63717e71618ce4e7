"""The interpreter takes much that the compiler would not."""

import json
import os
from pathlib import Path

import pytest

from tests.helpers import run_python


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_90(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    program = "from tests.gpu.compiling import main; main()"
    found = json.loads(run_python(program, env=env, cwd=Path(__file__).parents[2]))
    assert found.keys() == {"pool", "list_terms", "sum_chunks", "update", "update_rows"}
    for kernel, variants in found.items():
        assert len(variants) >= 16 and not any(each["atomics"] for each in variants), kernel
        assert all(each["vectors"] for each in variants if each["dim"] == 64), kernel
