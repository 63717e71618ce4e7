"""How kernels are compiled and cached. Every use of Numba's private classes is here."""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES + f"{numba.__version__} {sys.version}".encode()).hexdigest()[:12]


@functools.cache
def _announce() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("pmt: compiling kernels, which takes a few seconds and is done once", file=sys.stderr)


class _Entries:
    """Cache files named after all that decides their content.

    Numba's own index overlooks changes in the other files that a kernel inlines. It also numbers
    its entries, so two shards that compile at once can file one signature's code under another's.
    """

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = Path(folder), name

    def _path(self, key: object) -> Path:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        return self._folder / f"{self._name}-{_VERSION}-{digest}.nbc"

    def load(self, key: object) -> Any:
        try:
            return pickle.loads(self._path(key).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            _announce()
            return None

    def save(self, key: object, code: object) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):  # a full disk costs only a later recompilation
            try:
                draft.write_bytes(dumps(code))
                os.replace(draft, self._path(key))
            finally:
                draft.unlink(missing_ok=True)


def kernel(function: Callable[..., Any], *, for_c: bool = False) -> Any:
    """Compile on first call, release the GIL, and cache the code on disk.

    The cache is in `NUMBA_CACHE_DIR`, else beside the sources, else in the user's cache folder.
    """
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=not for_c)(function)
    with contextlib.suppress(RuntimeError):  # none of the three is writable
        cache = FunctionCache(function)
        cache._cache_file = _Entries(cache.cache_path, function.__name__)
        compiled._cache = cache
    return compiled


def parallel(function: Callable[[Any, int], None]) -> Any:
    """A kernel for `threads.run`, which takes a format and the address of its job."""
    return kernel(function, for_c=True)


@functools.cache
def entry_points(kernel: Any, format: Any) -> tuple[Callable[[Any, int], None], int]:
    """Compile a `parallel` kernel. Give it as a Python function, and as C's `void (*)(void *)`.

    A format has no content, so in C the job is the only argument.
    """
    types = numba.typeof(format), numba.int64
    call = kernel.compile(types)
    code = kernel.overloads[types]
    return call, code.library.get_pointer_to_function(code.fndesc.llvm_cfunc_wrapper_name)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. Its code is cached as a part of theirs."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(error_model="numpy", **options)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, as a part of each caller."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, error_model="numpy", **options)(function)
