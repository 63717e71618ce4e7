"""Writing an export: tracing a model, lowering it for a target, and checking it."""

from pmt.exporter.checking.check import check_export
from pmt.exporter.exporting import export
from pmt.exporter.report import Report

__all__ = ["Report", "check_export", "export"]
