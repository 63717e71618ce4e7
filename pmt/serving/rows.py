"""Where a server keeps the rows of an export."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from pmt.serving.chain import Chain
from pmt.serving.compiled import CompiledTables
from pmt.serving.files import Files
from pmt.serving.lookups import Tables
from pmt.serving.program import Program


class ServedTables(Tables, Protocol):
    def compile(self) -> None:
        """Compile the kernels that requests will need."""

    def lenient(self) -> Tables:
        """A copy that gives zeros for bad ids and offsets, instead of raising."""


class Rows(Protocol):
    """The rows of one export, or at first of none. They never change."""

    def links(self) -> set[str]:
        """The checksums of the exports that `back_to` reaches without their folders."""

    def back_to(self, checksum: str) -> Self: ...

    def after(self, files: Files, verify: bool) -> Self:
        """The rows of a full export, or of a delta whose base these are."""

    def tables(self, manifest: Mapping[str, Any], program: Program) -> ServedTables: ...

    def held(self, bank: str, keys: np.ndarray) -> np.ndarray:
        """Which keys have a row."""


@dataclass(frozen=True)
class LocalRows:
    """`Rows` that this process has mapped."""

    chain: Chain | None = None

    def links(self) -> set[str]:
        return self.chain.links() if self.chain else set()

    def back_to(self, checksum: str) -> LocalRows:
        assert self.chain
        return LocalRows(self.chain.back_to(checksum))

    def after(self, files: Files, verify: bool) -> LocalRows:
        step = self.chain.after if self.chain and files.manifest.get("base") else Chain.of
        return LocalRows(step(files.manifest["checksum"], files.verified(rows=verify).arrays()))

    def tables(self, manifest: Mapping[str, Any], program: Program) -> ServedTables:
        assert self.chain
        return CompiledTables(manifest, self.chain.banks, program.groups, program.whole_tables)

    def held(self, bank: str, keys: np.ndarray) -> np.ndarray:
        assert self.chain
        return self.chain.banks[bank].read(keys)[0]
