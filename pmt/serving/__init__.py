"""Exports: a program of stock ops, with the tables in files beside it (see docs/export.md)."""

from pmt.serving.checking import check_export
from pmt.serving.exported import Exported, load_exported
from pmt.serving.exporting import export
from pmt.serving.folder import describe, is_export
from pmt.serving.report import Report

__all__ = ["Exported", "Report", "check_export", "describe", "export", "is_export", "load_exported"]
