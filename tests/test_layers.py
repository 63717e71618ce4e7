"""The source keeps its structure, and each check of that notices a planted fault."""

from pathlib import Path

import pytest

from tests import source_tree as checks
from tests.helpers import run_python

# A tree that passes every check, with some things that only look like faults.
CLEAN = {
    "docs/api.md": "The names are in `pmt` and `pmt.optim`.\n## More\n`pmt.store`",
    "examples/model.py": "import pmt\nself._step, other._step, options._replace",
    "kernels/pmt_kernels/__init__.py": "",
    "pmt/__init__.py": "from pmt import optim\n__all__ = ['Host', 'optim']",
    "pmt/cli.py": "import pmt\nfrom pmt.optim import SGD\npmt.Host.lazy, pmt.optim.SGD",
    "pmt/internals/__init__.py": "from torch import _C\ndef own(m): return m._parameters",
    "pmt/optim/__init__.py": "from .rules import SGD\n__all__ = ['SGD']",
    "pmt/optim/rules.py": "from ..store import base\nclass SGD: pass",
    "pmt/store/__init__.py": "__all__ = ['base']",
    "pmt/store/base.py": "import torch\ntorch.__version__",
    "pmt/store/host.py": "from pmt.store.base import Table",
    "pmt/store/sharded/__init__.py": "import pmt.store.sharded as s\nisinstance(0, s.Sharded)",
}
BASE = "pmt/store/base.py"
FAULTS = [
    (checks.upward_imports, BASE, "import pmt.optim"),
    (checks.upward_imports, BASE, "from pmt import optim"),
    (checks.upward_imports, BASE, "from pmt import Host"),
    (checks.upward_imports, BASE, "from ..optim.rules import SGD"),
    (checks.upward_imports, BASE, "def late():\n    from pmt.optim import rules"),
    (checks.upward_imports, "pmt/store/__init__.py", "from .. import optim"),
    (checks.upward_imports, "kernels/pmt_kernels/__init__.py", "import pmt.store"),
    (checks.unlisted_packages, "pmt/extra/__init__.py", ""),
    (checks.unlisted_packages, "pmt/extra.py", ""),
    (checks.import_circle, BASE, "from pmt.store import host"),
    (checks.import_circle, BASE, "def late():\n    from .host import Host"),
    (checks.import_circle, "pmt/optim/rules.py", "from . import SGD"),
    (checks.private_torch_names, BASE, "torch._C"),
    (checks.private_torch_names, BASE, "from torch import _C"),
    (checks.private_torch_names, BASE, "import torch.utils._pytree as trees"),
    (checks.private_torch_names, BASE, "from torch._ops import OpOverload"),
    (checks.private_torch_names, BASE, "getattr(torch, '_x')"),
    (checks.private_torch_names, BASE, "from torch import nn as layers\nlayers.Module._apply"),
    (checks.private_torch_names, BASE, "def own(module): return module._parameters"),
    (checks.torch_in_cpu_kernels, "kernels/pmt_kernels/__init__.py", "from torch import Tensor"),
    (checks.mocks, BASE, "from unittest import mock"),
    (checks.mocks, BASE, "from unittest.mock import patch"),
    (checks.frame_reading, BASE, "import sys\nsys._getframe(1)"),
    (checks.frame_reading, BASE, "from inspect import stack"),
    (checks.frame_reading, BASE, "import traceback\ntraceback.extract_stack()"),
    (checks.frame_reading, BASE, "def caller(error): return error.__traceback__.tb_frame"),
    (checks.classes_of_one_name, BASE, "class SGD: pass"),
    (checks.checks_for_sharded, BASE, "from .sharded import Sharded as S\nisinstance(0, S)"),
    (checks.checks_for_sharded, BASE, "isinstance(0, int | sharded.ShardedTable)"),
    (checks.private_api_in_commands, "pmt/cli.py", "from pmt.store import base"),
    (checks.private_api_in_commands, "pmt/cli.py", "pmt.optim.rules.SGD"),
    (checks.private_api_in_commands, "pmt/ctr/model.py", "from ..optim.rules import SGD"),
    (checks.private_api_in_commands, "pmt/ctr/model.py", "import pmt_kernels"),
    (checks.private_api_in_commands, "pmt/ctr/model.py", "served._current"),
    (checks.private_api_in_commands, "examples/model.py", "from pmt.optim import rules"),
    (checks.private_api_in_commands, "examples/model.py", "import pmt.ctr.model"),
    (checks.private_api_in_commands, "examples/model.py", "pmt.Host()._rows"),
]
CHECKS = list(dict.fromkeys(check for check, _, _ in FAULTS))


@pytest.fixture(scope="module")
def source():
    tree = checks.Tree(Path(__file__).parents[1])
    assert "pmt.tensor" in tree.imported_by(tree.modules["pmt.optim.base"])
    assert "pmt_kernels.update" in tree.modules
    return tree


@pytest.mark.parametrize("check", CHECKS)
def test_the_source_passes(source, check):
    assert not check(source)


def plant(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return checks.Tree(root)


@pytest.mark.parametrize(("check", "path", "fault"), FAULTS)
def test_a_planted_fault_is_found(tmp_path, check, path, fault):
    assert not check(plant(tmp_path, CLEAN))
    assert check(plant(tmp_path, {path: f"{CLEAN.get(path, '')}\n{fault}"}))


def test_importing_pmt_loads_no_library_that_only_some_programs_need():
    added = "import sys, torch; had = {*sys.modules}; import pmt; print(*sys.modules.keys() - had)"
    loaded = run_python(added).split()
    assert "pmt.store.sharded" in loaded
    optional = "ray fbgemm_gpu torchrec pyarrow obstore zlib_ng triton cuda.bindings torch._dynamo"
    assert not {*optional.split()} & {*loaded}
