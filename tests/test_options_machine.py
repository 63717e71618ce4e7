"""A model with the options that real ones have, under random training, eviction, saves and loads.

Its twin is plain torch, with `Promised` for what torch lacks.
"""

import copy
import io
import itertools
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import pmt
from tests.helpers import TINY_CACHE, assert_same
from tests.machines import run_machine
from tests.promised import DECAY, EPS, L1, LR, NO_AGE, Promised
from tests.ray_fixtures import in_process

ROWS, DIM = 14, 3
row = st.integers(0, ROWS - 1)
batch = st.lists(st.lists(row, min_size=2, max_size=2), min_size=1, max_size=4).map(torch.tensor)
which = st.integers(0, 1)

STORAGES = {
    "host": lambda path, lazy: pmt.Host(lazy),
    "disk": lambda path, lazy: pmt.Disk(path, lazy),
    "cached": lambda path, lazy: pmt.Disk(path, lazy, cache=TINY_CACHE),
    "by-row": lambda path, lazy: in_process(3, pmt.Host(lazy)),
    "by-table": lambda path, lazy: in_process(2, pmt.Host(lazy), by="table"),
}
storages = st.sampled_from(list(STORAGES))

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Lookup(NamedTuple):
    padding_idx: int | None
    max_norm: float | None
    pretrained: bool
    frozen: bool


lookups = st.builds(
    Lookup,
    st.sampled_from([None, 0, -2]),
    st.sampled_from([None, None, 1.3]),
    st.booleans(),
    st.sampled_from([False, False, True]),
)


class Model(nn.Module):
    def __init__(self, lookups, tied, storage=None):
        """With a storage its tables are managed. The first is pmt's module, the second torch's."""
        super().__init__()
        self.tables = nn.ModuleList()
        kinds = (pmt.Embedding if storage else nn.Embedding), nn.EmbeddingBag
        for kind, lookup in zip(kinds, lookups, strict=True):
            options = {"padding_idx": lookup.padding_idx, "max_norm": lookup.max_norm}
            options |= {"storage": storage} if kind is pmt.Embedding else {}
            if lookup.pretrained:
                table = kind.from_pretrained(torch.randn(ROWS, DIM).double(), False, **options)
            else:
                device = "meta" if storage else None
                table = kind(ROWS, DIM, **options, dtype=torch.float64, device=device)
            self.tables.append(table.requires_grad_(not lookup.frozen))
        if tied:
            self.tables[1].weight = self.tables[0].weight
        self.top = nn.Linear(DIM, 1, dtype=torch.float64)
        if storage:
            pmt.manage(self, storage)

    def forward(self, first, second):
        rows = self.tables[0](first).sum(1).sin()
        return self.top(torch.cat([rows, self.tables[1](second).cos()])).sin()


class Twin:
    """The plain model, a `Promised` for each of its modules, and torch's optimizer for the rest."""

    def __init__(self, model, rule, admit_after):
        self.model, self.rule = model, rule
        own = {table.weight: Promised(table.weight, rule, admit_after) for table in model.tables}
        self.of, self.tables = [own[table.weight] for table in model.tables], list(own.values())
        for table, promised in zip(model.tables, self.of, strict=True):
            if table.padding_idx is not None:
                promised.padding[table.padding_idx] = True
        self.forget_optimizer()

    def forget_optimizer(self):
        kinds = {"SGD": torch.optim.SGD, "LazyAdam": torch.optim.AdamW, "FTRL": pmt.optim.FTRL}
        kind = kinds.get(self.rule, torch.optim.Adagrad)
        self.optimizer = kind(self.model.top.parameters(), **self.settings)
        for promised in self.tables:
            promised.forget_optimizer()

    @property
    def settings(self):
        if self.rule == "FTRL":
            return {"lr": LR, "l1": L1, "l2": DECAY}
        return {"lr": LR, "weight_decay": DECAY} | ({} if self.rule == "SGD" else {"eps": EPS})

    def __call__(self, *ids):
        before = [promised.weight.detach().clone() for promised in self.tables]
        out = self.model(*ids)
        for promised, old in zip(self.tables, before, strict=True):
            promised.held |= (promised.weight != old).any(1)  # by max_norm
        return out

    def take_rows(self, other):
        self.model.load_state_dict(other.model.state_dict())
        for ours, theirs in zip(self.tables, other.tables, strict=True):
            ours.held, ours.initial = theirs.held.clone(), theirs.initial.clone()
            ours.seed = theirs.seed


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


class Options(RuleBasedStateMachine):
    def __init__(self, kind, lazy, folder):
        super().__init__()
        self.kind, self.lazy, self.saved = kind, lazy, []
        self.seeds = itertools.count(1)
        self.paths = (folder / str(number) for number in itertools.count())

    def storage(self, kind):
        return STORAGES[kind](next(self.paths), self.lazy)

    def build(self, kind):
        """A new model, with other random values, whose tables are frozen as the twin's are."""
        self.model = Model(self.lookups, self.tied, self.storage(kind))
        self.freeze_as_twin()
        self.new_optimizer()

    def freeze_as_twin(self):
        for ours, theirs in zip(self.model.tables, self.twin.model.tables, strict=True):
            ours.requires_grad_(theirs.weight.requires_grad)

    def new_optimizer(self):
        make, options = getattr(pmt.optim, self.twin.rule), self.twin.settings
        self.optimizer = make(self.model.parameters(), **options, admit_after=self.admit_after)

    @initialize(
        lookups=st.tuples(lookups, lookups),
        tied=st.booleans(),
        rule=st.sampled_from(pmt.optim.__all__),
        admit_after=st.integers(1, 3),
    )
    def start(self, lookups, tied, rule, admit_after):
        torch.manual_seed(0)
        self.admit_after = admit_after if self.lazy else 1
        if self.admit_after > 1:  # the pair is refused
            lookups = [lookup._replace(max_norm=None) for lookup in lookups]
        self.lookups, self.tied = lookups, tied
        self.twin = Twin(Model(lookups, tied), rule, self.admit_after)
        self.build(self.kind)
        self.twin.model.top.load_state_dict(self.model.top.state_dict())
        for number in range(len(self.twin.tables)):
            self.adopt_initial_rows(number, zeroed=True)
            if lookups[number].pretrained:
                self.twin.of[number].held[:], self.twin.of[number].initial[:] = True, 0

    def adopt_initial_rows(self, number, zeroed):
        """Random values differ from plain torch's, so the twin takes them."""
        table, promised = self.model.tables[number], self.twin.of[number]
        promised.initial = table.weight.detach().full_tensor()
        promised.weight.data.copy_(promised.initial)
        promised.held[:], promised.seed = False, next(self.seeds)
        if zeroed and table.padding_idx is not None:
            promised.held[table.padding_idx] = True

    # Training

    @rule(batches=st.lists(st.tuples(batch, batch), min_size=1, max_size=4), clip=st.booleans())
    def train(self, batches, clip):
        for ids in batches:
            self.backward(*ids)
            self.step(clip)

    @rule(first=batch, second=batch)
    def backward(self, first, second):
        outputs = self.model(first, second), self.twin(first, second)
        assert_same(*outputs)
        for output in outputs:
            output.sum().backward()
        tables = self.twin.model.tables
        for table, promised, ids in zip(tables, self.twin.of, (first, second), strict=True):
            if table.weight.requires_grad:
                promised.in_gradient[[i for i in ids.view(-1) if i != table.padding_idx],] = True

    @rule(clip=st.booleans())
    def step(self, clip):
        models = self.model, self.twin.model
        if clip:
            norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.5) for each in models]
            assert_same(*norms)
        self.optimizer.step()
        self.twin.optimizer.step()
        for promised in self.twin.tables:
            promised.take_step()
        self.zero_grad()

    def zero_grad(self):
        self.model.zero_grad()
        self.twin.model.zero_grad()
        for promised in self.twin.tables:
            promised.in_gradient[:] = False

    @rule(first=batch, second=batch)
    def evaluate(self, first, second):
        with torch.no_grad():
            assert_same(self.model.eval()(first, second), self.twin(first, second))
        self.model.train()

    @rule(number=which, frozen=st.booleans())
    def freeze(self, number, frozen):
        self.twin.model.tables[number].requires_grad_(not frozen)
        self.freeze_as_twin()

    @rule(number=which, id=row, value=st.sampled_from([0.0, 2.0]))
    def write(self, number, id, value):
        for model in self.model, self.twin.model:
            model.tables[number].weight.data[id] = value
        self.twin.of[number].held[id] = True

    @rule(number=which, by_module=st.booleans())
    def initialise_again(self, number, by_module):
        table = self.model.tables[number]
        table.reset_parameters() if by_module else nn.init.uniform_(table.weight)
        self.adopt_initial_rows(number, zeroed=by_module)

    # Eviction

    @precondition(lambda self: self.lazy)
    @rule(ids=st.lists(row, max_size=5), number=st.none() | which, named=st.booleans())
    def evict_ids(self, ids, number, named):
        target = self.model if number is None else self.model.tables[number].weight
        tables = self.twin.tables if number is None else [self.twin.of[number]]
        removed = pmt.evict(target, self.optimizer if named else None, ids=ids)
        assert removed == sum(promised.evict_ids(ids) for promised in tables)

    @precondition(lambda self: self.lazy)
    @rule(limit=st.integers(0, 5), by_count=st.booleans(), number=st.none() | which)
    def evict_by_age(self, limit, by_count, number):
        target = self.model if number is None else self.model.tables[number].weight
        trained = [promised for promised in self.twin.tables if promised.weight.requires_grad]
        tables = trained if number is None else [self.twin.of[number]]
        removed = pmt.evict(target, self.optimizer, **{"keep" if by_count else "idle": limit})
        evict = Promised.keep if by_count else Promised.evict_idle
        assert removed == sum(evict(promised, limit) for promised in tables)

    # Saving and loading

    @rule(back=st.integers(0, 2))
    def save(self, back):
        base = self.saved[-back][0] if 0 < back <= len(self.saved) else None
        pmt.save(path := next(self.paths), self.model, self.optimizer, base=base)
        self.saved.append((path, copy.deepcopy(self.twin)))

    @precondition(lambda self: self.saved)
    @rule(back=st.integers(1, 3), kind=st.none() | storages, with_optimizer=st.booleans())
    def load(self, back, kind, with_optimizer):
        path, twin = self.saved[-min(back, len(self.saved))]
        if kind:
            self.build(kind)
            self.twin.forget_optimizer()
        pmt.load(path, self.model, self.optimizer if with_optimizer else None)
        if with_optimizer:
            self.twin = copy.deepcopy(twin)
            self.freeze_as_twin()
            for promised in self.twin.tables:
                promised.date()
        else:
            self.twin.take_rows(twin)
        self.zero_grad()

    @rule(kind=storages, back=st.integers(0, 1))
    def resume_from_a_checkpoint(self, kind, back):
        self.save(back)
        self.load(1, kind, with_optimizer=True)

    @rule(kind=storages, duplicate=st.sampled_from([copy.deepcopy, through_a_file]))
    def resume_from_state_dicts(self, kind, duplicate):
        states = duplicate([self.model.state_dict(), self.optimizer.state_dict()])
        self.build(kind)
        self.model.load_state_dict(states[0])
        self.optimizer.load_state_dict(states[1])
        self.zero_grad()

    @rule(kind=storages, pickled=st.booleans())
    def resume_from_a_copy(self, kind, pickled):
        self.zero_grad()
        both = self.model, self.optimizer
        both = through_a_file(both, weights_only=False) if pickled else copy.deepcopy(both)
        self.model, self.optimizer = both
        self.move(kind)

    @rule(kind=storages)
    def move(self, kind):
        pmt.manage(self.model, self.storage(kind))

    @precondition(lambda self: self.admit_after == 1)
    @rule(kind=storages, by_name=st.booleans())
    def resume_through_torchs_checkpoints(self, kind, by_name):
        def states():
            if by_name:
                self.optimizer.state_dict()  # or torch would take a step, to make the state
                return dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))
            return {"m": self.model.state_dict(), "o": self.optimizer.state_dict()}

        for number in range(2):  # as the manual says, since what is frozen gets no state
            self.freeze(number, False)
        if self.lazy:  # which gives each row the age that the files are to hold
            self.evict_by_age(10**6, by_count=False, number=None)
        dcp.save(states(), checkpoint_id=(path := next(self.paths)))
        self.build(kind)
        initial = [table.weight.detach().full_tensor() for table in self.model.tables]
        dcp.load(loaded := states(), checkpoint_id=path)
        if by_name:
            halves = {"model_state_dict": loaded["m"], "optim_state_dict": loaded["o"]}
            set_state_dict(self.model, self.optimizer, **halves)
        for promised, rows, lookup in zip(self.twin.tables, initial, self.lookups, strict=False):
            promised.initial = rows * (not lookup.pretrained)
            promised.seed = promised.seed_of_ages = next(self.seeds)
            promised.age[promised.age == NO_AGE] = 0
            promised.held[:] = True  # the files have every row
        self.zero_grad()

    @invariant()
    def agree(self):
        for table, promised in zip(self.model.tables, self.twin.of, strict=True):
            assert_same(table.weight, promised.weight)
            if self.lazy:
                assert pmt.held_ids(table.weight).tolist() == promised.held.nonzero()[:, 0].tolist()
            if (counters := self.optimizer.state.get(table.weight, {}).get("waiting")) is not None:
                assert_same(counters.full_tensor()[:, 0] % 2**20, promised.count)
        assert (self.model.tables[0].weight is self.model.tables[1].weight) == self.tied
        assert_same(self.model.top.weight, self.twin.model.top.weight)


@pytest.mark.parametrize(
    ("kind", "lazy", "examples"), [("host", True, 30), ("by-row", True, 15), ("disk", False, 10)]
)
def test_models_with_options_do_what_the_manual_says(kind, lazy, examples, tmp_path_factory):
    run_machine(lambda: Options(kind, lazy, tmp_path_factory.mktemp("run")), examples, steps=25)
