"""Imports point downward and never in a circle, and the heavy ones wait until they are needed."""

import ast
import graphlib
from pathlib import Path

from tests.helpers import run_python

ROOT = Path(__file__).parents[1]
LAYERS = [
    ["pmt_kernels"],
    ["pmt_triton"],
    ["pmt.errors"],
    ["pmt.atomic", "pmt.internals"],
    ["pmt.store"],
    ["pmt.files"],
    ["pmt.tensor", "pmt.trainers"],
    ["pmt.nn", "pmt.optim"],
    ["pmt.snapshot"],
    ["pmt.checkpoint", "pmt.serving", "pmt.interop"],
    ["pmt.exporter"],
    ["pmt", "pmt.__init__"],
    ["pmt.ctr", "pmt.cli", "pmt.__main__"],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}


def height(module):
    parts = module.split(".")
    return HEIGHTS.get(".".join(parts[:2]), HEIGHTS.get(parts[0], -1))


def imports(folder, package):
    """Yield (importer, imported) for every import in a package, also within functions."""
    for path in (folder / package).rglob("*.py"):
        importer = ".".join(path.relative_to(folder).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((importer, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((importer, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_downward():
    found = [*imports(ROOT, "pmt"), *imports(ROOT / "kernels", "pmt_kernels")]
    assert ("pmt.optim.base", "pmt.tensor.wrap") in found
    assert not [pair for pair in found if height(pair[1]) > height(pair[0])]


def test_no_files_import_each_other_in_a_circle():
    found = [*imports(ROOT, "pmt"), *imports(ROOT / "kernels", "pmt_kernels")]
    graph = {importer: set() for importer, _ in found}
    for importer, name in found:
        owner = name.rpartition(".")[0]
        files = (name, f"{name}.__init__", owner, f"{owner}.__init__")
        graph[importer].update([file for file in files if file in graph][:1])
    assert "pmt.store.local.table" in graph["pmt.store.local.store"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the files


def private_names(path):
    """The underscored attributes that a file reads, but for its classes' own and ATen's ops."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_":
            owner = ast.unparse(node.value)
            if owner not in ("self", "aten"):
                yield owner.split(".")[0], node.attr


def test_torchs_private_interfaces_are_in_one_module():
    internals = ROOT / "pmt/internals.py"
    known = {name for _, name in private_names(internals)}
    assert {"_C", "_schema", "_parameters"} <= known
    for path in set((ROOT / "pmt").rglob("*.py")) - {internals}:
        used = [(o, n) for o, n in private_names(path) if n in known or o in ("torch", "Tensor")]
        assert not used, path
    private = {a for a, b in imports(ROOT, "pmt") if b.startswith("torch") and "._" in b}
    assert private == {"pmt.internals"}


def test_kernels_know_nothing_of_torch():
    assert not [b for _, b in imports(ROOT / "kernels", "pmt_kernels") if b.startswith("torch")]


def test_importing_pmt_loads_no_library_that_only_some_programs_need():
    added = "import sys, torch; had = {*sys.modules}; import pmt; print(*sys.modules.keys() - had)"
    loaded = run_python(added).split()
    assert "pmt.store.sharded" in loaded
    optional = "ray fbgemm_gpu torchrec pyarrow obstore zlib_ng triton cuda.bindings torch._dynamo"
    assert not {*optional.split()} & {*loaded}
