"""Serving an export: a program of torch's ops, and the tables in files (see docs/export.md)."""

from pmt.serving.exported import Exported, load_exported
from pmt.serving.folder import describe, is_export

__all__ = ["Exported", "describe", "is_export", "load_exported"]
