"""Serving an export: a program of torch's ops, and the tables in files (see docs/export.md)."""

from pmt.serving.exported import Exported, load_exported
from pmt.serving.folder import checksum, describe, is_export
from pmt.serving.signature import TensorSpec
from pmt.serving.version import Version

__all__ = [
    "Exported",
    "TensorSpec",
    "Version",
    "checksum",
    "describe",
    "is_export",
    "load_exported",
]
