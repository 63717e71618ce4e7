"""The `pmt` command: parses arguments, and turns every expected failure into one line."""

import argparse
import contextlib
import functools
import gc
import io
import json
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pmt
from pmt import checkpoint, serving
from pmt.ctr import terminal
from pmt.ctr.demo import demo
from pmt.ctr.folder import checkpoint_at
from pmt.ctr.options import DEFAULT_DIM, MAX_ADMIT_AFTER, Options
from pmt.ctr.precompile import DIMS, DTYPES, precompile
from pmt.ctr.predict import predict
from pmt.ctr.reader import Form
from pmt.ctr.schema import LIST_SEPARATOR, plain_name
from pmt.ctr.train import train
from pmt.files import location_of

SERVE_DEFAULTS = {
    **{"name": "model", "host": "127.0.0.1", "port": 8000, "shards": 0, "poll": 0.5},
    **{"max_bytes": 32 << 20, "max_values": 1 << 21, "max_pending": 128},
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    if argv is None:  # the process is the command's, whose exit would walk all modules for 1 s
        gc.freeze()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a column's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `pmt predict ... | head`; Python's last flush must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (pmt.Error, OSError, MemoryError) as error:
        terminal.say(f"error: {str(error) or 'out of memory'}")
        return 1
    except KeyboardInterrupt:
        terminal.say("interrupted" + ("; add --resume to continue" if command is _train else ""))
        return 130
    return 0


def _train(**options: object) -> None:
    terminal.show(train(Options(**options)).summary)  # type: ignore[arg-type]


def _predict(export: str, files: list[str], columns: list[str], encoding: str | None) -> None:
    with terminal.progress("Predicting", wanted=not sys.stdout.isatty()) as advance:
        for batch in predict(export, files, Form(tuple(columns), encoding)):
            sys.stdout.write("".join(f"{p:.9g}\n" for p in batch.tolist()))
            advance(len(batch))


def _serve(**options: Any) -> None:
    from pmt.server.command import serve  # the other commands work without the `serve` extra

    serve(**options)


def _inspect(path: str) -> None:
    location = location_of(path)
    if serving.is_export(location):
        found = serving.describe(location)
    else:
        found = checkpoint.describe(location := checkpoint_at(location))
    facts = {
        found.kind: f"{location} (format {found.version}, every checksum verified)",
        "size": terminal.size(found.bytes),
        **found.details,
    }
    if found.extra is not None:
        facts["extra"] = json.dumps(found.extra, ensure_ascii=False, default=repr)
    terminal.show(facts)
    print()
    rows = (
        [t.name, f"{t.rows:,}", t.dim, t.dtype, f"{t.stored_rows:,}", terminal.size(t.bytes)]
        for t in found.tables
    )
    terminal.show_table(["table", "rows", "dim", "dtype", "stored rows", "size"], rows)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pmt", description="Train and serve click-through models.")
    parser.add_argument("--version", action="version", version=f"pmt {pmt.__version__}")
    commands = parser.add_subparsers(required=True, title="commands")

    def add(name: str, run: Callable[..., None], brief: str, more: str) -> argparse.ArgumentParser:
        about = f"{brief[0].upper()}{brief[1:]}. {more}"
        command = commands.add_parser(name, help=brief, description=about, allow_abbrev=False)
        command.set_defaults(command=run)
        return command

    more = "It starts two Ray shards on this machine and uses no network."
    command = add("demo", demo, "train, export and serve a model on a synthetic click log", more)
    command.add_argument("--out", type=_local, metavar="DIR", help="keep the files in this folder")

    more = (
        "It reads CSV, TSV and Parquet with a header, Criteo's layout and libFM's one-hot rows, "
        "compressed or not. It tells numbers from categories, and leaves out row ids. "
        "It writes DIR/checkpoints/, DIR/export/ and DIR/metrics.json."
    )
    _add_train_arguments(add("train", _train, "train a DLRM on click logs", more))

    more = "The columns may come in any order, with or without the label."
    command = add("predict", _predict, "print one click probability for each row", more)
    command.add_argument("export", metavar="EXPORT", help="DIR/export of pmt train, or its URL")
    command.add_argument("files", nargs="+", metavar="FILE", help="click logs, read in this order")
    _add_file_arguments(command)

    more = (
        "It speaks the Open Inference Protocol (KServe v2), follows PATH as exports come and go, "
        "and finishes its requests on SIGTERM."
    )
    _add_serve_arguments(add("serve", _serve, "serve an export over HTTP", more))

    more = "It reads every byte, and fails if any is missing or altered."
    command = add("inspect", _inspect, "describe and verify a checkpoint or an export", more)
    about = "a folder or URL of either, or DIR for its latest checkpoint"
    command.add_argument("path", metavar="PATH", help=about)

    more = (
        "Later processes then start at once, if they have the same kind of CPU and the same cache: "
        "NUMBA_CACHE_DIR, else the package's folder, else the user's cache folder."
    )
    _add_compile_arguments(add("compile", precompile, "compile the CPU kernels beforehand", more))
    return parser


def _add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a folder or URL: an export, a run, or a folder of them whose names are numbers"
    parser.add_argument("path", type=_named, metavar="PATH", help=about)

    def option(flag: str, kind: Callable[[str], object], metavar: str, about: str) -> None:
        default = SERVE_DEFAULTS[flag[2:].replace("-", "_")]
        about += f" (default: {default})"
        parser.add_argument(flag, type=kind, default=default, metavar=metavar, help=about)

    count = _ranged(int, 1, 2**62, "a whole number, 1 or more")
    option("--name", _model_name, "NAME", "the model's name in the routes")
    option("--host", str, "HOST", "the address to listen on; 0.0.0.0 is open to the network")
    option("--port", _ranged(int, 0, 2**16, "from 0 to 65535"), "PORT", "0 takes a free one")
    about = "Ray actors that hold the tables; 0 maps them in the process"
    option("--shards", _ranged(int, 0, 2**31, "a whole number, 0 or more"), "N", about)
    seconds = _ranged(float, math.ulp(0), 1e6, "a number of seconds above 0")
    option("--poll", seconds, "SECONDS", "between two looks at PATH")
    option("--max-bytes", count, "N", "in a request's body")
    option("--max-values", count, "N", "in a request's inputs, and in a reply's JSON")
    option("--max-pending", count, "N", "requests in progress, past which others get a 503")


def _add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    several = functools.partial(parser.add_argument, nargs="+", action="extend", default=[])
    several("--dtype", dest="dtypes", choices=DTYPES, help=f"of the tables (default: {DTYPES[0]})")
    about = f"the tables' widths (default: {' '.join(map(str, DIMS))}, which cover all others)"
    several("--dim", dest="dims", type=_width, metavar="N", help=about)
    several("--quantize", choices=["int8", "int4"], help="also for serving such exports")
    about = "also for routing ids to shards; starts two Ray shards on this machine"
    parser.add_argument("--sharded", action="store_true", help=about)


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="click logs, read in this order")
    parser.add_argument("--out", type=_local, required=True, metavar="DIR", help="the run's folder")

    def option(flag: str, kind: Callable[[str], object], metavar: str, about: str) -> None:
        default = getattr(Options, flag[2:].replace("-", "_"))
        about += "" if default is None else f" (default: {default})"
        group.add_argument(flag, type=kind, default=default, metavar=metavar, help=about)

    count = _ranged(int, 1, 2**31, "a whole number, 1 or more")
    natural = _ranged(int, 0, 2**63, "a whole number, 0 or more")

    group = parser.add_argument_group("columns")
    option("--label", plain_name, "COL", "0 or 1 (default: the one named label, click or clicked)")
    finite = _ranged(float, -sys.float_info.max, math.inf, "a number")
    option("--threshold", finite, "X", "the label is a number, and counts as 1 from X up")
    option("--positive", str, "VALUE", "the label has two values, and this one counts as 1")
    for flag, about in (
        ("--dense", "numbers or vectors"),
        ("--categorical", "categories, also if they look like numbers or would be left out"),
        ("--ignore", "columns to leave out"),
    ):
        about += "; names or patterns such as 'item_*', separated by commas"
        group.add_argument(
            flag, type=_names, action="extend", default=[], metavar="COLS", help=about
        )
    about = f"separates the values in a cell (default: RUN's, or {LIST_SEPARATOR})"
    option("--list-separator", _character, "C", about)

    _add_file_arguments(parser)

    group = parser.add_argument_group("training")
    option("--dim", _width, "N", f"the width of a table's rows (default: RUN's, or {DEFAULT_DIM})")
    option("--lr", _ranged(float, math.ulp(0), 1e30, "above 0"), "X", "the tables' learning rate")
    option("--batch-size", count, "N", "rows in a step, over all trainers")
    option("--epochs", count, "N", "passes over the rows (default: 1, or what a small log needs)")
    share = _ranged(float, 0, 1, "at least 0 and below 1")
    option("--holdout", share, "X", "the share of rows to score instead of train on")
    about = "hold out the last rows, or random ones (default: last)"
    group.add_argument("--split", choices=["last", "random"], default="last", help=about)
    about = "train on the rows in the order of the files"
    group.add_argument("--no-shuffle", dest="shuffle", action="store_false", help=about)
    option("--seed", natural, "N", "fixes the initial weights and the order of the rows")

    group = parser.add_argument_group("retraining")
    option("--init-from", _named, "RUN", "start from this run's best epoch; may be a URL")
    steps = _ranged(int, 1, MAX_ADMIT_AFTER + 1, f"from 1 to {MAX_ADMIT_AFTER}")
    option("--admit-after", steps, "K", "give a value a row in the K-th step that has it")
    rows = _ranged(int, 1, 2**63, "a whole number, 1 or more")
    option("--max-rows", rows, "N", "keep each table's N most recently updated rows")

    group = parser.add_argument_group("scale")
    option("--shards", natural, "N", "Ray actors that hold the tables; 0 keeps them in the process")
    option("--trainers", count, "N", "processes that share each batch; needs --shards")
    option("--address", str, "RAY", "the Ray cluster to join (default: start one on this machine)")
    option("--disk", _local, "PATH", "hold the tables in working files here instead of in memory")

    group = parser.add_argument_group("checkpoints and export")
    option("--checkpoint-every", count, "STEPS", "also saved after each epoch and on Ctrl-C")
    group.add_argument("--resume", action="store_true", help="continue from the last checkpoint")
    group.add_argument("--quantize", choices=["int8", "int4"], help="shrink the export's tables")


def _add_file_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("files")
    about = "the columns of files without a header, separated by commas"
    group.add_argument("--columns", type=_names, default=[], metavar="NAMES", help=about)
    about = "of text files, such as cp1250 (default: found from each file's bytes)"
    group.add_argument("--encoding", metavar="NAME", help=about)


def _width(text: str) -> object:
    return _ranged(int, 1, 4097, "from 1 to 4096")(text)


def _local(text: str) -> Path:
    try:
        absolute = str(location_of(text))
    except pmt.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not os.path.isabs(absolute):
        raise argparse.ArgumentTypeError(f"must be a folder on disk, not the URL {absolute}")
    return Path(absolute if text.lower().startswith("file:/") else text)


def _named(text: str) -> str:
    if not text:  # an unset shell variable must not silently start training from scratch
        raise argparse.ArgumentTypeError("must be a folder or a URL, not ''")
    return text


def _model_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"must be letters, digits, '_', '.' and '-', not {text!r}")
    return text


def _character(text: str) -> str:
    text = "\t" if text == r"\t" else text
    if len(text) != 1 or not (text.isascii() or text.isprintable()):
        raise argparse.ArgumentTypeError(f"must be one character, not {text!r}")
    return text


def _names(text: str) -> list[str]:
    return [plain_name(name) for name in text.split(",") if name.strip()]


def _ranged(kind: type, least: float, limit: float, wanted: str) -> Callable[[str], object]:
    def parse(text: str) -> object:
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) < limit:
                return value
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse
