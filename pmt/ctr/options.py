"""The options of `pmt train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pmt
from pmt.ctr.reader import Form

DEFAULT_DIM = 16
MAX_ADMIT_AFTER = 2**20  # the most that pmt's optimizers take


@dataclass(frozen=True)
class Options:
    files: Sequence[str]
    out: Path
    label: str | None = None
    dense: Sequence[str] = ()
    categorical: Sequence[str] = ()
    ignore: Sequence[str] = ()
    threshold: float | None = None
    positive: str | None = None
    columns: Sequence[str] = ()
    encoding: str | None = None
    list_separator: str | None = None  # that of `init_from`, or else the default
    dim: int | None = None  # that of `init_from`, or else the default
    lr: float = 0.05
    batch_size: int = 256
    epochs: int | None = None  # that of a resumed run, or else as many as a small log needs
    holdout: float = 0.2
    split: Literal["last", "random"] = "last"
    shuffle: bool = True
    seed: int = 0
    init_from: str | None = None
    admit_after: int = 1
    max_rows: int | None = None
    shards: int = 0
    trainers: int = 1
    address: str | None = None
    disk: Path | None = None
    checkpoint_every: int = 10_000
    resume: bool = False
    quantize: Literal["int8", "int4"] | None = None

    def __post_init__(self) -> None:
        if not self.shards and self.trainers > 1:
            raise pmt.Error("--trainers needs --shards, so that the trainers share their tables")
        if not self.shards and self.address:
            raise pmt.Error("--address needs --shards; without them nothing runs on Ray")
        if self.quantize == "int4" and self.width % 2:
            raise pmt.Error("--quantize int4 needs an even --dim, as it packs two values in a byte")

    @property
    def width(self) -> int:
        return self.dim or DEFAULT_DIM

    @property
    def form(self) -> Form:
        return Form(tuple(self.columns), self.encoding)
