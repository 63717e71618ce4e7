"""What the rest of pmt may know of the sharded store, and what that store may know of Ray."""

import re
from pathlib import Path

import pmt

SOURCE = Path(pmt.__file__).parent


def files_with(pattern):
    paths = (path for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text()))
    return {path.relative_to(SOURCE).as_posix() for path in paths}


def test_only_the_sharded_store_asks_whether_something_is_sharded():
    found = files_with(r"isinstance\(.*\bSharded(Table)?\b")
    assert found and all(name.startswith("store/sharded/") for name in found)


def test_rays_private_modules_are_used_in_one_package():
    found = files_with(r"\bray(\.\w+)*(\._[a-z]| import .*\b_\w)")
    assert found and all(name.startswith("store/sharded/ray_internals/") for name in found)
