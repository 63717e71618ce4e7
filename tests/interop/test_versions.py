"""Each release of FBGEMM goes with one of torch, and pip does not see to that."""

import tomllib
from pathlib import Path

import pytest
import torch

import pmt


def test_a_mismatch_names_both_versions(tmp_path, monkeypatch):
    (tmp_path / "fbgemm_gpu-1.2.0.dist-info").mkdir()
    (tmp_path / "fbgemm_gpu-1.2.0.dist-info/METADATA").write_text(
        "Name: fbgemm_gpu\nVersion: 1.2.0"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(pmt.Error) as caught:
        pmt.interop.copy_from_fbgemm(None, [])
    assert f"fbgemm-gpu 1.2.0 does not work with torch {torch.__version__}" in str(caught.value)


@pytest.mark.parametrize("extra", ["cpu", "cuda"])
def test_the_extras_pin_a_matching_pair(extra):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    fbgemm, own = (int(each.split(".")[1]) for each in project["optional-dependencies"][extra])
    assert own == fbgemm + 5
