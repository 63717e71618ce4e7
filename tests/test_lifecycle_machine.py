"""Steps, evictions, saves, deltas and loads on a lazy table agree with a plain dictionary."""

import copy
import itertools
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import pmt
from tests.helpers import TINY_CACHE
from tests.machines import run_machine
from tests.ray_fixtures import in_process

ROWS, DIM, LR = 2**40, 3, 0.5
IDS = [*range(10), 2**39 + 1, ROWS - 1]
some_ids = st.lists(st.sampled_from(IDS), max_size=6)

STORAGES = {
    "host": lambda path: pmt.Host(lazy=True),
    "disk": lambda path: pmt.Disk(path, lazy=True, cache=TINY_CACHE),
    **{f"{n} shards": lambda path, n=n: in_process(n, pmt.Host(lazy=True)) for n in (1, 2, 3)},
}


@dataclass
class Dictionary:
    """Row-wise Adagrad with admission, an id at a time."""

    initial: dict
    admit_after: int
    step: int = 0
    rows: dict = field(default_factory=dict)
    sums: dict = field(default_factory=dict)
    last: dict = field(default_factory=dict)
    waiting: dict = field(default_factory=dict)  # id: (steps that held it, the last of them)

    def read(self, id):
        return self.rows.get(id, self.initial[id])

    def learn(self, ids):
        self.step += 1
        for id in set(ids):
            if id not in self.rows:
                seen = self.waiting.pop(id, (0, 0))[0] + 1
                if seen < self.admit_after:
                    self.waiting[id] = seen, self.step
                    continue
            gradient = self.read(id).cos() * ids.count(id)
            self.sums[id] = self.sums.get(id, 0) + float(gradient.square().mean())
            self.rows[id] = self.read(id) - LR * gradient / (self.sums[id] ** 0.5 + 1e-8)
            self.last[id] = self.step

    def forget(self, ids):
        removed = len(set(ids) & set(self.rows))
        for record, id in itertools.product((self.rows, self.sums, self.last, self.waiting), ids):
            record.pop(id, None)
        return removed

    def forget_counters(self, before):
        self.waiting = {id: each for id, each in self.waiting.items() if each[1] >= before}

    def evict_idle(self, idle):
        self.forget_counters(self.step - idle + 1)
        return self.forget([id for id in self.rows if self.step - self.last[id] >= idle])

    def keep(self, count):
        ranked = sorted(self.rows, key=lambda id: (-self.last[id], id))
        if 0 < count < len(ranked):
            self.forget_counters(self.last[ranked[count - 1]])
        removed = self.forget(ranked[count:])
        recent = sorted(self.waiting, key=lambda id: (-self.waiting[id][1], id))[: 4 * count]
        self.waiting = {id: self.waiting[id] for id in recent}
        return removed


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, kind, folder):
        super().__init__()
        self.kind, self.folder, self.saved = kind, folder, []

    def build(self, kind, admit_after):
        storage = STORAGES[kind](self.folder / "rows")
        self.model = pmt.Embedding(ROWS, DIM, dtype=torch.float64, storage=storage)
        self.optimizer = pmt.optim.RowWiseAdagrad([self.model.weight], LR, admit_after=admit_after)

    @initialize(admit_after=st.integers(1, 3))
    def start(self, admit_after):
        torch.manual_seed(0)
        self.build(self.kind, admit_after)
        initial = self.model(torch.tensor(IDS)).detach()
        self.expected = Dictionary(dict(zip(IDS, initial, strict=True)), admit_after)

    @rule(batches=st.lists(some_ids, min_size=1, max_size=4), read_gradient=st.booleans())
    def steps(self, batches, read_gradient):
        for ids in batches:
            self.model(torch.tensor(ids, dtype=torch.long)).sin().sum().backward()
            if read_gradient:
                self.model.weight.grad.norm()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.expected.learn(ids)

    @rule(id=st.sampled_from(IDS), value=st.sampled_from([0.0, 0.25]))
    def write(self, id, value):
        self.model.weight.data[id] = value
        self.expected.rows[id] = torch.full((DIM,), value, dtype=torch.float64)
        self.expected.last.setdefault(id, self.expected.step)

    @rule(ids=some_ids, names_optimizer=st.booleans())
    def evict_ids(self, ids, names_optimizer):
        optimizer = self.optimizer if names_optimizer else None
        assert pmt.evict(self.model.weight, optimizer, ids=ids) == self.expected.forget(ids)

    @rule(idle=st.integers(0, 5))
    def evict_idle(self, idle):
        assert pmt.evict(self.model, self.optimizer, idle=idle) == self.expected.evict_idle(idle)

    @rule(keep=st.integers(0, 6))
    def keep(self, keep):
        assert pmt.evict(self.model, self.optimizer, keep=keep) == self.expected.keep(keep)

    @rule(back=st.integers(0, 3))
    def save(self, back):
        base = self.saved[-back][0] if 0 < back <= len(self.saved) else None
        path = self.folder / f"checkpoint{len(self.saved)}"
        pmt.save(path, self.model, self.optimizer, base=base)
        self.saved.append((path, copy.deepcopy(self.expected)))

    @precondition(lambda self: self.saved)
    @rule(back=st.integers(1, 3), kind=st.none() | st.sampled_from(list(STORAGES)))
    def load(self, back, kind):
        path, expected = self.saved[-min(back, len(self.saved))]
        if kind:
            self.build(kind, 1)
        pmt.load(path, self.model, self.optimizer)
        self.expected = copy.deepcopy(expected)

    @rule()
    def save_a_delta_and_load_it(self):
        self.save(1)
        self.load(1, self.kind)

    @invariant()
    def agree(self):
        weight, expected, ids = self.model.weight, self.expected, torch.tensor(IDS)
        torch.testing.assert_close(weight.data[ids], torch.stack([*map(expected.read, IDS)]))
        assert sum(record.rows for record in pmt.stats(weight)) == len(expected.rows)
        state = self.optimizer.state.get(weight, {})
        counters = {id: step << 20 | seen for id, (seen, step) in expected.waiting.items()}
        for name, own in (
            ("sum", expected.sums),
            ("last_step", expected.last),
            ("waiting", counters),
        ):
            found = state[name][ids][:, 0].tolist() if name in state else [0] * len(IDS)
            assert found == pytest.approx([own.get(id, 0) for id in IDS], rel=1e-9)


SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("1 shards", "3 shards")]


@pytest.mark.parametrize("kind", ["host", "disk", "2 shards", *SLOW])
def test_random_lifecycles_agree(kind, tmp_path_factory):
    run_machine(lambda: Lifecycle(kind, tmp_path_factory.mktemp("life")), examples=15, steps=25)
