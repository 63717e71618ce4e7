"""Where a server keeps the rows of an export."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from pmt.files.manifest import Link
from pmt.serving.chain import Chain
from pmt.serving.compiled import CompiledTables
from pmt.serving.files import Files
from pmt.serving.folder import FORMAT
from pmt.serving.lookups import Tables
from pmt.serving.program import Program


class ServedTables(Tables, Protocol):
    def compile(self) -> None:
        """Compile the kernels that requests will need."""

    def lenient(self) -> Tables:
        """A copy that gives zeros for bad ids and offsets, instead of raising."""


class Rows(Protocol):
    """The rows of one export, or at first of none. They never change."""

    @property
    def is_local(self) -> bool:
        """Whether this process maps the banks' files."""

    def alive(self) -> Self:
        """These rows, or if they have been lost, those of no export."""

    def links(self) -> set[str]:
        """The checksums of the exports that `back_to` reaches without their folders."""

    def back_to(self, checksum: str) -> Self: ...

    def after(self, files: Files, verify: bool, later: Sequence[Link]) -> Self:
        """The rows of a full export, or of a delta whose base these are. `later` ones follow."""

    def verify(self, links: Sequence[Link]) -> None:
        """Read every byte of some links of these rows' chain."""

    def release(self) -> None:
        """Free now the rows of other exports that nothing refers to."""

    def tables(self, manifest: Mapping[str, Any], program: Program) -> ServedTables: ...

    def held(self, bank: str, keys: np.ndarray) -> np.ndarray:
        """Which keys have a row."""


@dataclass(frozen=True)
class LocalRows:
    """`Rows` that this process has mapped."""

    chain: Chain | None = None
    is_local = True

    def alive(self) -> LocalRows:
        return self

    def links(self) -> set[str]:
        return self.chain.links() if self.chain else set()

    def back_to(self, checksum: str) -> LocalRows:
        assert self.chain
        return LocalRows(self.chain.back_to(checksum))

    def after(self, files: Files, verify: bool, later: Sequence[Link]) -> LocalRows:
        step = self.chain.after if self.chain and files.manifest.get("base") else Chain.of
        return LocalRows(step(files.manifest["checksum"], files.verified(rows=verify).arrays()))

    def verify(self, links: Sequence[Link]) -> None:
        FORMAT.verify(links)

    def release(self) -> None:
        pass

    def tables(self, manifest: Mapping[str, Any], program: Program) -> ServedTables:
        assert self.chain
        return CompiledTables(manifest, self.chain.banks, program.groups, program.whole_tables)

    def held(self, bank: str, keys: np.ndarray) -> np.ndarray:
        assert self.chain
        return self.chain.banks[bank].read(keys)[0]
