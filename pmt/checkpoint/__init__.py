"""Checkpoints: folders of safetensors chunks and a JSON manifest (see docs/checkpoints.md)."""

from pmt.checkpoint.folder import describe, is_checkpoint
from pmt.checkpoint.loading import load
from pmt.checkpoint.saving import save
from pmt.files.manifest import Description

__all__ = ["Description", "describe", "is_checkpoint", "load", "save"]
