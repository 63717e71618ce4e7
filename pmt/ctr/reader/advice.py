"""Warnings about columns that hold lists in another notation, or that give the label away."""

import re
import shlex
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from pmt.ctr.reader.sample import RowSample
from pmt.ctr.reader.source import LogColumn, all_bytes, is_list
from pmt.ctr.schema import Schema, quoted

_SAMPLE = 1000  # cells of a column
_SAMPLE_CHARACTERS = 1000  # of a cell
_MIN_ROWS = 10  # of each label; fewer may agree with a column by chance
_MAX_UNEXPLAINED = 0.05  # of the label's variance, by a column that gives it away

_LIST_MARKS = "^;|\x01\x02\x03"  # between two words, these rarely mean anything but a list
_PROSE_MARKS = ",; ~#"


def advise(column: LogColumn, separator: str) -> str | None:
    """What to tell the user about a categorical column, judging by one block of it."""
    if is_list(column.cells.type):
        return None
    text = column.text(separator)
    sample = text.filter(pc.not_equal(text, ""))[:_SAMPLE]
    if not len(sample) or all_bytes(text).isalnum():
        return None
    cells = pc.utf8_slice_codeunits(sample, 0, _SAMPLE_CHARACTERS).to_pylist()
    for mark in dict.fromkeys(_LIST_MARKS + _PROSE_MARKS):
        if mark != separator and (example := _list_among(cells, mark, separator)):
            typed = shlex.quote(mark) if mark.isprintable() else f"$'\\x{ord(mark):02x}'"
            return (
                f"has cells such as {quoted(example)}, each read as one value; "
                f"if they are lists, add --list-separator {typed}"
            )
    return None


def giveaways(schema: Schema, sample: RowSample) -> Iterator[str]:
    """The columns that alone tell nearly every row's label."""
    rows, positives = sample.rows, sample.positives
    if min(positives.sum(), (rows - positives).sum()) < _MIN_ROWS:
        return
    lengths = dict(schema.vectors)
    names = [name for name in schema.dense for _ in range(lengths.get(name, 1))]
    whole = _variance(rows.sum(keepdims=True), positives.sum(keepdims=True))
    columns = [*sample.dense.T, *sample.cells.T]
    for index, (name, values) in enumerate(
        zip([*names, *schema.categorical], columns, strict=True)
    ):
        slots = np.unique(values, return_inverse=True)[1]
        counts = np.stack([np.bincount(slots, rows), np.bincount(slots, positives)])
        once = counts[0] == 1  # these say nothing one by one, but may together
        left = _variance(*counts[:, ~once]).sum() + _variance(*counts[:, once].sum(1))
        if index < len(names):  # or a threshold may split the labels
            below = counts.cumsum(1)
            left = min(left, (_variance(*below) + _variance(*below[:, -1:] - below)).min())
        if left < _MAX_UNEXPLAINED * whole:
            yield name


def _variance(rows: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """An unbiased estimate of the labels' variance in each group, times its rows."""
    return positives * (rows - positives) / np.maximum(rows - 1, 1)


def _most(pattern: re.Pattern[str], cells: list[str]) -> bool:
    return 2 * sum(bool(pattern.search(cell)) for cell in cells) > len(cells)


def _list_among(cells: list[str], mark: str, separator: str) -> str | None:
    """A cell that `mark` splits, if it seems to separate the values of this column."""
    marked = [cell for cell in cells if mark in cell and separator not in cell]
    if 10 * len(marked) < len(cells):
        return None
    if mark in _LIST_MARKS and _most(re.compile(rf"\w{re.escape(mark)}[-\w]"), marked):
        return marked[0]
    # Lists differ in length, and combine few values into many different cells.
    lists = [cell.split(mark) for cell in set(cells)]
    values = {value.strip() for each in lists for value in each}
    return marked[0] if len(set(map(len, lists))) > 2 and len(values) < len(lists) else None
