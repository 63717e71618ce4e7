"""Places that hold the files of a checkpoint or an export: directories, and prefixes in buckets."""

from pmt.files.buckets.bucket import Bucket
from pmt.files.directory import Directory
from pmt.files.location import Block, Digest, Location, Missing, Unreachable
from pmt.files.urls import PathLike, is_url, location_of

__all__ = [
    "Block",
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
