"""How kernels are compiled and cached. Every use of Numba's private classes is here."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps

from pmt_kernels import claims
from pmt_kernels.signals import uninterrupted

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES + f"{numba.__version__} {sys.version}".encode()).hexdigest()[:12]

logger = logging.getLogger("pmt.kernels")


@functools.cache
def _tell_terminal() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("pmt: compiling kernels, which takes a few seconds and is done once", file=sys.stderr)


class _Entries:
    """Cache files named after all that decides their content.

    Numba's own index overlooks changes in the other files that a kernel inlines. It also numbers
    its entries, so two shards that compile at once can file one signature's code under another's.
    """

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._name = Path(folder), name

    def path(self, key: object) -> Path:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        return self._folder / f"{self._name}-{_VERSION}-{digest}.nbc"

    def load(self, key: object) -> Any:
        try:
            return pickle.loads(self.path(key).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def save(self, key: object, code: object) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(dumps(code))
            os.replace(draft, self.path(key))
        finally:
            draft.unlink(missing_ok=True)


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Entries(self.cache_path, function.__name__)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs only a later recompilation
            super().save_overload(sig, data)


def cache_file(kernel: Any, types: Any) -> Path | None:
    """Where the code for some argument types is or will be cached, if anywhere."""
    cache = kernel._cache
    if not isinstance(cache, _Cache):
        return None
    return cache._cache_file.path(cache._index_key(types, kernel.targetctx.codegen()))


def kernel(function: Callable[..., Any], *, for_c: bool = False) -> Any:
    """Compile on first call, release the GIL, and cache the code on disk.

    The cache is in `NUMBA_CACHE_DIR`, else beside the sources, else in the user's cache folder.
    Of the processes that share it and need the same code, one compiles and the others wait.
    """
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=not for_c)(function)
    with contextlib.suppress(RuntimeError):  # none of the three is writable
        compiled._cache = _Cache(function)
    compiled.compile = functools.partial(_load_or_compile, compiled, compiled.compile)
    return compiled


def _load_or_compile(kernel: Any, compile: Callable[[Any], Any], types: Any) -> Any:
    # Numba's lock comes before any claim, as it must for a kernel that another one calls.
    with global_compiler_lock:
        if types in kernel.overloads:
            return compile(types)
        # Ctrl-C while Numba reads its registries would break every later load in this process.
        file = cache_file(kernel, types)
        if file and os.path.exists(file):
            return uninterrupted(lambda: compile(types))
        uninterrupted(kernel.targetctx.refresh)
        _tell_terminal()
        name, started = f"{kernel.__module__}.{kernel.__name__}", time.perf_counter()
        kept = f"it will be cached in {file.parent}" if file else "no cache folder is writable"
        logger.info("compiling %s, which takes a few seconds; %s", name, kept)
        with claims.turn(file) if file else contextlib.nullcontext():
            result = compile(types)
        logger.info("%s is ready after %.1f s", name, time.perf_counter() - started)
        return result


def parallel(function: Callable[[Any, int], None]) -> Any:
    """A kernel for `threads.run`, which takes a format and the address of its job."""
    return kernel(function, for_c=True)


def parallel_types(format: Any) -> tuple[Any, Any]:
    return numba.typeof(format), numba.int64


@functools.cache
def entry_points(kernel: Any, format: Any) -> tuple[Callable[[Any, int], None], int]:
    """Compile a `parallel` kernel. Give it as a Python function, and as C's `void (*)(void *)`.

    A format has no content, so in C the job is the only argument.
    """
    types = parallel_types(format)
    call = kernel.compile(types)
    code = kernel.overloads[types]
    return call, code.library.get_pointer_to_function(code.fndesc.llvm_cfunc_wrapper_name)


class _HelperLibrary(JITCodeLibrary):
    """LLVM code that is only ever linked into kernels, which optimise it as a part of their own.

    Numba would optimise it and generate machine code at every level of calls on the way there.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    def compile_extra(self, func: Any) -> Any:
        def entry_point(*args: object) -> NoReturn:  # also the key by which callers find the code
            raise NotImplementedError("only kernels can call this")

        context = self.state.targetctx
        self.state.library = _HelperLibrary(context.codegen(), func.__qualname__)
        self.state.flags.no_compile = True
        result = super().compile_extra(func)
        context.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


def helper(function: Callable[..., Any], **options: bool) -> Any:
    """Compile a function that only kernels call. Its code is cached as a part of theirs."""
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(pipeline_class=_HelperCompiler, error_model="numpy", **options)(function)
    compiled._insert = lambda *_: None  # there is no machine code to which Python could dispatch
    return compiled


@functools.cache
def as_helper(kernel: Any) -> Any:
    """A kernel for another one to call, without first compiling machine code of its own."""
    return helper(kernel.py_func)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, as a part of each caller."""
    return helper(function, forceinline=True)
