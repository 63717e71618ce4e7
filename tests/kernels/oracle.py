"""A store that runs none of pmt's kernels, to check them against.

Its index is a dict, and its initial values are computed here, from constants of its own. Its
lookups and updates are the reference backend's, which reach rows only through `read` and `write`.
"""

from array import array
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch

from pmt.store.bags import Bags
from pmt.store.base import ADD, Update
from pmt.store.init import ZEROS
from pmt.store.local import reference
from pmt.store.local.backward import Backward


def splitmix64(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def lowbias32(x):
    """Hash an array of uint32."""
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def initial_values(init, ids, dim, dtype):
    """The rows that some ids start with, computed in float64."""
    keys = [splitmix64(int(id) * 0x9E3779B97F4A7C15 + init.seed) for id in ids]
    high = np.array([key >> 32 for key in keys], np.uint32)[:, None]
    low = np.array([key % 2**32 for key in keys], np.uint32)[:, None]
    golden = np.uint32(0x9E3779B9)
    counters = lowbias32(low + np.arange(dim, dtype=np.uint32) * golden) ^ high
    z = (lowbias32(counters) >> 8) / 2**24
    if init.distribution == "constant":
        z = np.zeros_like(z)
    elif init.distribution == "normal":
        angles = ((lowbias32(counters + golden) >> 8) / 2**24 - 0.5) * np.pi
        z = np.sqrt(-2 * np.log(1 - z)) * np.sin(angles)
    return torch.from_numpy(init.shift + init.scale * z).to(dtype)


class Table:
    def __init__(self, store, spec, lazy):
        self.store, self.spec, self.lazy = store, spec, lazy
        self.fill(ZEROS)

    def fill(self, init):
        self.init, self.rows = init, {}

    def read(self, ids):
        ids, inverse = torch.as_tensor(ids, dtype=torch.int64).unique(return_inverse=True)
        ids, (_, dim, dtype, _, _) = ids.tolist(), self.spec
        held = [at for at, id in enumerate(ids) if id in self.rows]
        fresh = [at for at, id in enumerate(ids) if id not in self.rows]
        out = torch.zeros(len(ids), dim, dtype=dtype)
        if self.init != ZEROS:
            out[fresh] = initial_values(self.init, [ids[i] for i in fresh], dim, dtype)
        if held:
            out[held] = torch.stack([self.rows[ids[at]] for at in held])
        return out[inverse]

    def write(self, ids, rows):
        self.rows.update(zip(torch.as_tensor(ids).tolist(), rows.clone(), strict=True))

    def remove(self, ids):
        return sum(self.rows.pop(id, None) is not None for id in ids.tolist())

    def written(self):
        return torch.tensor(sorted(self.rows), dtype=torch.int64)


class Gradient:
    def __init__(self, table, parts):
        self.table, self.parts = table, parts

    def accumulate(self, other):
        self.parts = self.parts + other.parts

    def read(self, ids):
        total = Table(self.table.store, self.table.spec, lazy=True)
        self.table.store.update(ADD, [Update(total, self)])
        return total.read(ids)


class Oracle:
    """Has those methods of a `Store` that a lookup and a step need."""

    device = torch.device("cpu")

    def __init__(self, lazy=False):
        self.lazy = lazy

    def create(self, spec, *, lazy=None, colocate_with=None):
        return Table(self, spec, self.lazy if lazy is None else lazy)

    def start(self, lookup):
        tables, bags = lookup.tables, Bags(*lookup[1:5])
        *columns, width = accumulate((table.spec.dim for table in tables), initial=0)
        plan = SimpleNamespace(columns=array("q", columns), width=width)
        out = torch.empty((len(bags.offsets) - 1) // len(tables), width, dtype=tables[0].spec.dtype)
        winners = reference.pool(tables, plan, bags, out)

        def backward(gradients, wanted):
            record = Backward(bags, plan.columns, gradients[0].clone(), winners)
            return {
                table: Gradient(table, [(record, f) for f, t in enumerate(tables) if t is table])
                for table in wanted
            }

        return SimpleNamespace(wait=lambda: [out], backward=backward)

    def update(self, rule, updates):
        reference.update(rule, [(update, update.gradient.parts) for update in updates])
