"""Directories and buckets, and the manifests and commits of checkpoints and exports in them."""

# ruff: noqa: F401  (the names outside `__all__` are for pmt's own use)
from pmt.files.buckets.bucket import Bucket
from pmt.files.directory import Directory
from pmt.files.location import Digest, Location, Missing, Unreachable
from pmt.files.lock import locked
from pmt.files.urls import PathLike, location_of

__all__ = ["Location", "Missing", "location_of", "locked"]
