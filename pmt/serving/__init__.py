"""Exports: a program of stock ops, with the tables in files beside it (see docs/export.md)."""

from pmt.serving.exported import Exported, load_exported
from pmt.serving.exporting import Report, export
from pmt.serving.folder import describe, is_export

__all__ = ["Exported", "Report", "describe", "export", "is_export", "load_exported"]
