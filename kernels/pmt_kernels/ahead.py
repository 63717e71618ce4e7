"""Compiles `update` in a child process, while this one compiles and runs its first lookup.

The child is a fresh interpreter that imports only the kernels, and its only result is files in
the cache. So if it fails or never starts, the step compiles what is missing, as it would have.
"""

import atexit
import contextlib
import gc
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from pmt_kernels import claims, compiler
from pmt_kernels.rows import Format
from pmt_kernels.update import update

_PROGRAM = """
import json, sys
sys.path[:], parent, formats = json.loads(sys.argv[1])
sys.modules["scipy"] = None  # Numba would import it, and no kernel needs it
from pmt_kernels import ahead
ahead.work(parent, formats)
"""


def start(formats: Iterable[Format]) -> threading.Thread | None:
    """Begin to compile the update for the formats that lack it, and give the thread that waits.

    All the processes that share a cache have at most one such child between them. It takes the
    formats in descending order, so a step that takes them in ascending order meets it halfway.
    """
    files = {format: _file_of(format) for format in formats}
    missing = {format: file for format, file in files.items() if file and not os.path.exists(file)}
    if not missing or not _can_help():
        return None
    folder = next(iter(missing.values())).parent
    arguments = sorted(missing, reverse=True), folder
    thread = threading.Thread(target=_supervise, args=arguments, name="pmt-compile", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the process may have no more threads
        return None
    return thread


def _file_of(format: Format) -> Path | None:
    return compiler.cache_file(update, compiler.parallel_types(format))


def _can_help() -> bool:
    # In a frozen or embedding application, `sys.executable` may be the user's own program.
    is_python = Path(sys.executable or "").name.startswith("python")
    return is_python and not getattr(sys, "frozen", False) and _cores() >= 2


def _cores() -> float:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or the quota is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, int(quota) / int(period))
    return cores


def _supervise(formats: list[Format], folder: Path) -> None:
    with claims.attempt(folder / "ahead") as free, contextlib.suppress(OSError):
        if not free or not os.access(folder, os.W_OK):
            return
        paths = [path for path in sys.path if isinstance(path, str)]
        job = json.dumps([paths, os.getpid(), [format.key for format in formats]])
        # Until it has this process's path, -P keeps the working directory from shadowing `json`.
        command, quiet = [sys.executable, "-P", "-c", _PROGRAM, job], subprocess.DEVNULL
        child = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
        atexit.register(_stop, child, os.getpid())
        compiler.logger.info("process %d is compiling the optimizer's step meanwhile", child.pid)
        child.wait()


def _stop(child: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:  # a forked process inherits the exit handlers
        child.kill()
        child.wait()


def work(parent: int, keys: list[tuple[str, int, bool, int]]) -> None:
    """The child's program."""
    gc.disable()  # it would take a twentieth of this short life
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    for format in (Format(*key) for key in keys):
        if (file := _file_of(format)) and not file.exists() and not claims.is_taken(file):
            compiler.entry_points(update, format)


def _end_with(parent: int) -> None:
    """A parent that is killed runs no exit handler."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
