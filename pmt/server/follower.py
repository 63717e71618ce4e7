"""Keeps serving the best export that a path has, as exports come and go."""

from __future__ import annotations

import dataclasses
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pmt
from pmt.files import Location, Missing, location_of
from pmt.serving import Exported, Version, checksum, is_export

_log = logging.getLogger("pmt.server")

_NUMBER = re.compile(r"[0-9]+")
# An export that failed may be a copy in progress, so it is tried again. The pause grows with
# the time that the attempt took, so that a large damaged export is not read without end.
_RETRY_FACTOR, _MAX_RETRY_SECONDS = 10, 60.0
_STOP_SECONDS = 5.0  # a download must not hold up the process's exit


@dataclasses.dataclass
class Serving:
    """A model with the name of its version. A request takes one, and uses only that."""

    model: Version
    number: str | None  # its folder's name, if it is one of several
    lost: bool = False  # whether it has lost a shard

    @property
    def version(self) -> str:
        return self.number or self.model.checksum


class _Failure(NamedTuple):
    checksum: str | None
    message: str
    of_shards: bool  # the export itself may be sound
    retry_at: float


class Follower:
    """Loads the best export at a path, and then looks at the path from a thread."""

    def __init__(
        self, path: str | os.PathLike[str], storage: pmt.Sharded | None, interval: float
    ) -> None:
        # A local path is resolved at every look, since it may be a link that is moved.
        self._path = os.path.abspath(path) if os.path.exists(path) else location_of(path)
        self._storage, self._interval = storage, interval
        self._served: Exported | None = None
        self._failures: dict[str | None, _Failure] = {}
        self._listing_failed = False
        self.updates = self.failed_loads = self.failed_listings = 0
        self._load_first()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="pmt-follower", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOP_SECONDS)

    def _load_first(self) -> None:
        for number, export in _candidates(location_of(self._path)):
            if self._try(number, export):
                return
            if (failure := self._failures[number]).of_shards:
                raise pmt.ShardError(failure.message)
        if self._failures:
            raise pmt.CheckpointError(next(iter(self._failures.values())).message)
        raise pmt.CheckpointError(
            f"{self._path} is not an export, a run of pmt train, or a folder of exports "
            "whose names are numbers"
        )

    def _follow(self) -> None:
        while not self._stopped.wait(self._interval):
            try:
                self._look()
                self._listing_failed = False
            except Exception as error:
                self.failed_listings += 1
                if not self._listing_failed:
                    _log.warning("still serving version %s: %s", self.current.version, error)
                self._listing_failed = True

    def _look(self) -> None:
        """Go down from the highest export, to the first that loads or is being served."""
        seen = set()
        for number, export in _candidates(location_of(self._path), self.current.number):
            seen.add(number)
            if self._try(number, export):
                break
            # What is being served outlives damage to its files, unless it has to be read again.
            must_reload = self.current.lost and not self._failures[number].of_shards
            if number == self.current.number and not must_reload:
                break
        self._failures = {n: failure for n, failure in self._failures.items() if n in seen}
        if not seen:
            raise pmt.CheckpointError(f"{self._path} has no export")

    def _try(self, number: str | None, export: Location) -> bool:
        """Whether this export is now being served. If not, `_failures` has the reason."""
        started, found, earlier = time.monotonic(), None, self._failures.get(number)
        try:
            found = checksum(export)
            if earlier and earlier.checksum == found and started < earlier.retry_at:
                return False
            if not self._is_serving(number, found):
                self._switch(number, export)
        except Exception as error:
            if self._served is None and not isinstance(error, pmt.Error | OSError):
                raise  # such as a wrong argument, for which no export is to blame
            if not earlier or earlier.checksum != found:
                self.failed_loads += 1
                _log.warning("cannot serve %s: %s", export, error)
            now, of_shards = time.monotonic(), isinstance(error, pmt.ShardError)
            pause = min(_RETRY_FACTOR * (now - started), _MAX_RETRY_SECONDS)
            self._failures[number] = _Failure(found, str(error), of_shards, now + pause)
            return False
        self._failures.pop(number, None)
        return True

    def _is_serving(self, number: str | None, found: str) -> bool:
        if self._served is None or self.current.lost:
            return False
        return (number, found) == (self.current.number, self.current.model.checksum)

    def _switch(self, number: str | None, export: Location) -> None:
        if self._served is None:
            self._served = pmt.load_exported(export, storage=self._storage, warm=True)
        else:
            self._served.update(export)
            self.updates += 1
        self.current: Serving = Serving(self._served.version, number)
        _log.info("serving version %s, from %s", self.current.version, export)


def _candidates(
    folder: Location, served: str | None = None
) -> Iterator[tuple[str | None, Location]]:
    """The exports that a path offers, each with its number if it has one, highest first.

    To miss the `served` number is to roll back, so that one counts until it is surely gone.
    """
    if export := _export_in(folder):
        yield None, export
        return
    numbers = set(filter(_NUMBER.fullmatch, [*folder.names(), served or ""]))
    for number in sorted(numbers, key=lambda name: (int(name), name), reverse=True):
        if export := _export_in(folder / number, _may_be_export if number == served else is_export):
            yield number, export


def _export_in(folder: Location, test: Callable[[Location], bool] = is_export) -> Location | None:
    """The folder if it is an export, or its export if it is a run."""
    return next(filter(test, (folder, folder / "export")), None)


def _may_be_export(folder: Location) -> bool:
    """Unlike `is_export`, it waits out a swap in two steps, and takes no error for absence."""
    if not is_export(folder):
        try:
            checksum(folder)
        except pmt.CheckpointError as error:
            return not isinstance(error, Missing)
    return True
