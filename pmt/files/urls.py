"""Turning a path or a URL into a `Location`. Errors never quote a URL, which may hold a secret."""

import os
import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from pmt.errors import CheckpointError
from pmt.files.buckets import client
from pmt.files.buckets.bucket import Bucket
from pmt.files.directory import Directory
from pmt.files.location import Location

PathLike = str | os.PathLike[str] | Location

_NAME = r"[\w.-]+"
# What may follow "scheme://". Azure's container@account is allowed: it names no user.
_HOSTS = {
    **dict.fromkeys(["s3", "s3a", "gs"], _NAME),
    **dict.fromkeys(["az", "azure", "adl", "abfs", "abfss"], rf"([a-z0-9-]+@)?{_NAME}"),
    **dict.fromkeys(["http", "https"], rf"{_NAME}(:\d+)?"),
}
# One slash is enough, since `Path("s3://bucket")` keeps only one.
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):(//?)(.*)", re.DOTALL)


def location_of(path: PathLike) -> Location:
    """The `Location` of a folder or a URL, which need not exist.

    Raises:
        pmt.CheckpointError: The URL is malformed, or has a scheme that pmt does not know.

    Example:
        >>> (pmt.files.location_of("run") / "100").names()
        set()
    """
    if isinstance(path, Location):
        return path
    text = os.fsdecode(path)
    if not (url := _URL.match(text)):
        return _directory(text)
    scheme, slashes, rest = url[1].lower(), url[2], url[3]
    if scheme == "file":
        host, _, local = rest.partition("/") if slashes == "//" else ("", "", rest)
        if host not in ("", "localhost"):
            raise CheckpointError("a file:// URL must have an absolute path, as in file:///data")
        return _directory("/" + unquote(local))
    if scheme not in _HOSTS:
        raise CheckpointError(
            f"pmt does not know the scheme {scheme}://; "
            f"use a path, or a URL that begins with file, {', '.join(_HOSTS)}"
        )
    host, _, key = rest.partition("/")
    if not re.fullmatch(_HOSTS[scheme], host) or re.search(r"[?#]", key):
        raise CheckpointError(
            f"this URL must have the form {scheme}://bucket/path, with no user, password, '?' or "
            "'#'; credentials belong in the environment"
        )
    key = posixpath.normpath("/" + (unquote(key) if "http" in scheme else key)).strip("/")
    root = f"{scheme}://{host}"
    return Bucket(root, key, client.Settings.from_environment(root))


def _directory(text: str) -> Directory:
    path = Path(os.path.realpath(text))
    for folder in path.parents:
        if folder.name.endswith(":") and folder.name[:-1] in _HOSTS and not folder.exists():
            raise CheckpointError(
                f"a path through {folder} looks like a URL that was made absolute; "
                "pass the URL as a string"
            )
    return Directory(path)
