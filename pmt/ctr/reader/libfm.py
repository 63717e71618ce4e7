"""One-hot rows in libSVM's notation, as libFM takes them: `-1 14:1 907:1 2210:1`.

The n-th entry of each line is a categorical column `cn`, and its index is the value.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pmt.ctr.reader.source import MAX_COLUMNS, LogColumn, all_bytes
from pmt.ctr.reader.text import HEAD_ROWS, TextFile, whole_lines
from pmt.ctr.schema import LogError, quoted

_COMMENT = re.compile(rb"#[^\r\n]*")
_LINE = re.compile(rb"\s*+([-+\d.,eE]++\s++)?((\d++|qid):[-+\d.eE]++(:[-+\d.eE]++)?\s*+)++")
_BARE_LABEL = re.compile(rb"\s*+[-+]?[\d.]++\s*+")
_ONE_HOT = r"^\d+:\+?1(\.0*)?([eE][-+]?0+)?$"


def first_libsvm_line(head: bytes) -> list[bytes] | None:
    """The words of a file's first line of data, if the file is in libSVM's notation."""
    text = _COMMENT.sub(b" ", head[: whole_lines(head)])
    lines = [line for line in text.splitlines() if line.strip()][:HEAD_ROWS]
    entries = [bool(_LINE.fullmatch(line)) for line in lines]
    if lines and 2 * sum(entries) >= len(lines) and (entries[0] or _BARE_LABEL.fullmatch(lines[0])):
        return lines[0].split()
    return None


class LibFM:
    def __init__(self, text: TextFile, first_line: Sequence[bytes]) -> None:
        self.file, self._text = text.file, text
        if first_line[-1].count(b":") == 2:
            raise LogError(
                f"{self.file}: this is libffm's notation, FIELD:INDEX:VALUE, which is not "
                "read; convert it to CSV or Parquet, with a column for each field"
            )
        self._label = ["label"] if b":" not in first_line[0] else []
        self._entries = len(first_line) - len(self._label)
        self.names = [*self._label, *(f"c{n + 1}" for n in range(self._entries))]
        if len(self.names) <= MAX_COLUMNS:  # the caller refuses more
            next(self.blocks([]))  # refuses other libSVM files before their columns are blamed

    def blocks(self, names: Sequence[str]) -> Iterator[list[LogColumn]]:
        empty = 0
        for block, row in self._text.lines():
            lines = pa.array(block, pa.binary())
            if b"#" in all_bytes(lines):
                lines = pc.replace_substring_regex(lines, "#.*", "")
            lines = pc.ascii_trim_whitespace(lines.view(pa.string()))
            filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
            rows, empty = row + filled, empty + len(lines) - len(filled)
            if len(rows):
                cells = self._cells(pc.ascii_split_whitespace(lines.take(filled)), rows)
                yield [LogColumn(self.file, name, cells[name], rows) for name in names]
        self._text.report({"empty or comment row(s)": empty})

    def _cells(self, words: pa.Array, rows: np.ndarray) -> dict[str, pa.Array]:
        counts = pc.list_value_length(words).to_numpy() - len(self._label)
        if (bad := counts != self._entries).any():
            problem = f"it has {counts[bad.argmax()]} entries, and the first has {self._entries}"
            raise self._other_libsvm(rows[bad.argmax()], problem)
        flat, width = words.flatten().view(pa.binary()), len(self.names)
        good = pc.match_substring_regex(flat, _ONE_HOT).to_numpy(zero_copy_only=False)
        if (bad := ~good & (np.arange(len(flat)) % width >= len(self._label))).any():
            entry = flat[int(bad.argmax())].as_py().decode(errors="replace")
            raise self._other_libsvm(rows[bad.argmax() // width], f"it has {quoted(entry)}")
        cells = {n: flat.take(np.arange(i, len(flat), width)) for i, n in enumerate(self.names)}
        for name in self.names[len(self._label) :]:
            cells[name] = pc.list_element(pc.split_pattern(cells[name], ":"), 0)
        return cells

    def _other_libsvm(self, row: int, problem: str) -> LogError:
        return LogError(
            f"{self.file}, row {row}: {problem}; a libSVM file is read only if each line has the "
            "same number of entries, all of the form INDEX:1, so convert this one to CSV or Parquet"
        )
