"""Writing an export: tracing a model, and checking the result (see docs/export.md)."""

from pmt.exporter.checking import check_export
from pmt.exporter.exporting import export
from pmt.exporter.report import Report

__all__ = ["Report", "check_export", "export"]
