"""What shortens a cold start: the child that compiles ahead, and the claims on cache files."""

import logging
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch

import pmt
from pmt_kernels import ahead, claims, compiler, random
from pmt_kernels.rows import row_format
from tests.helpers import run_python

FORMAT = row_format("float32", 16)
IDS = torch.arange(6).view(2, 3)


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """Two cores and an empty cache. The child only leaves a mark, and fails."""
    monkeypatch.setattr(ahead, "_cores", lambda: 2)
    monkeypatch.setattr(ahead, "_file_of", lambda format: tmp_path / "update.nbc")
    program = f"print('noise'); open({str(tmp_path / 'ran')!r}, 'a').write('x'); 1 / 0"
    monkeypatch.setattr(ahead, "_PROGRAM", program)
    return tmp_path


def test_only_a_lookup_that_needs_a_gradient_compiles_the_update_ahead(storage, monkeypatch):
    asked = []
    monkeypatch.setattr(ahead, "start", asked.extend)
    bag, frozen = (pmt.EmbeddingBag(10, 16, storage=storage) for _ in range(2))
    frozen.requires_grad_(False)(IDS)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            bag(IDS)
    assert asked == []
    bag(IDS), bag(IDS)
    has_triton_kernels = isinstance(storage, pmt.Uvm)
    assert asked == ([] if has_triton_kernels else [FORMAT])


def test_a_child_that_fails_is_quiet_and_leaves_nothing(cold, capfd):
    ahead.start([FORMAT]).join()
    assert os.listdir(cold) == ["ran"] and capfd.readouterr() == ("", "")


def test_a_child_that_cannot_start_raises_nothing(cold, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(cold / "python"))
    ahead.start([FORMAT]).join()
    assert os.listdir(cold) == []


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (ahead, "_cores", lambda: 1),
        (ahead, "_file_of", lambda format: None),
        (ahead, "_file_of", lambda format: Path(__file__)),
        (sys, "executable", "/usr/bin/uwsgi"),
    ],
    ids=["one core", "no cache", "cached", "embedded"],
)
def test_no_child_starts_where_it_cannot_help(cold, monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    assert ahead.start([FORMAT]) is None


def test_a_cache_has_one_child_at_a_time(cold):
    with claims.attempt(cold / "ahead"):
        ahead.start([FORMAT]).join()
    assert os.listdir(cold) == []


def test_a_claim_that_is_never_released_or_cannot_be_made_stops_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE", 0.05)
    with claims.turn(tmp_path / "code"), claims.turn(tmp_path / "code"):
        assert claims.is_taken(tmp_path / "code")
    assert os.listdir(tmp_path) == [] and not claims.is_taken(tmp_path / "missing" / "code")


def test_a_process_that_waited_for_its_turn_loads_the_code_and_says_why(
    tmp_path, monkeypatch, caplog
):
    def increment(x):
        return x + 1

    monkeypatch.setattr(compiler.numba.config, "CACHE_DIR", str(tmp_path))
    first, second, third = (compiler.kernel(increment) for _ in range(3))
    types = (compiler.numba.int64,)
    with caplog.at_level(logging.INFO, "pmt"), monkeypatch.context() as patch:
        other_process = claims.attempt(compiler.cache_file(first, types))
        other_process.__enter__()
        patch.setattr(time, "sleep", lambda _: (other_process.__exit__(None, None, None), first(1)))
        assert second(1) == 2
        assert "increment, which takes a few seconds" in caplog.text
        caplog.clear()
        assert third(1) == 2 and not caplog.records
    assert [bool(each.stats.cache_misses) for each in (first, second, third)] == [
        True,
        False,
        False,
    ]


def test_python_cannot_call_a_helper():
    with pytest.raises(NotImplementedError, match="only kernels"):
        random.mix64(1)


@pytest.mark.slow
def test_a_child_compiles_the_update_without_running_the_main_module(tmp_path):
    program = """
        from pmt_kernels import ahead, compiler, rows, update
        open("starts", "a").write("x")
        ahead._cores, format = lambda: 2, rows.row_format("float32", 1)
        ahead.start([format]).join()
        compiler.entry_points(update.update, format)
        assert update.update.stats.cache_hits and ahead.start([format]) is None
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(program))
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "main.py"], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "starts").read_text() == "x"
    assert {file.suffix for file in tmp_path.glob("cache/*/*")} == {".nbc"}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_child_ends_with_its_parent(tmp_path, number):
    program = """
        import logging, signal, sys, time
        from pmt_kernels import ahead, compiler, rows, update
        signal.signal(signal.SIGINT, signal.default_int_handler)
        logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")
        ahead._cores, format = lambda: 2, rows.row_format("float32", 1)
        ahead.start([format])
        while not list(ahead._file_of(format).parent.glob("update-*.lock")):
            time.sleep(0.01)
        compiler.entry_points(update.update, format)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as parent:
        child = int(parent.stdout.readline().split()[1])
        assert "update.update" in parent.stdout.readline()
        parent.send_signal(number)
    assert parent.returncode == -number
    while number == signal.SIGKILL and is_running(child):
        time.sleep(0.01)
    assert not is_running(child) and not list(tmp_path.rglob("update-*.nbc"))


@pytest.mark.slow
def test_ctrl_c_while_a_kernel_loads_does_not_break_the_next_one():
    program = """
        import signal, sys, numpy as np, pytest
        from pmt_kernels import index

        def interrupt(frame, *_):
            if frame.f_code.co_name == "sublist_iterator":  # a generator in Numba's registries
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.settrace(interrupt)
        with pytest.raises(KeyboardInterrupt):
            index.distinct_at_most(np.arange(3))
        index.rehash(np.zeros((2, 2), np.int64), np.zeros((4, 2), np.int64))
        print(index.distinct_at_most(np.arange(1)))
    """
    assert run_python(program) == "1\n"


def is_running(pid):
    try:
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.slow
def test_the_compile_command_reaches_every_kernel():
    program = """
        import importlib, pkgutil, pmt_kernels
        from pmt.cli import main
        assert main(["compile", "--dim", "16", "--sharded"]) == 0
        for _, name, _ in pkgutil.iter_modules(pmt_kernels.__path__):
            for each in vars(importlib.import_module(f"pmt_kernels.{name}")).values():
                if getattr(each, "targetoptions", {}).get("nogil"):
                    assert each.overloads, each
    """
    assert "float32, dim 16: ready" in run_python(program)
