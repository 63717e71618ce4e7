import copy
import functools
import subprocess
import sys
import textwrap
import threading
from unittest import mock

import numpy as np
import torch

import pmt
from pmt.store.local import reference
from pmt.store.local.store import LocalStore
from pmt.store.lookup import Lookup

INTERPRETED_TILE = 1 << 15


class UvmOnCpu(pmt.Uvm):
    """All of `Uvm` but its allocation, which here gives ordinary memory full of junk.

    Its kernels run in Triton's interpreter. On a machine with a GPU, where Triton compiles instead,
    it has the reference backend.
    """

    def _open(self, device):
        return device

    def _bytes(self, size):
        return torch.full((size,), 0xA5, dtype=torch.uint8, device=self.device)

    def backend(self, format):
        return reference if torch.cuda.is_available() else Interpreted

    def prepare(self, rule, updates):
        kind = LocalStore if torch.cuda.is_available() else pmt.Uvm
        return kind.prepare(self, rule, updates)


class Interpreted:
    """The interpreter's state is global, and its cost is for each program, however large."""

    lock = threading.RLock()

    @classmethod
    def run(cls, function, *args):
        from pmt.store.gpu import launching

        with (
            cls.lock,
            mock.patch.object(launching, "TILE", INTERPRETED_TILE),
            np.errstate(all="ignore"),
        ):
            return function(*args)

    @classmethod
    def pool(cls, *args):
        from pmt.store.gpu import backend

        return cls.run(backend.pool, *args)

    @classmethod
    def prepare(cls, *args):
        from pmt.store.gpu import backend

        return functools.partial(cls.run, cls.run(backend.prepare, *args))


def dense(tensor):
    if isinstance(tensor, pmt.ManagedTensor):
        return tensor.detach().full_tensor()
    return tensor.detach().to_dense() if isinstance(tensor, torch.Tensor) else tensor


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(dense(actual), dense(expected), **tolerances)


def assert_same_models(managed, plain, **tolerances):
    for ours, theirs in zip(managed.parameters(), plain.parameters(), strict=True):
        assert_same(ours, theirs, **tolerances)
        assert_same(ours.grad, theirs.grad, **tolerances)


def twins(model, storage=None):
    """A managed copy of a model, and the model."""
    return pmt.manage(copy.deepcopy(model), storage), model


def twin_tables(storage=None, rows=20, dim=4, requires_grad=False):
    plain = torch.randn(rows, dim)
    managed = pmt.from_tensor(plain, storage)
    return managed.requires_grad_(requires_grad), plain.requires_grad_(requires_grad)


def random_bags(rows, bags, longest=4):
    """Ids, and offsets that include the end of the last bag. Some bags are empty."""
    lengths = torch.randint(0, longest + 1, (bags,))
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return torch.randint(0, rows, (int(offsets[-1]),)), offsets


def rows_held(tensor):
    return sum(shard.rows for shard in pmt.stats(tensor))


def gradient_rows(tensor):
    return sum(shard.grad_rows for shard in pmt.stats(tensor))


def run_python(code, **options):
    """Run a program in a fresh process, and give what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pool(store, tables, bags):
    """Pool some bags in a store. Give the result, and what gives gradients for a list of tables."""
    forward = store.start(Lookup(tables, *bags))

    def backward(gradient, wanted):
        gradients = forward.backward([gradient], wanted)
        return [gradients[table] for table in wanted]

    return forward.wait()[0], backward


TINY_CACHE = 300  # bytes, for three narrow rows at most, so that every step evicts
