"""Triton builds its launchers with the system's C compiler, which slim images often lack."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig

import triton

from pmt.errors import Error


def check(name: str) -> None:
    """Raise if Triton can neither build its C modules nor find them in its cache."""
    if advice := missing():
        try:
            triton.runtime.driver.active  # noqa: B018  # loads the first of those modules
        except Exception as error:
            raise Error(f"{name} {advice}") from error


def missing() -> str | None:
    """What Triton lacks, if anything. It is looked for as in `triton.runtime.build`."""
    if triton.knobs.build.impl:  # the program builds them in its own way
        return None
    needs = "needs a C compiler and Python.h, with which Triton builds its launchers"
    remedy = "install gcc and Python's headers (on Debian, gcc, libc6-dev and python3-dev)"
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return f"{needs}, but neither gcc nor clang is on PATH, and CC is not set; {remedy}"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = sysconfig.get_paths(scheme=scheme)["include"], *triton.knobs.build.backend_dirs
    command = [compiler, "-E", "-x", "c", "-", *(f"-I{folder}" for folder in folders)]
    try:
        done = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    except OSError as error:
        return f"{needs}, but cannot run {compiler!r} ({error.strerror}); set CC, or {remedy}"
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        return f"{needs}, but {compiler} fails on Python.h from {folders[0]}; {remedy}\n{said}"
    return None
