"""An export and its check work on a copy, so the live model is never seen to change."""

import dataclasses
import functools
import gc
import queue
import signal
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.nn.utils import parametrizations

import pmt
from tests.serving.models import assert_serves

IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])
MODEL = TAP = None  # as a script has them


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.dropout = pmt.Embedding(9, 4), nn.Dropout()
        self.top, self.then, self.seen = nn.Linear(4, 4), nn.Identity(), []

    def forward(self, ids):
        return self.then(self.top(self.table(ids)))

    def drop(self, rows):
        return self.dropout(rows)

    def use(self, function):
        vars(self)["then"] = function
        return self


def state_of(model):
    """Which object is at each attribute, parameter, buffer and hook of each module."""
    found = [torch.backends.mha.get_fastpath_enabled()]
    for module in model.modules():
        for name, value in vars(module).items():
            items = value.values() if isinstance(value, dict) else value
            found.append(
                (name, list(map(id, items)) if isinstance(value, dict | list) else id(value))
            )
    return found


def test_another_thread_sees_and_trains_the_model_as_it_is(tmp_path):
    """The export waits inside each of its calls of the model, until the other thread has looked."""
    model, main, looks = Model(), threading.get_ident(), []
    asked, answered = queue.SimpleQueue(), queue.SimpleQueue()

    def wait_for_a_look(module, args):
        if threading.get_ident() == main:
            asked.put(True)
            looks.append(answered.get(timeout=60))

    def look():
        while asked.get():
            (result := model(IDS)).sum().backward()
            answered.put(state_of(model) == before and torch.equal(result, expected))

    expected = model.use(lambda rows: rows * (2 if model.training else 1))(IDS).detach()
    hook = model.top.register_forward_pre_hook(wait_for_a_look)
    before = state_of(model)
    with hook, ThreadPoolExecutor(1) as other:
        other.submit(look)
        try:
            pmt.export(model, (IDS,), tmp_path, quantize="int8")
            pmt.check_export(model, tmp_path, [(IDS,)])
        finally:
            asked.put(False)
    assert len(looks) > 5 and all(looks)
    assert_serves(pmt.load_exported(tmp_path), model, IDS, atol=0.1)


def test_a_thread_may_serve_the_model_all_through_an_export(tmp_path):
    model, done = Model(), threading.Event()
    model.then = nn.BatchNorm1d(3).eval()
    before, expected = state_of(model), model(IDS).detach()

    def serve():
        while not done.wait(0.002):
            assert state_of(model) == before and torch.equal(model(IDS), expected)

    with ThreadPoolExecutor(1) as other:
        server = other.submit(serve)
        try:
            assert pmt.export(model, (IDS,), tmp_path).requests
            assert pmt.check_export(model, tmp_path, [(IDS,)]).requests
        finally:
            done.set()
        server.result()


class Helper:
    def __init__(self, model):
        self.lock, self.parts, self.closed = threading.Lock(), (model,), []

    def __call__(self, rows):
        return self.parts[0].drop(rows)

    def __del__(self):
        self.closed.append(True)


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    model: nn.Module


def by_global(rows):
    return F.dropout(rows, training=MODEL.training)


def test_whatever_refers_to_the_model_finds_the_copy(tmp_path, monkeypatch):
    model = Model()
    monkeypatch.setitem(globals(), "MODEL", model)
    reference, proxy, seen, helper = (
        weakref.ref(model),
        weakref.proxy(model),
        model.seen,
        Helper(model),
    )
    holder, modes = types.SimpleNamespace(model=model), {model.dropout: 1}
    slotted, append = Slotted(model), model.seen.append
    model.steps = [
        model.drop,
        functools.partial(Model.drop, model),
        functools.partial(lambda rows, owner: owner.drop(rows), owner=model),
        lambda rows: F.dropout(rows, training=model.training),
        lambda rows, dropout=model.dropout: dropout(rows),
        lambda rows: reference().drop(rows),
        lambda rows: proxy.drop(rows),
        lambda rows: holder.model.drop(rows),
        lambda rows: seen.append(rows) or model.seen[-1] * modes[model.dropout],
        lambda rows: by_global(rows),
        torch.no_grad()(model.drop),
        lambda rows: slotted.model.drop(rows),
        lambda rows: append(rows * 2) or model.seen[-1],
        helper,
    ]
    model.use(lambda rows: functools.reduce(lambda x, step: step(x), model.steps, rows))
    model.top.register_forward_hook(lambda module, args, rows: model.drop(rows))
    before = state_of(model)
    report = pmt.export(model, (IDS,), tmp_path)
    gc.collect()
    assert report.requests and not report.random
    assert state_of(model) == before and not helper.closed
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


class ReadsAGlobal(Model):
    def forward(self, ids):
        return self.finish(self.table(ids))

    def finish(self, rows):
        return by_global(rows)


class Registry:
    model = None


def buried(model):
    for _ in range(20):
        model = [model]
    return lambda rows: functools.reduce(lambda x, _: x[0], range(20), model).drop(rows)


@pytest.mark.parametrize(
    "way",
    [
        None,
        buried,
        lambda model: functools.lru_cache(0)(model.drop),
        lambda model: lambda rows: rows * (1 + Registry.model.training),
        lambda model: lambda rows: rows * (1 + globals()["MO" + "DEL"].training),
        lambda model: functools.partial(lambda all, rows: all[-1].drop(rows), [model] * 2000),
    ],
)
def test_code_that_finds_the_live_model_sees_it_in_eval_mode(way, tmp_path, monkeypatch):
    model = ReadsAGlobal() if way is None else Model()
    monkeypatch.setitem(globals(), "MODEL", model)
    monkeypatch.setattr(Registry, "model", model)
    before = state_of(model.use(way and way(model)))
    assert not pmt.export(model, (IDS,), tmp_path).random
    assert state_of(model) == before and "training" not in vars(Model) | vars(nn.Dropout)
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


def test_it_also_sees_what_the_models_own_train_method_sets(tmp_path, monkeypatch):
    class Scaled(Model):
        scale = 2

        def train(self, mode=True):
            self.scale = 2 if mode else 1
            return super().train(mode)

        def forward(self, ids):
            rows = self.table(ids).sum(1) * MODEL.scale * Scaled.scale
            return torch.cond(rows.sum() > 0, self.drop, lambda x: self.drop(-x), (rows,))

    monkeypatch.setitem(globals(), "MODEL", model := Scaled())
    assert not pmt.export(model, (IDS,), tmp_path).random
    assert model.scale == vars(Scaled)["scale"] == 2
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


def test_code_that_switches_the_live_model_and_back_switches_the_copy(tmp_path, monkeypatch):
    class Restoring(Model):
        def forward(self, ids):
            was_training = MODEL.training
            rows = self.table(ids) * (2 + MODEL.train().training + self.training)
            MODEL.train(was_training)
            return self.drop(rows)

    monkeypatch.setitem(globals(), "MODEL", model := Restoring())
    pmt.export(model, (IDS,), tmp_path)
    assert model.training and model.dropout.training
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


@pytest.mark.parametrize("part", ["top", "options", "then"])
def test_the_live_model_shows_all_that_eval_has_changed(part, tmp_path, monkeypatch):
    class Switching(Model):
        def train(self, mode=True):
            if part == "top" and mode != self.training:
                self.top.weight.data += -1 if mode else 1
            elif part == "options":
                self.options["scale"] = 2 if mode else 1
            elif part == "then":
                self.then = nn.Identity() if mode else nn.Sigmoid()
            return super().train(mode)

        def forward(self, ids):
            rows = MODEL.then(MODEL.top(self.table(ids))).sum(1) * MODEL.options["scale"]
            return torch.cond(rows.sum() > 0, self.top, lambda x: self.top(-x), (rows,))

    monkeypatch.setitem(globals(), "MODEL", model := Switching())
    model.options = {"scale": 2}
    before = state_of(model)
    pmt.export(model, (IDS,), tmp_path)
    assert state_of(model) == before
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


def test_a_branch_of_cond_sees_the_live_model_in_eval_mode(tmp_path, monkeypatch):
    class Branching(Model):
        def forward(self, ids):
            def scale(rows):
                return rows * (2 if MODEL.training else 1)

            return torch.cond(ids.sum() > 0, scale, lambda x: -x, (self.table(ids).sum(1),))

    monkeypatch.setitem(globals(), "MODEL", model := Branching())
    pmt.export(model, (IDS,), tmp_path)
    assert torch.equal(model(IDS), 2 * model.table(IDS).sum(1))
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


def test_plain_objects_that_eval_switches_change_only_in_the_copy(tmp_path):
    class Boost:
        enabled = True

        def switch(self, mode):
            self.enabled = mode

    class Switching(Model):
        def train(self, mode=True):
            self.config.inner.scale = 2 if mode else 1
            for boost in self.boosts:
                boost.switch(mode)
            return super().train(mode)

        def forward(self, ids):
            return self.table(ids) * (self.config.inner.scale + self.boosts[0].enabled)

    model = Switching()
    model.config = types.SimpleNamespace(inner=types.SimpleNamespace(scale=2))
    model.boosts = [Boost()]
    pmt.export(model, (IDS,), tmp_path)
    assert model.config.inner.scale == 2 and model.boosts[0].enabled
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


@pytest.mark.parametrize("when", ["__setattr__", "__delattr__"])
def test_ctrl_c_leaves_nothing_on_the_models_classes(when, tmp_path):
    def interrupt(kind, *args):
        if when == "__delattr__":
            signal.raise_signal(signal.SIGINT)
        getattr(type, when)(kind, *args)
        if when == "__setattr__":
            signal.raise_signal(signal.SIGINT)

    kind = type("Meta", (type,), {when: interrupt})("Interrupted", (Model,), {})
    with pytest.raises(KeyboardInterrupt):
        pmt.export(model := kind(), (IDS,), tmp_path)
    assert model.training and "training" not in vars(kind) | vars(nn.Dropout)


@pytest.mark.filterwarnings("ignore")  # TorchScript is deprecated, and fixes sizes
def test_tied_parametrized_compiled_and_scripted_modules(tmp_path):
    def block():
        return nn.Sequential(nn.Dropout(), nn.Linear(4, 4))

    model, in_place = Model(), block()
    in_place.compile(backend="eager")
    normed = parametrizations.spectral_norm(nn.Linear(4, 4))
    wrapped, scripted = torch.compile(block(), backend="eager"), torch.jit.script(block())
    model.then = nn.Sequential(model.top, normed, wrapped, in_place, scripted)
    before, values = state_of(model), [each.clone() for each in model.buffers()]
    report = pmt.export(model, (IDS,), tmp_path)
    assert report.requests and not report.random and state_of(model) == before
    assert scripted.training and all(map(torch.equal, values, model.buffers()))
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_part_of_the_live_model_is_in_eval_mode_too(tmp_path, monkeypatch):
    class Scripted(Model):
        def forward(self, ids):
            return MODEL.then(self.table(ids).sum(1))

    monkeypatch.setitem(globals(), "MODEL", model := Scripted())
    model.then = torch.jit.script(nn.Dropout())
    assert not pmt.export(model, (IDS,), tmp_path).random and model.then.training
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


def test_ddp_inside_a_model_is_bypassed_and_fsdp_is_refused(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = Model()
        model.then = nn.parallel.DistributedDataParallel(nn.Sequential(model.dropout, model.top))
        assert not pmt.export(model, (IDS,), tmp_path).random
        assert_serves(pmt.load_exported(tmp_path), model, IDS)
        model.then = fully_shard(nn.Linear(4, 4), mesh=distributed.init_device_mesh("cpu", (1,)))
        with pytest.raises(pmt.Error, match="FSDP has sharded"):
            pmt.export(model, (IDS,), tmp_path)
    finally:
        distributed.destroy_process_group()


def test_weights_that_eval_merges_are_merged_only_in_the_copy(tmp_path):
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -1 if mode else 1
            return super().train(mode)

    model = Model()
    model.top = Merging(4, 4)
    before = model.top.weight.detach().clone()
    pmt.export(model, (IDS,), tmp_path)
    assert torch.equal(model.top.weight, before)
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


def test_an_eval_method_and_unregistered_modules_change_only_the_copy(tmp_path):
    class Switching(Model):
        def eval(self):
            self.top.weight.data += self.training
            self.table.requires_grad_(False)
            self.table.weight.requires_grad = False
            self.loose[0].eval()
            return super().eval()

    model = Switching()
    model.loose = [nn.Sequential(nn.Dropout())]
    before = model.use(lambda rows: model.loose[0](rows)).top.weight.detach().clone()
    assert not pmt.export(model, (IDS,), tmp_path).random
    assert torch.equal(model.top.weight, before) and model.table.weight.requires_grad
    assert model.loose[0][0].training
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


@pytest.mark.parametrize("kind", [nn.Embedding, pmt.Embedding])
@pytest.mark.parametrize("part", [lambda w: w.data, lambda w: w.detach()[2:4]])
def test_rows_that_eval_merges_are_never_written(kind, part, tmp_path):
    class Merging(kind):
        def train(self, mode=True):
            if mode != self.training:
                part(self.weight).add_(-1 if mode else 1)
            return super().train(mode)

    model = Merging(9, 4)
    before = model(IDS).detach()
    with pytest.raises(pmt.Error, match=r"writes to a table.*model\.eval\(\)"):
        pmt.export(model, (IDS,), tmp_path, check=False)
    assert torch.equal(model(IDS), before)
    pmt.export(model.eval(), (IDS,), tmp_path, check=False)
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


def test_a_cached_method_is_no_reference_to_the_model(tmp_path):
    class Cached(Model):
        @functools.cache  # noqa: B019
        def scale(self):
            return 2

        def forward(self, ids):
            return self.drop(self.table(ids)) * self.scale()

    (model := Cached())(IDS)
    assert not pmt.export(model, (IDS,), tmp_path).random
    assert_serves(pmt.load_exported(tmp_path), model, IDS)


def test_a_hook_and_a_method_use_the_same_global(tmp_path, monkeypatch):
    class Tap:
        def keep(self, module, args, rows):
            self.rows = rows

    class Tapped(Model):
        def forward(self, ids):
            return super().forward(ids) + TAP.rows.sum()

    model, tap = Tapped().eval(), Tap()
    monkeypatch.setitem(globals(), "TAP", tap)
    tap.layer = model.top
    model.top.register_forward_hook(tap.keep)
    model(IDS)
    pmt.export(model, (IDS,), tmp_path)
    assert_serves(pmt.load_exported(tmp_path), model, IDS + 1)


def test_a_generator_may_be_an_attribute_but_not_an_argument(tmp_path):
    model = Model()
    model.generator = torch.Generator()
    pmt.export(model, (IDS,), tmp_path)
    model.use(lambda rows: rows + torch.rand(4, generator=model.generator))
    with pytest.raises(pmt.Error, match=r"passes a torch\.Generator to rand"):
        pmt.export(model, (IDS,), tmp_path)
