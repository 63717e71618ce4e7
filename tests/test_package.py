"""The package's version and logger, and what importing it leaves unloaded."""

import logging
import tomllib
from pathlib import Path

import pytest

import pmt
from pmt.cli import main
from tests.helpers import run_python


def test_the_version_has_one_source(capsys):
    settings = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    assert settings["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "pmt.__version__"}
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"pmt {pmt.__version__}\n"


def test_logging_is_left_to_the_program():
    logger = logging.getLogger("pmt")
    assert [type(handler) for handler in logger.handlers] == [logging.NullHandler]
    assert logger.propagate and logger.level == logging.NOTSET


def test_importing_loads_nothing_that_only_commands_or_exports_need():
    code = "import sys, pmt; print(*sys.modules); pmt.hash_ids(['a'], 10); print(*sys.modules)"
    imported, after_hashing = (set(line.split()) for line in run_python(code).splitlines())
    assert not {"pmt.ctr", "pyarrow", "rich", "xopen", "chardet", "ray", "sympy"} & imported
    assert "pyarrow" not in after_hashing
