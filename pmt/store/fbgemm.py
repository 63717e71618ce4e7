"""Importing FBGEMM, each release of which works with one release of torch."""

from __future__ import annotations

import importlib
import importlib.metadata
import re

import torch

from pmt.errors import Error

_TORCH_AHEAD = 5  # FBGEMM 1.8 is built for torch 2.13


def import_fbgemm() -> None:
    """Pip installs any pair, and a wrong one fails with a linker's error or crashes."""
    wanted = int(torch.__version__.split(".")[1]) - _TORCH_AHEAD
    for name in ("fbgemm-gpu", "fbgemm-gpu-cpu"):
        for package in importlib.metadata.distributions(name=name):
            release = re.match(r"(\d)\.(\d+)\.", package.version)  # a nightly build has a date
            if release and release.groups() != ("1", str(wanted)):
                raise Error(
                    f"{name} {package.version} does not work with torch {torch.__version__}; "
                    f"run pip install '{name}==1.{wanted}.*'"
                )
    importlib.import_module("fbgemm_gpu")
