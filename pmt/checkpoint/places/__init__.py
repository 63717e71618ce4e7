"""Places that hold the files of a checkpoint or an export: directories, and prefixes in buckets."""

from pmt.checkpoint.places.base import Block, Digest, Missing, Place, Unreachable
from pmt.checkpoint.places.bucket import Bucket
from pmt.checkpoint.places.directory import Directory
from pmt.checkpoint.places.urls import PathLike, is_url, place_at

__all__ = [
    "Block",
    "Bucket",
    "Digest",
    "Directory",
    "Missing",
    "PathLike",
    "Place",
    "Unreachable",
    "is_url",
    "place_at",
]
