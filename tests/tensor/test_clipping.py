"""Norms, clipping and unscaling give torch's results, with one call for all of a store's tables."""

import copy

import pytest
import torch
from torch import nn

import pmt
from pmt_kernels import threads
from tests.ray_fixtures import in_process

IDS = torch.tensor([[1, 4, 1], [0, 7, 4], [4, 4, 2]])


class Model(nn.Module):
    """With padding, a tie, a frozen table, one that gets no ids and a plain layer."""

    def __init__(self):
        super().__init__()
        self.rows, self.tied = nn.Embedding(9, 4, padding_idx=0), nn.EmbeddingBag(9, 4, mode="max")
        self.bags, self.frozen = nn.EmbeddingBag(9, 4), nn.Embedding(9, 4).requires_grad_(False)
        self.tied.weight, self.idle, self.top = (
            self.rows.weight,
            nn.Embedding(9, 4),
            nn.Linear(4, 1),
        )

    def forward(self, ids):
        pooled = (self.rows(ids) * self.frozen(ids)).sum(1) + self.bags(ids) + self.tied(ids)
        return self.top(pooled).square().sum() + self.idle(ids[:0]).sum()


def by_hand(parameters):
    """Every read follows a change, so a norm that was fetched ahead of time would be stale."""
    norms = [p.grad.norm() for p in parameters]
    for p in parameters:
        p.grad.mul_(0.5)
        norms += [other.grad.norm() for other in parameters]
        p.grad[1:2] = 3.0
        norms += [other.grad.norm() for other in parameters]
    return torch.stack(norms)


def unscale(parameters):
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD(parameters))


CLIPS = {
    "norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1),
    "large enough": lambda parameters: nn.utils.clip_grad_norm_(parameters, 1e9),
    "largest": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1, torch.inf),
    "smallest": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1, -torch.inf),
    "to zero": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0, 1),
    "listed twice": lambda parameters: nn.utils.clip_grad_norm_(parameters * 2, 0.1),
    "value": lambda parameters: nn.utils.clip_grad_value_(parameters, 0.05),
    "negative value": lambda parameters: nn.utils.clip_grad_value_(parameters, -0.05),
    "by hand": by_hand,
    "unscale": unscale,
}


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_clipping_between_backward_passes_matches_torch(storage, clip):
    torch.manual_seed(0)
    models, results = [plain := Model(), pmt.manage(copy.deepcopy(plain), storage)], []
    for model in models:
        parameters = [p for p in model.parameters() if p.requires_grad]
        norms = []
        for ids in (IDS, IDS.T + 1):
            model(ids).backward()
            norms.append(clip(parameters))
        torch.optim.SGD(parameters, lr=0.1).step()
        results.append([norms, [p.cpu() for p in pmt.unmanage(model).parameters()]])
    torch.testing.assert_close(*results, check_device=False)


def test_scaling_a_gradient_leaves_its_copies_and_sums_alone(storage):
    table = pmt.Embedding(9, 4, storage=storage)
    table(IDS).sum().backward()
    gradient, norm = table.weight.grad, table.weight.grad.norm()
    copies = gradient.clone(), gradient + gradient, torch.zeros_like(gradient).add_(gradient)
    gradient.mul_(0.25)
    norms = [each.norm() for each in (gradient, *copies)]
    torch.testing.assert_close(norms, [norm / 4, norm, 2 * norm, norm])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_shows_in_the_norm_and_skips_the_step(storage, bad):
    table = pmt.Embedding(9, 4, storage=storage)
    before, optimizer = table.weight.full_tensor(), torch.optim.SGD(table.parameters(), lr=1)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale((table(IDS).sum((1, 2)) * torch.tensor([1, bad, 1])).sum()).backward()
    assert not nn.utils.get_total_norm([table.weight.grad]).isfinite()
    scaler.step(optimizer)
    assert torch.equal(table.weight.full_tensor(), before)


SCALINGS = {
    "clip": lambda weight: nn.utils.clip_grads_with_norm_([weight], 1, torch.tensor(1e8)),
    "small": lambda weight: weight.grad.mul_(1e-7),
    "large": lambda weight: weight.grad.mul_(2**-20).mul_(1e5),
    "too large": lambda weight: weight.grad.mul_(1e39),
    "foreach": lambda weight: torch._foreach_mul_([weight.grad], 1e-7),
    "learned": lambda weight: weight.grad.clone().mul_(torch.tensor(0.5, requires_grad=True)),
}


@pytest.mark.parametrize("scale", SCALINGS.values(), ids=SCALINGS)
def test_a_factor_that_16_bits_cannot_hold_acts_as_in_torch(storage, scale):
    plain = nn.Embedding(9, 4, dtype=torch.float16)
    for model in plain, (managed := pmt.manage(copy.deepcopy(plain), storage)):
        (model(IDS) * 1024).sum().backward()
        scale(model.weight)
    ours = managed.weight.grad.full_tensor("cpu")
    torch.testing.assert_close(ours, plain.weight.grad, rtol=0, atol=0, equal_nan=True)


def test_a_step_reads_the_grad_that_another_subclass_defines():
    class Pushed(nn.Parameter):
        grad = property(torch.ones_like)

    table, pushed = pmt.Embedding(9, 4), Pushed(torch.zeros(2))
    table(IDS).sum().backward()
    torch.optim.SGD([table.weight, pushed], lr=1).step()
    assert pushed.tolist() == [-1, -1]


def collection_with_gradients(storage=None, dtype=torch.float32):
    tables = {f"t{number}": (9, 4) for number in range(6)}
    model = pmt.EmbeddingBagCollection(tables, dtype=dtype, storage=storage)
    model(IDS.flatten().repeat(6), torch.arange(0, 55, 3)).square().sum().backward()
    return list(model.parameters())


READS = {
    "norm": CLIPS["norm"],
    "value": CLIPS["value"],
    "unscale": unscale,
    "loop": lambda parameters: [p.grad.norm() for p in parameters],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_all_gradients_are_summed_in_one_launch_and_stepped_in_another(monkeypatch, read):
    parameters, launches, run = collection_with_gradients(), [], threads.run
    monkeypatch.setattr(threads, "run", lambda *args: launches.append(run(*args)))
    read(parameters)
    pmt.optim.RowWiseAdagrad(parameters, lr=0.1).step()
    assert len(launches) == 2


@pytest.mark.parametrize(("name", "each"), [("norm", 1), ("value", 0), ("unscale", 1), ("loop", 1)])
def test_shards_get_the_same_few_messages_for_any_number_of_tables(monkeypatch, name, each):
    parameters = collection_with_gradients(storage := in_process(2))
    links, sent = storage.session.links, []
    send = links.send
    monkeypatch.setattr(links, "send", lambda *args: sent.append(send(*args)))
    READS[name](parameters)
    assert len(sent) == 2 * each


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reading_one_norm_changes_no_bit_of_another_tables_step(dtype):
    results = []
    for reads in (False, True):
        torch.manual_seed(0)
        parameters = collection_with_gradients(dtype=dtype)
        if reads:
            parameters[0].grad.norm()
        pmt.optim.Adagrad(parameters, lr=0.1).step()
        results.append([p.full_tensor() for p in parameters[1:]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def modules(sparse=False, storages=(None,) * 4):
    torch.manual_seed(0)
    kinds = pmt.Embedding, pmt.EmbeddingBag
    return [kinds[n % 2](9, 4, sparse=sparse, storage=each) for n, each in enumerate(storages)]


def backward_through(tables):
    sum(table(IDS).sin().sum() for table in tables).backward()


@pytest.mark.parametrize("name", ["loop", "unscale"])
@pytest.mark.parametrize("sparse", [False, True])
def test_separate_modules_are_summed_in_one_launch_too(monkeypatch, name, sparse):
    tables, launches, run = modules(sparse), [], threads.run
    optimizer = pmt.optim.SGD(parameters := [table.weight for table in tables], lr=0.1)
    monkeypatch.setattr(threads, "run", lambda *args: launches.append(run(*args)))
    for _ in range(2):  # the first step shows that there is a loop
        optimizer.zero_grad()
        backward_through(tables)
        launches.clear()
        READS[name](parameters)
        optimizer.step()
    assert len(launches) == 2


@pytest.mark.parametrize("in_hooks", [False, True])
def test_a_loop_changes_no_bit_of_accumulated_gradients(in_hooks):
    def read_others(_):
        for other in tables:
            if other.weight.grad is not None:
                other.weight.grad.norm()

    results = []
    for reads in (False, True):
        tables = modules(storages=[None, None, None, pmt.Host(lazy=True)])
        for table in tables if reads and in_hooks else ():
            table.weight.register_hook(read_others)
        for _ in range(3):
            backward_through(tables)
            if reads and not in_hooks:
                tables[0].weight.grad.norm()
        results.append([table.weight.grad.full_tensor() for table in tables])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"p": 1}, {"p": 0}, {"p": -1.0}, {"dim": 0}, {"keepdim": True}, {"dtype": torch.float64}],
    ids=str,
)
def test_the_norm_method_takes_torchs_options(options):
    backward_through([table := modules()[0]])
    gradient = table.weight.grad
    torch.testing.assert_close(gradient.norm(**options), gradient.full_tensor().norm(**options))


@pytest.mark.parametrize("part", [..., slice(2), (slice(None), slice(2)), "earlier"], ids=str)
@pytest.mark.parametrize("factor", [0.5, torch.inf])
def test_unscaling_values_changes_only_those_values(storage, part, factor):
    backward_through([table := pmt.Embedding(9, 4, sparse=True, storage=storage)])
    values, held = table.weight.grad._values(), IDS.unique()
    if part == "earlier":
        table(torch.tensor([8])).sum().backward()
        part = ...
    found, inverse = torch.zeros(()), torch.tensor(factor)
    view = values if part is ... else values[part]
    expected = table.weight.grad.full_tensor()
    rows = expected[held]
    rows[part] *= factor
    expected[held] = rows
    torch._amp_foreach_non_finite_check_and_unscale_([view], found, inverse)
    assert not found and torch.equal(table.weight.grad.full_tensor(), expected)


def test_many_ids_in_one_table_are_summed_by_several_threads():
    torch.manual_seed(0)
    plain, ids = nn.Embedding(50_000, 4), torch.randint(50_000, (100_000,))
    for model in (models := [plain, pmt.manage(copy.deepcopy(plain))]):
        plain.double()  # torch's float32 norm of so many values is off by 1e-4
        model(ids).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100.0, 3)
    torch.testing.assert_close(models[1].weight.grad.full_tensor(), plain.weight.grad.float())
