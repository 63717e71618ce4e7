"""The commands and the examples use only what any user's program may use."""

import ast
import socket
from pathlib import Path

import pytest
import torch

import pmt
from pmt.ctr.options import MAX_ADMIT_AFTER
from tests.helpers import run_python

ROOT = Path(__file__).parents[2]
PROGRAMS = [ROOT / "pmt/cli.py", *ROOT.glob("pmt/ctr/**/*.py"), *ROOT.glob("examples/*.py")]
MODULES = pmt, pmt.checkpoint, pmt.files, pmt.interop, pmt.optim, pmt.serving
PUBLIC = {"pmt", "pmt.__version__", *(f"{m.__name__}.{n}" for m in MODULES for n in m.__all__)}


def private_uses(source):
    """The names of pmt's that are not public, and the underscored attributes of others' objects."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    names = [ast.unparse(node) for node in attributes]
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    ours = {name for name in names if name.startswith(("pmt.", "pmt_")) and "(" not in name}
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    underscored = {node.attr for node in attributes if node.attr.startswith("_")}
    return {name for name in ours - PUBLIC if not name.startswith("pmt.ctr.")} | (
        underscored - own - {"_replace", "__init__", "__version__"}
    )


def test_only_public_names_are_used():
    found = {path: private_uses(path.read_text()) for path in PROGRAMS}
    assert not {path: names for path, names in found.items() if names}


@pytest.mark.parametrize(
    "source",
    [
        "from pmt.files import Directory",
        "from pmt.store.sharded import connect",
        "import pmt_kernels.rows",
        "pmt.serving.folder.FORMAT.read_committed(path)",
        "served._current",
    ],
)
def test_a_planted_private_name_is_found(source):
    assert private_uses(source)


def test_the_limit_on_admission_is_that_of_the_optimizers():
    parameters = [torch.zeros(1, requires_grad=True)]
    pmt.optim.SGD(parameters, lr=1, admit_after=MAX_ADMIT_AFTER)
    with pytest.raises(ValueError, match="admit_after"):
        pmt.optim.SGD(parameters, lr=1, admit_after=MAX_ADMIT_AFTER + 1)


@pytest.mark.slow
def test_a_cluster_that_cannot_be_reached_is_not_tried_again(log, tmp_path):
    with socket.socket() as refusing:  # it is bound, but does not listen
        refusing.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{refusing.getsockname()[1]}"
        command = ["train", log, "--out", str(tmp_path), "--shards", "1", "--address", address]
        output = run_python(f"""
            import sys, pmt.cli
            sys.stderr = sys.stdout
            assert pmt.cli.main({command}) == 1
        """)
    assert f"pmt: error: cannot reach a Ray cluster at '{address}'" in output
    assert "recovery" not in output and "gave up" not in output
