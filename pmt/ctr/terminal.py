"""The commands' output. Results go to stdout, and progress to stderr if it is a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

Advance = Callable[[int], None]


def printable(text: object) -> str:
    """Escape control characters, so that text from a file cannot send commands to a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(message: object) -> None:
    sys.stderr.write(f"pmt: {printable(message)}\n")  # Ray Train would show a `print` twice


def warn(message: str) -> None:
    say(f"warning: {message}")


def show(facts: Mapping[str, object]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        print(printable(f"{name:{width}}  {value}"), flush=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=sys.maxsize).print(table)


@contextlib.contextmanager
def progress(
    title: str, total: int | None = None, done: int = 0, *, wanted: bool = True
) -> Iterator[Advance]:
    """A bar that counts rows and then goes away."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda rows: None
        return
    columns = *Progress.get_default_columns(), TextColumn("{task.completed:,} rows")
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda rows: bar.advance(task, rows)


@contextlib.contextmanager
def progress_lines(title: str, total: int, done: int) -> Iterator[Advance]:
    """Print a line at every 10%, since Ray's log forwarding cannot show a progress bar."""

    def advance(rows: int) -> None:
        nonlocal done
        done += rows
        if 10 * done // total > 10 * (done - rows) // total:
            say(f"{title}: {done:,} of {total:,} rows")

    yield advance


def size(count: float) -> str:
    for unit in "bytes", "KiB", "MiB", "GiB", "TiB":
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:,.{0 if unit == 'bytes' else 1}f} {unit}"
