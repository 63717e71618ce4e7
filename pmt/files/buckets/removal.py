"""Removing files and folders from a bucket, so that one refusal does not stop the rest."""

import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from pmt.errors import CheckpointError
from pmt.files.buckets import client
from pmt.files.location import Unreachable
from pmt.files.parallel import in_parallel

DELETES_AT_ONCE = 8
MAX_UNANSWERED = 3  # requests, after which the server counts as dead


class Removal:
    """After the first failure no request is retried, so that a failing server costs little time."""

    def __init__(self, url: str, settings: client.Settings) -> None:
        self._left: dict[str, str] = {}  # the names that remain, each with the reason
        self._url, self._settings = url, settings
        self._unanswered: list[str] = []

    def remove(self, names: Iterable[str]) -> dict[str, str]:
        files = {name: self._attempt(name, _files_under) for name in names}
        self._delete([file for inside in files.values() for file in inside or ()])
        self._remove_listed([name for name in files if not self._has_leftovers(name)])
        return self._left

    def _remove_listed(self, names: list[str]) -> None:
        """Remove those that still exist: single files, and folders where those are real.

        In Azure's hierarchical namespace a folder outlasts its files, and must be empty to go.
        """
        for parent in set(map(posixpath.dirname, names)):
            own = [name for name in names if posixpath.dirname(name) == parent]
            try:
                is_folder = self._send(_children, parent)
            except CheckpointError as error:
                self._left |= dict.fromkeys(own, str(error))
                continue
            for name in filter(is_folder.get, own):
                self._remove_listed(list(self._attempt(name, _children) or ()))
            self._delete([n for n in own if n in is_folder and not self._has_leftovers(n)])

    def _delete(self, names: list[str]) -> None:
        """All in one request, or else one by one, since obstore stops at the first error."""
        if len(names) > 1:
            with suppress(CheckpointError):
                return self._send(lambda _, store: store.delete(names))
        in_parallel(self._attempt, [(name, _delete_one) for name in names], DELETES_AT_ONCE)

    def _has_leftovers(self, name: str) -> bool:
        return any(f"{each}/".startswith(f"{name}/") for each in self._left)

    def _attempt(self, name: str, call: Callable[[str, Any], Any]) -> Any:
        """The call's result, or None if it fails."""
        try:
            return self._send(call, name)
        except CheckpointError as error:
            self._left[name] = str(error)
            return None

    def _send(self, call: Callable[[str, Any], Any], name: str = "") -> Any:
        if len(self._unanswered) >= MAX_UNANSWERED:
            raise Unreachable(self._unanswered[0])
        try:
            with client.request(self._url, self._settings, "remove", name) as store:
                return call(name, store)
        except CheckpointError as error:
            self._settings = self._settings._replace(retry=False)
            if isinstance(error, Unreachable):
                self._unanswered.append(str(error))
            raise


def _files_under(name: str, store: Any) -> list[str]:
    return [each["path"] for batch in store.list(name) for each in batch]


def _children(name: str, store: Any) -> dict[str, bool]:
    """The paths of what is directly in a folder, and whether each is a folder."""
    found = store.list_with_delimiter(name or None)
    files = {each["path"]: False for each in found["objects"] if each["path"] != name}
    return files | dict.fromkeys(found["common_prefixes"], True)


def _delete_one(name: str, store: Any) -> None:
    with suppress(FileNotFoundError):
        store.delete(name)
