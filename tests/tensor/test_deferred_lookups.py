"""Lookups that wait within a forward pass give what plain torch gives, in any program."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import checkpoint, dlpack

import pmt
from tests.helpers import dense
from tests.ray_fixtures import in_process

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

IDS = torch.tensor([[1, 5], [0, 5], [8, 2], [3, 3]])


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.a, self.b = nn.Embedding(9, 4), nn.Embedding(9, 4, padding_idx=0)
        self.bags, self.peaks = nn.EmbeddingBag(9, 4, mode="sum"), nn.EmbeddingBag(9, 4, mode="max")
        self.frozen = nn.Embedding.from_pretrained(torch.randn(9, 4))
        self.bounded = nn.Embedding(9, 4, max_norm=1.0, scale_grad_by_freq=True)
        self.scales, self.program = nn.Parameter(torch.randn(4, 2)), program

    def forward(self):
        return self.program(self)


def twins(program, by="row"):
    torch.manual_seed(0)
    plain = Model(program).double()
    return plain, pmt.manage(copy.deepcopy(plain), in_process(2, by=by))


def waits(model):
    return pmt.tensor.table_of(model.a.weight).store.traffic().waits


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 3)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Reverse(torch.autograd.Function):
    """It never looks at its input."""

    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Outside(torch.autograd.Function):
    """Its values leave torch at their first use."""

    forward = staticmethod(lambda ctx, x, leave: torch.tensor(leave(x), dtype=x.dtype))
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


SCRIPTS = torch.jit.CompilationUnit(
    "def sine(x):\n  return x.sin()\n"
    "def triple(x):\n  return x.mul_(3)\n"
    "def rearrange(x):\n  return x.unsqueeze_(0).squeeze_(0)\n"
)


def assigned(x):
    holder = torch.zeros(1, dtype=x.dtype)
    holder.data = x
    return holder.clone()


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def hooked(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * 5)
    return x


def recomputed(model, x, reentrant):
    def inner(y):
        return model.a(IDS[:, 0]) if reentrant else model.a(IDS[:, 0]) * y.sin()

    return checkpoint.checkpoint(inner, x + model.scales.sum(), use_reentrant=reentrant)


def without_grad(function, *args):
    with torch.no_grad():
        return function(*args)


def inferred(model):
    with torch.inference_mode():
        rows = model.b(IDS).sum(1)
    return rows.clone()


def rewrite(table, x):
    table.weight.data[5] += 1
    return x


def refilled(model):
    ids = IDS[:, 1].clone()
    rows = model.frozen(ids)
    ids.fill_(7)
    return rows


# Each takes the model and an earlier value of [4, 4], and gives another.
LOOKUPS = {
    "rows": lambda m, x: m.a(IDS[:, 0]),
    "padded": lambda m, x: m.b(IDS[:, 0]),
    "summed": lambda m, x: m.b(IDS).sum(dim=1),
    "last": lambda m, x: m.a(IDS)[:, -1],
    "bags": lambda m, x: m.bags(IDS),
    "offsets": lambda m, x: m.peaks(IDS.flatten(), torch.tensor([0, 0, 3, 4])),
    "learnt scales": lambda m, x: m.bags(IDS, per_sample_weights=m.scales),
    "scales from rows": lambda m, x: m.bags(IDS, per_sample_weights=m.a(IDS).mean(2)),
    "frozen": lambda m, x: m.frozen(IDS[:, 1]),
    "max_norm": lambda m, x: m.bounded(IDS[:, 1]),
    "function": lambda m, x: F.embedding(IDS[:, 1].int(), m.bags.weight),
    "empty": lambda m, x: m.a(IDS[:, :0]).sum(1),
    "no_grad": lambda m, x: without_grad(m.a, IDS[:, 1]),
    "inference": lambda m, x: inferred(m),
    "refilled ids": lambda m, x: refilled(m),
    "other thread": lambda m, x: in_a_thread(m.a, IDS[:, 1]),
}
USES = {
    "view": lambda m, x: x.view(2, 8).unsqueeze(0).reshape(4, 4),
    "transpose": lambda m, x: x.transpose(0, 1),
    "other views": lambda m, x: x.t().T.mT.unflatten(1, (1, 4)).movedim(1, 0).select(0, 0).cpu(),
    "expand": lambda m, x: x.narrow(0, 1, 1).expand(4, 4).contiguous(),
    "copying reshape": lambda m, x: x.permute(1, 0).flatten().view(x.shape),
    "cast": lambda m, x: x.float().to("cpu", torch.float64).contiguous(),
    "same": lambda m, x: x.double(),
    "view without grad": lambda m, x: without_grad(torch.Tensor.sum, x, 0).expand(4, 4) + 0,
    "arithmetic": lambda m, x: x + x.size(0),
    "in place": lambda m, x: x.add_(1),
    "in place in a view": lambda m, x: (x[1:3].mul_(2), x)[1],
    "detach": lambda m, x: x.detach().clone(),
    "python": lambda m, x: torch.tensor(x.tolist(), dtype=x.dtype),
    "constructor": lambda m, x: torch.as_tensor(x) * nn.Parameter(x).detach().clone(),
    "dlpack": lambda m, x: torch.from_dlpack(x.detach()).clone(),
    "pickle": lambda m, x: pickle.loads(pickle.dumps(x)).detach(),
    "data": lambda m, x: assigned(x),
    "hook": lambda m, x: hooked(x),
    "function": lambda m, x: Cube.apply(x).clone().tanh().clone(),
    "blind function": lambda m, x: Reverse.apply(x).clone(),
    "dirty function": lambda m, x: DoubleInPlace.apply(x),
    "numpy function": lambda m, x: Outside.apply(x, lambda y: y.numpy()),
    "list function": lambda m, x: Outside.apply(x, lambda y: y.tolist()),
    "script": lambda m, x: SCRIPTS.sine(x),
    "script in place": lambda m, x: SCRIPTS.triple(x),
    "script on sizes": lambda m, x: SCRIPTS.rearrange(x),
    "vmap": lambda m, x: torch.vmap(lambda row: row * x.sum(0))(x),
    "checkpoint": lambda m, x: recomputed(m, x, False),
    "reentrant checkpoint": lambda m, x: recomputed(m, x, True),
    "thread": lambda m, x: in_a_thread(torch.neg, x),
    "product with a table": lambda m, x: (m.frozen.weight @ x)[:4],
    "write": lambda m, x: rewrite(m.a, x),
    "write in a thread": lambda m, x: in_a_thread(rewrite, m.b, x),
}
STEPS = LOOKUPS | USES


def outcome(model, used):
    outputs = model()
    assert {type(each) for each in outputs} == {torch.Tensor}
    loss = sum((n + 1) * outputs[n % len(outputs)].sin().sum() for n in used)
    if loss.requires_grad:
        loss.backward()
    gradients = [None if p.grad is None else dense(p.grad) for p in model.parameters()]
    return outputs, [x.requires_grad for x in outputs], gradients, [*map(dense, model.parameters())]


def check(steps, used, by="row"):
    def program(model):
        values = [model.a(IDS[:, 1])]
        for name, source in steps:
            values.append(STEPS[name](model, values[-1 - source % len(values)]))
        return values

    plain, managed = twins(program, by)
    try:
        expected = outcome(plain, used)
    except RuntimeError:  # as for writing to a value that backward needs
        return False
    try:
        torch.testing.assert_close(outcome(managed, used), expected)
    except pmt.Error as error:
        assert "clone the result first" in str(error) and len(steps) > 1
    return True


@pytest.mark.parametrize("name", STEPS)
def test_each_step_alone(name):
    assert check([(name, 0)], [0, 1]) or check([(name, 0)], [1])


@settings(max_examples=250, deadline=None, derandomize=True)
@given(
    steps=st.lists(st.tuples(st.sampled_from([*STEPS, *LOOKUPS]), st.integers(0, 2)), max_size=7),
    used=st.lists(st.integers(0, 7), min_size=1, max_size=5),
    by=st.sampled_from(["row", "table"]),
)
def test_odd_programs(steps, used, by):
    check(steps, used, by)


def test_a_write_to_an_alias_that_autograd_cannot_follow_is_never_missed():
    for steps in (
        [("view", 0), ("script in place", 0)],
        [("view", 0), ("function", 1), ("in place in a view", 1)],
        [("transpose", 0), ("dirty function", 1)],
    ):
        for used in [0], [1], [0, 1]:
            check(steps, used)


def test_nor_is_one_to_the_result_of_a_frozen_table():
    def program(model):
        rows = model.frozen(IDS[:, 0])
        view = rows.view(-1)
        Reverse.apply(rows)
        view.add_(model.scales.sum())
        return rows * 1

    with pytest.raises(pmt.Error, match="clone the result first"):
        twins(program)[1]()


def test_a_bad_id_raises_at_its_call_and_the_others_go_on():
    def program(model):
        first = model.a(IDS)
        with pytest.raises(IndexError):
            model.b(IDS + 5)
        return first, model.b(IDS)

    plain, managed = twins(program)
    before = waits(managed)
    torch.testing.assert_close(managed(), plain())
    assert waits(managed) == before + 1


def test_results_are_separate_graphs_and_each_is_freed():
    for model in (models := twins(lambda m: (m.a(IDS), m.b(IDS)))):
        model.b.weight.register_hook(lambda gradient: gradient * 2)
        first, second = model()
        first.sum().backward()
        assert model.b.weight.grad is None
        second.sum().backward(retain_graph=True)
        second.sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.sum().backward()
    for name in "ab":
        torch.testing.assert_close(*(dense(getattr(m, name).weight.grad) for m in models))


def test_a_step_within_the_pass_is_not_seen_by_an_earlier_lookup():
    def program(model):
        model.a(IDS).sum().backward()
        early = model.a(IDS)
        torch.optim.SGD([model.a.weight], 1.0).step()
        return early, model.a(IDS)

    plain, managed = twins(program)
    torch.testing.assert_close(managed(), plain())


def test_no_address_of_a_placeholder_can_be_read():
    def program(model):
        with pytest.raises(RuntimeError):
            dlpack.to_dlpack(model.frozen(IDS))
        return model.frozen(IDS).untyped_storage().data_ptr()

    assert twins(program)[1]()


def test_a_lost_shard_is_raised_by_every_use():
    kept = []
    model = twins(lambda m: kept.extend([m.a(IDS), m.b(IDS)]))[1]
    links = pmt.tensor.table_of(model.a.weight).store.session.links
    with mock.patch.object(links, "wait", side_effect=pmt.ShardError("shard 1 is lost")):
        for use in model, lambda: kept[0] + 1, lambda: kept[1].sum(1).tolist():
            with pytest.raises(pmt.ShardError, match="shard 1 is lost"):
                use()
    with pytest.raises(RuntimeError):
        SCRIPTS.sine(kept[1])


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_pass_that_fails_leaves_right_results(error):
    kept = []

    def program(model):
        kept.append(model.a(IDS))
        if len(kept) == 1:
            raise error

    plain, managed = twins(program)
    with pytest.raises(error):
        managed()
    assert torch.equal(kept[0], plain.a(IDS))
    managed()
    assert type(kept[1]) is type(managed.a(IDS)) is torch.Tensor


def test_an_interrupted_pass_does_not_keep_its_model_or_tables():
    def program(model):
        model.a(IDS).sum(1)
        raise KeyboardInterrupt

    model = twins(program)[1]
    with pytest.raises(KeyboardInterrupt):
        model()
    pmt.stats(model)  # which sends the lookup
    table = weakref.ref(pmt.tensor.table_of(model.a.weight))
    del model
    gc.collect()
    gc.collect()
    assert table() is None


def test_a_model_may_call_itself():
    def program(model):
        rows, model.program = model.a(IDS), lambda m: [m.b(IDS)]
        return [rows, *model()]

    torch.testing.assert_close(*(outcome(model, [0, 1]) for model in twins(program)))


def test_views_fetch_nothing():
    names = "view", "transpose", "other views", "expand", "copying reshape"
    model = twins(lambda m: [USES[name](m, m.a(IDS[:, 0])) for name in names] + [m.b(IDS)])[1]
    before = waits(model)
    model()
    assert waits(model) == before + 1


@pytest.mark.parametrize("by", ["row", "table"])
def test_a_table_of_16_bits_works_under_autocast_to_the_other_kind(by):
    def program(model):
        tables, options = [model.a, model.bags], {"mode": "sum", "per_sample_weights": model.scales}
        with torch.autocast("cpu", torch.bfloat16):
            return [2 * x for x in [F.embedding_bag(IDS, t.weight, **options) for t in tables]]

    plain = Model(program).half()
    managed = pmt.manage(copy.deepcopy(plain), in_process(2, by=by))
    torch.testing.assert_close(*(outcome(m, [0, 1]) for m in (managed, plain)), atol=0.1, rtol=0.1)


def test_a_gradient_that_cannot_be_sent_fails_its_backward_pass_alone():
    plain, managed = twins(pair)
    batch = torch.ones(3, 4, 2, 4, dtype=torch.float64)
    with pytest.raises(RuntimeError):
        torch.autograd.grad(managed(), managed.a.weight, batch, is_grads_batched=True)
    torch.testing.assert_close(managed(), plain())


def test_a_graph_from_before_a_loss_does_not_harm_the_new_shards(tmp_path):
    plain, managed = twins(pair)
    pmt.save(tmp_path, managed)
    loss = managed().sum()
    pmt.tensor.table_of(managed.a.weight).store.session.lose("shard 1 is lost")
    pmt.load(tmp_path, managed)
    with pytest.raises(pmt.ShardError, match="lost with its shards"):
        loss.backward()
    torch.optim.SGD(managed.parameters(), 0.1).step()
    torch.testing.assert_close(managed(), plain())


def test_threads_have_their_own_passes():
    barrier = threading.Barrier(3)

    def program(model):
        first = model.a(IDS)
        barrier.wait(20)
        return first * model.b(IDS)

    plain, managed = twins(program)
    with ThreadPoolExecutor(3) as pool:
        for model in plain, managed:
            for result in [pool.submit(model) for _ in range(3)]:
                result.result().sum().backward()
    torch.testing.assert_close(dense(managed.a.weight.grad), plain.a.weight.grad)


def test_nothing_waits_for_the_garbage_collector():
    model = twins(lambda m: (m.a(IDS).sum(1), m.b(IDS).view(-1)))[1]
    workers = pmt.tensor.table_of(model.a.weight).store.session.links.workers
    pmt.stats(model)
    held = [len(worker._held) for worker in workers]
    gc.disable()
    try:
        results = model()
        (results[0].sum() + results[1].sum()).backward()
        references = list(map(weakref.ref, results))
        del results
        model.zero_grad()
        pmt.stats(model)
        assert [each() for each in references] == [None, None]
        assert [len(worker._held) for worker in workers] == held
    finally:
        gc.enable()


def test_a_compiled_layer_gets_plain_tensors_and_is_compiled_once():
    graphs = []
    layer = torch.compile(
        lambda x, y: x.sin() * y, fullgraph=True, backend=lambda g, _: graphs.append(g) or g.forward
    )
    plain, managed = twins(lambda m: layer(m.a(IDS), m.b(IDS)) + m.frozen(IDS))
    for _ in range(3):
        before = waits(managed)
        result = managed()
    assert len(graphs) == 1 and waits(managed) == before + 2
    torch.testing.assert_close(result, plain())


def pair(model):
    return model.a(IDS) + model.b(IDS)


def test_copies_keep_the_hooks_and_unmanage_removes_them():
    plain, managed = twins(pair)
    copied = copy.deepcopy(pmt.manage(managed))
    before = waits(copied)
    torch.testing.assert_close(copied(), plain())
    assert waits(copied) == before + 1 and len(copied._forward_hooks) == 1
    torch.save(pmt.unmanage(managed), stream := io.BytesIO())
    assert b"deferring" not in stream.getvalue()
