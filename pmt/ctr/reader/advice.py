"""Warnings about categorical columns that were probably meant to be read in another way."""

import re
import shlex

import pyarrow as pa
import pyarrow.compute as pc

from pmt.ctr.reader.dense import vector_length
from pmt.ctr.reader.source import LogColumn, all_bytes, is_list
from pmt.ctr.schema import quoted

_SAMPLE = 1000  # cells of a column
_SAMPLE_CHARACTERS = 1000  # of a cell
_MANY_NUMBERS = 100  # fewer may well be categories, such as ratings or versions
_FRACTION = re.compile(r"\d\.\d*[1-9]")
_DECIMAL = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")

_LIST_MARKS = "^;|\x01\x02\x03"  # between two words, these rarely mean anything but a list
_PROSE_MARKS = ",; ~#"


def advise(column: LogColumn, separator: str) -> str | None:
    """What to tell the user about a categorical column, judging by one block of it."""
    text = column.text(separator)
    option = f"--dense {shlex.quote(column.name)}"
    as_dense = f"which are read as categories; to read them as numbers, add {option}"
    if is_list(kind := column.cells.type):
        return f"holds vectors, {as_dense}" if pa.types.is_floating(kind.value_type) else None
    sample = text.filter(pc.not_equal(text, ""))[:_SAMPLE]
    if not len(sample) or all_bytes(text).isalnum():
        return None
    cells = pc.utf8_slice_codeunits(sample, 0, _SAMPLE_CHARACTERS).to_pylist()
    if _most(_FRACTION, cells) and vector_length(column, separator) > 1:
        return f"holds vectors, {as_dense}"
    if all(map(_DECIMAL.fullmatch, cells)):
        fractions = {cell for cell in cells if _FRACTION.search(cell.replace(",", "."))}
        return f"holds decimal numbers, {as_dense}" if len(fractions) > _MANY_NUMBERS else None
    for mark in dict.fromkeys(_LIST_MARKS + _PROSE_MARKS):
        if mark != separator and (example := _list_among(cells, mark, separator)):
            typed = shlex.quote(mark) if mark.isprintable() else f"$'\\x{ord(mark):02x}'"
            return (
                f"has cells such as {quoted(example)}, each read as one value; "
                f"if they are lists, add --list-separator {typed}"
            )
    return None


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
