"""Checkpoints: folders of safetensors chunks and a JSON manifest (see docs/checkpoints.md)."""

from pmt.checkpoint.description import Description, describe
from pmt.checkpoint.folder import is_checkpoint
from pmt.checkpoint.loading import load
from pmt.checkpoint.saving import save

__all__ = ["Description", "describe", "is_checkpoint", "load", "save"]
