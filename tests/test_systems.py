"""The package says which systems it runs on."""

import os
import runpy
import sys
import tomllib
from pathlib import Path

import pytest

import pmt


@pytest.mark.parametrize("platform", ["win32", "emscripten"])
def test_a_system_without_fork_is_told_to_use_linux(monkeypatch, platform):
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=r"Windows.*Use Linux"):
        patch.setattr(sys, "platform", platform)
        patch.delattr(os, "register_at_fork")
        runpy.run_path(pmt.__file__)


def test_the_package_claims_only_linux():
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    systems = [each for each in project["project"]["classifiers"] if "Operating System" in each]
    assert systems == ["Operating System :: POSIX :: Linux"]
