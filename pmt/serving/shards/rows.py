"""The caller's side of an export on shards: loading it there, and fetching rows by their keys."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmt.errors import CheckpointError, Error
from pmt.files import Directory
from pmt.files.manifest import Link, Replaced, reading
from pmt.files.parallel import in_parallel
from pmt.serving.files import Files, arrays_of
from pmt.serving.folder import FORMAT
from pmt.serving.program import Program
from pmt.serving.shards.ranges import KeyRange, check_digests, split_banks
from pmt.serving.shards.share import Share, on_share
from pmt.serving.shards.tables import FetchedTables
from pmt.serving.shards.trips import REMEDY, Trips
from pmt.serving.stored import LAST_KEY, StoredBank
from pmt.store.base import CPU
from pmt.store.sharded import Sharded
from pmt.store.sharded.session import Handle
from pmt.tensor.retrieval import TopK

Ranges = Mapping[str, Sequence[KeyRange]]


class ShardedRows:
    """`Rows` that a storage's shards hold for as long as this object lives.

    Every request names its own shares, so it sees one version on all shards whatever an update
    does meanwhile.
    """

    is_local = False

    def __init__(self, storage: Sharded, trips: Trips, ranges: Ranges) -> None:
        self._storage, self._trips, self._ranges = storage, trips, ranges
        self._links: set[str] = set()
        self._strides: dict[str, int] = {}
        session, token = trips.session, secrets.token_hex(8)
        self._handle = Handle(session, session.shards)
        self._names = [f"{token}-{shard}" for shard in session.shards]
        own = ({bank: each[shard] for bank, each in ranges.items()} for shard in session.shards)
        pairs = zip(self._names, own, strict=True)
        trips.call([("hold", self._handle.key, Share, *pair) for pair in pairs])

    @classmethod
    def on(cls, storage: Sharded) -> ShardedRows:
        """The rows of no export. Shards are started, and replaced if one has been lost."""
        if storage.on.device != CPU:
            raise ValueError(f"an export is served from the shards' CPUs, not on={storage.on!r}")
        if storage.trainers > 1:
            raise Error(
                "the ranks of torch.distributed share their shards, so they cannot serve from "
                "them; call load_exported in a process of its own"
            )
        session = storage.revive()
        session.remedy = REMEDY
        return cls(storage, Trips(session), {})

    def alive(self) -> ShardedRows:
        self._trips.session.ping()
        return self if self._trips.session.loss is None else self.on(self._storage)

    def links(self) -> set[str]:
        return self._links

    def back_to(self, checksum: str) -> ShardedRows:
        rows = ShardedRows(self._storage, self._trips, self._ranges)
        rows._links = set.intersection(*rows._each("back_to", checksum, base=self))
        rows._strides = self._strides
        return rows

    def after(self, files: Files, verify: bool, later: Sequence[Link]) -> ShardedRows:
        link, is_delta = (files.folder, files.manifest), bool(files.manifest.get("base"))
        files.verified()
        with FORMAT.following(*link), reading(files.folder, FORMAT.manifest):
            ranges = self._ranges if is_delta else split_banks([link, *later], len(self._names))
            arrays = arrays_of(files.manifest)
            strides = {bank: arrays[bank].shape[1] * arrays[bank].dtype.itemsize for bank in ranges}
        rows = self._read(link, ranges, verify or not isinstance(files.folder, Directory))
        checksum = files.manifest["checksum"]
        links = rows._each("apply", checksum, base=self) if is_delta else None
        rows._links = set.intersection(*(links or rows._each("apply", checksum, None)))
        rows._strides = strides
        return rows

    def verify(self, links: Sequence[Link]) -> None:
        for link in links:
            Files(link, rows=False).verified()
            self._read(link, self._ranges, True)

    def _read(self, link: Link, ranges: Ranges, verify: bool) -> ShardedRows:
        rows = ShardedRows(self._storage, self._trips, ranges)
        scratch = getattr(self._storage.on, "path", None)
        with FORMAT.following(*link):
            check_digests(link, rows._each("read", link, verify, scratch))
        return rows

    def _each(self, method: str, *arguments: Any, base: ShardedRows | None = None) -> list[Any]:
        """Call a method of each share beside the requests. A `base` is its last argument."""
        session = self._trips.session

        def call(shard: int) -> Any:
            own = (*arguments, base._names[shard]) if base else arguments
            try:
                return session.peers[shard](partial(on_share, self._names[shard], method, *own))
            except (CheckpointError, OSError) as error:
                # If the export has been replaced for the caller too, that is raised instead.
                cause = "it sees another export there" if isinstance(error, Replaced) else error
                where = session.links.describe(shard)
                raise CheckpointError(f"{where} cannot load its share: {cause}") from error

        with self._trips.explaining_loss():
            session.check()
            return in_parallel(call, zip(session.shards), len(session.shards))

    def tables(self, manifest: Mapping[str, Any], program: Program) -> FetchedTables:
        searched = {name: manifest["tables"][name] for name in program.searched_tables}
        self._each("prepare", searched, manifest["quantize"])
        return FetchedTables(manifest, self, program)

    def release(self) -> None:
        self._trips.session.ping()  # any message tells the shards what to free

    def _ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        key = self._handle.key
        return self._trips.call([("ask", key, "answer", method, *own) for own in arguments])

    def _ask_owners(self, method: str, keys: Mapping[str, np.ndarray]) -> list[Any]:
        """Send each shard its part of some banks' rising keys."""
        parts: list[dict[str, Tensor]] = [{} for _ in self._names]
        for bank, wanted in keys.items():
            cuts = wanted.searchsorted([each.start for each in self._ranges[bank][1:]])
            for part, own in zip(parts, np.split(wanted, cuts), strict=True):
                part[bank] = torch.from_numpy(own)
        return self._ask(method, list(zip(parts)))

    def held(self, bank: str, keys: np.ndarray) -> np.ndarray:
        distinct, positions = np.unique(keys, return_inverse=True)
        answers = self._ask_owners("held", {bank: distinct})
        return torch.cat([held for (held,) in answers]).numpy()[positions]

    def fetch(self, keys: Mapping[str, np.ndarray]) -> dict[str, StoredBank]:
        """Banks that have only the rows of some rising, distinct keys."""
        answers, banks = self._ask_owners("fetch", keys) if keys else [], self.empty_banks()
        for number, (bank, wanted) in enumerate(keys.items()):
            held, rows = zip(*(answer[number] for answer in answers), strict=True)
            found = np.append(wanted[torch.cat(held).numpy()], LAST_KEY)
            banks[bank] = StoredBank.of(
                torch.cat([*rows, banks[bank].rows]), torch.from_numpy(found)
            )
        return banks

    def empty_banks(self) -> dict[str, StoredBank]:
        last = torch.tensor([LAST_KEY], device="cpu")
        return {
            bank: StoredBank.of(torch.zeros(1, stride, dtype=torch.uint8, device="cpu"), last)
            for bank, stride in self._strides.items()
        }

    def search(self, table: str, queries: Tensor, k: int, exclude: Tensor) -> list[TopK]:
        """The best rows of each shard that has a part of the table."""
        answers = self._ask("search", [(table, queries, k, exclude)] * len(self._names))
        return [each for each in answers if each is not None]
