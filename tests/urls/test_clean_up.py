"""What cannot be removed is named in a warning. The rest goes, and the new data is in place."""

import errno
import os
import re
import threading
import time
import warnings
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.s3_fixtures import objects, put, top_names
from tests.urls.writers import both, extra_at, save

DENIED = 403, [], b"<Error><Code>AccessDenied</Code></Error>"
KILLED = [f"data-{digit * 16}" for digit in "01ef"]


def deleted_keys(proxy, method, path):
    if method == "POST" and path.endswith("?delete"):
        return re.findall(r"<Key>(.*?)</Key>", proxy.current.body.decode())
    return []


@both
def test_one_refused_delete_leaves_only_that_file(s3, proxy, write):
    def refuse(method, path, forward):
        refused = any(key.endswith(stuck) for key in deleted_keys(proxy, method, path))
        return DENIED if refused else forward()

    write(s3, "old")
    for folder in KILLED:
        put(s3, f"{folder}/a", b"")
        put(s3, f"{folder}/b", b"")
    stuck, proxy.intercept = f"{KILLED[1]}/a", refuse
    with pytest.warns(UserWarning, match=f"could not remove {stuck} from {s3}: .*AccessDenied"):
        write(s3, "new")
    assert extra_at(s3, write) == "new" and len(top_names(s3)) == 3
    assert [name for name in objects(s3) if name.startswith(tuple(KILLED))] == [stuck]
    proxy.relay()
    write(s3, "newer")
    assert len(top_names(s3)) == 2


@pytest.mark.parametrize("removable", [True, False])
def test_folders_that_outlast_their_files(s3, proxy, recwarn, removable):
    """As in Azure's hierarchical namespace, where a folder that is not empty cannot be deleted."""

    def with_real_folders(method, path, forward):
        keys = deleted_keys(proxy, method, path)
        for key in folders.intersection(keys):
            if not removable or any(each.startswith(f"{key}/") for each in folders):
                return 409, [], b"<Error><Code>DirectoryIsNotEmpty</Code></Error>"
        folders.difference_update(keys)
        if method == "PUT":
            parts = path.split("/")[2:]
            folders.update("/".join(parts[:n]) for n in range(2, len(parts)))
        status, headers, body = forward()
        if "delimiter" in (query := parse_qs(urlsplit(path).query)):
            inside = [f for f in folders if f"{os.path.dirname(f)}/" == query["prefix"][0]]
            tags = [f"<CommonPrefixes><Prefix>{f}/</Prefix></CommonPrefixes>" for f in inside]
            body = re.sub(rb"<CommonPrefixes>.*</CommonPrefixes>", b"", body)
            end = b"</ListBucketResult>"
            return status, [], body.replace(end, "".join(tags).encode() + end)
        return status, headers, body

    folders, proxy.intercept = set(), with_real_folders
    for number in range(4):
        save(s3, number)
    proxy.relay()
    assert extra_at(s3, save) == 3 and len(top_names(s3)) == 2
    warned = any("DirectoryIsNotEmpty" in str(each.message) for each in recwarn)
    assert (len(folders) == 1 and not warned) if removable else warned


@pytest.mark.alone
def test_a_server_that_freezes_after_the_commit_does_not_fail_the_save(s3, proxy, monkeypatch):
    def freeze(method, path, forward):
        if frozen:
            over.wait()
        elif method == "PUT" and path.endswith("checkpoint.json"):
            frozen.append(time.monotonic())
        return forward()

    save(s3, "old")
    for folder in KILLED:
        put(s3, f"{folder}/a", b"")
    monkeypatch.setenv("PMT_URL_TIMEOUT", str(timeout := 0.5))
    frozen, over, proxy.intercept = [], threading.Event(), freeze
    with pytest.warns(UserWarning, match=f"{KILLED[0]}.*the server is gone"):
        save(s3, "new")
    assert time.monotonic() - frozen[0] < 6 * timeout
    over.set()
    assert extra_at(s3, save) == "new"


@pytest.fixture
def stuck_file(monkeypatch):
    """The first file of rows that is to be deleted cannot be."""

    def unlink(path, unlink=os.unlink, **options):
        if not refused and re.match(r"table0|rows0", os.path.basename(path)):
            refused.append(os.stat(path, **options).st_ino)
        if os.stat(path, **options).st_ino in refused:
            raise PermissionError(errno.EPERM, "Operation not permitted", path)
        unlink(path, **options)

    refused = []
    monkeypatch.setattr(os, "unlink", unlink)


@both
def test_one_refused_delete_on_disk_leaves_only_that_file(tmp_path, stuck_file, write):
    def files():
        return sum(path.is_file() for path in tmp_path.rglob("*"))

    write(tmp_path / "run", 0)
    needed = files()
    for number in 1, 2:
        with pytest.warns(UserWarning, match=r"remove \S*(table0|rows0)\S* from .*not permitted"):
            write(tmp_path / "run", number)
        assert extra_at(tmp_path / "run", write) == number and files() == needed + 1


def test_the_warning_is_shown_and_not_raised_where_warnings_are_errors(tmp_path, stuck_file):
    save(tmp_path, "old")
    with warnings.catch_warnings(record=True, action="error") as shown:
        save(tmp_path, "new")
    assert extra_at(tmp_path, save) == "new" and "could not remove" in str(shown[0].message)
