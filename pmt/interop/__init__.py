"""Moving tables to and from FBGEMM (see docs/torchrec.md)."""

from pmt.interop.fbgemm import copy_from_fbgemm, copy_to_fbgemm

__all__ = ["copy_from_fbgemm", "copy_to_fbgemm"]
