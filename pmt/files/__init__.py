"""Directories and buckets, and the manifests and commits of checkpoints and exports in them."""

from pmt.files.buckets.bucket import Bucket
from pmt.files.directory import Directory
from pmt.files.location import Digest, Location, Missing, Unreachable
from pmt.files.urls import PathLike, is_url, location_of

__all__ = [
    "Bucket",
    "Digest",
    "Directory",
    "Location",
    "Missing",
    "PathLike",
    "Unreachable",
    "is_url",
    "location_of",
]
