"""`manage`, pmt's modules, and a table as a module's state."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._dynamo import lookup_backend
from torch.fx.experimental.proxy_tensor import make_fx

import pmt
from pmt.tensor import is_table, table_of
from tests.helpers import assert_same, assert_same_models, dense, run_python, twins

IDS = torch.tensor([[1, 2, 2], [7, 0, 19]])


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = Scaled(20, 4, padding_idx=0)
        self.bags = nn.EmbeddingBag(20, 4, mode="max")
        self.scores = nn.Linear(4, 20)
        self.bags.weight = self.scores.weight = self.words.weight

    def forward(self, ids):
        return self.scores(self.words(ids).sum(1) + self.bags(ids)).logsumexp(1).sum()


def train(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(IDS).backward()
        optimizer.step()


def test_manage_keeps_ties_subclasses_hooks_gradients_and_optimizers(storage):
    plain = Tied()
    model = copy.deepcopy(plain)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, plain)]
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        each.words.weight.register_hook(lambda gradient: gradient * 2)
        each.words.weight.note = "kept"
        train(each, optimizer)
    assert pmt.manage(model, storage) is model
    weight = model.words.weight
    assert is_table(weight) and isinstance(weight, nn.Parameter) and weight.note == "kept"
    assert weight is model.bags.weight is model.scores.weight and type(model.words) is Scaled
    assert_same_models(model, plain)
    for stage in (lambda model: model, pmt.unmanage):
        train(stage(model), optimizers[0])
        train(plain, optimizers[1])
        assert_same_models(model, plain)
    assert type(weight) is nn.Parameter and not model.words._load_state_dict_pre_hooks


def test_manage_changes_nothing_if_it_cannot_change_all():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Embedding(5, 4))
    view = model[1].weight[0]
    with pytest.raises(pmt.Error, match="still refers to it"):
        pmt.manage(model)
    del view
    nn.utils.parametrizations.weight_norm(model[1])
    with pytest.raises(pmt.Error, match="cannot manage '1'"):
        pmt.manage(model)
    assert type(model[0].weight) is nn.Parameter


def test_manage_moves_managed_tables_only_when_told_where(storage):
    managed, plain = twins(Tied(), storage)
    assert table_of(pmt.manage(managed).words.weight).store is storage
    assert table_of(pmt.manage(managed, pmt.Host(lazy=True)).words.weight).lazy
    assert_same_models(managed, plain)


def test_a_model_built_on_meta_never_exists_densely():
    with torch.device("meta"):
        model = nn.ModuleDict({"user": nn.Embedding(2**40, 64, padding_idx=1)})
    weight = pmt.manage(model, pmt.Host(lazy=True))["user"].weight
    assert not weight[1].any() and 0.9 < weight[2:100].std() < 1.1
    with pytest.raises(IndexError, match="id -1 is out of range for table 'user'"):
        model["user"](torch.tensor(-1))


@pytest.mark.parametrize("kind", [pmt.Embedding, pmt.EmbeddingBag])
def test_modules_take_torchs_arguments(storage, kind):
    torch.manual_seed(3)
    module = kind(20, 4, padding_idx=-1, max_norm=9.0, dtype=torch.float64, storage=storage)
    torch.manual_seed(3)
    assert torch.equal(module.weight, kind(20, 4, padding_idx=19, dtype=torch.float64).weight)
    assert (
        isinstance(module, kind.__base__) and module.max_norm == 9 and not module.weight[19].any()
    )

    values = torch.randn(20, 4)
    frozen = kind.from_pretrained(values, storage=storage)
    assert table_of(frozen.weight).store is storage and not frozen.weight.requires_grad
    assert_same(frozen(IDS), kind.__base__.from_pretrained(values)(IDS))
    assert_same(frozen(IDS), kind.__base__.from_pretrained(frozen.weight)(IDS))


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts_move_between_managed_and_plain_models(storage, assign):
    managed, source, target = (nn.ModuleDict({"words": nn.Embedding(20, 4)}) for _ in range(3))
    pmt.manage(managed, storage)
    assert list(managed.state_dict()) == list(source.state_dict())
    managed.load_state_dict(source.state_dict(), assign=assign)
    assert table_of(managed.words.weight).store is storage
    target.load_state_dict(managed.state_dict())
    assert_same_models(target, source)
    with pytest.raises(RuntimeError, match="size mismatch"):
        managed.words.load_state_dict({"weight": torch.zeros(3, 4)}, assign=assign)


def test_a_tied_model_loads_a_state_dict_but_is_not_untied_by_assigning_one(storage):
    managed, source = pmt.manage(Tied(), storage), Tied()
    with pytest.raises(pmt.Error, match=r"would untie 'words\.weight'"):
        managed.load_state_dict(source.state_dict(), assign=True)
    managed.load_state_dict(source.state_dict())
    assert_same_models(managed, source)


def test_parameters_over_the_same_memory_go_on_sharing_it(storage):
    def build():
        torch.manual_seed(0)
        model = Tied()
        model.bags.weight = nn.Parameter(model.words.weight.data)
        model.scores.weight = nn.Parameter(model.words.weight.data)
        return model

    model, plain = pmt.manage(build(), storage), build()
    for stage in (lambda model: model, through_torch_save, pmt.unmanage):
        model = stage(model)
        for each in (model, plain):
            train(each, pmt.optim.SGD(each.parameters(), lr=0.1))
        assert_same_models(model, plain)


def test_a_tie_that_cannot_be_kept_is_refused():
    flat = torch.randn(40, 4)
    model = nn.ModuleList(nn.Embedding.from_pretrained(rows) for rows in flat.chunk(2))
    model.register_buffer("first", flat[20])
    with pytest.raises(pmt.Error, match="cannot manage '1': 'first' shares"):
        pmt.manage(model)
    del model.first
    assert_same(pmt.manage(model)[1].weight, flat[20:])


def test_manage_keeps_the_dtype_and_the_sparsity_of_gradients():
    module = nn.Embedding(20, 4, sparse=True)
    module(IDS).sum().backward()
    assert pmt.manage(module).weight.grad.is_sparse
    module = nn.Embedding(20, 4, dtype=torch.bfloat16)
    module.weight.grad_dtype = torch.float32
    pmt.manage(module)(IDS).sum().backward()
    assert module.weight.grad.dtype == torch.float32


def test_a_managed_weight_can_be_parametrized(storage):
    models = twins(nn.Embedding(20, 4), storage)
    for model in models:
        nn.utils.parametrize.register_parametrization(model, "weight", nn.Tanh())
        model(IDS).sum().backward()
    assert_same_models(*models)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace", [torch.jit.trace, lambda m, x: make_fx(m)(x), lambda m, x: torch.func.vmap(m)(x)]
)
def test_tracers_that_would_miss_the_lookup_are_refused(trace):
    with pytest.raises(pmt.Error, match=r"use pmt\.export"):
        trace(pmt.Embedding(20, 4), IDS)


class Watched:
    """A backend for `torch.compile`, which names the ops in the compiled graphs that have run."""

    def __init__(self, backend):
        self.backend, self.ran = lookup_backend(backend), set()

    def __call__(self, graph, inputs):
        compiled = self.backend(graph, inputs)

        def run(*args):
            targets = [node.target for node in graph.graph.nodes if node.op.startswith("call")]
            self.ran |= {getattr(target, "__name__", target) for target in targets}
            return compiled(*args)

        return run


@pytest.mark.slow
def test_a_compiled_step_may_call_backward(storage):
    def step(model, ids):
        model(ids).backward()

    torch.compiler.reset()
    backend = Watched("eager")
    (managed, plain), compiled = twins(Tied(), storage), torch.compile(step, backend=backend)
    for ids in (IDS, IDS[:1], IDS.T):
        compiled(managed, ids)
        step(plain, ids)
    assert "logsumexp" in backend.ran, backend.ran
    assert_same_models(managed, plain)


def test_a_saved_state_dict_opens_without_pmt(tmp_path):
    managed, plain = twins(Tied())
    torch.save({k: v.clone() for k, v in managed.state_dict().items()}, tmp_path / "state.pt")
    printed = run_python(f"""
        import sys, torch
        print(torch.load({str(tmp_path / "state.pt")!r})["words.weight"][5, 1].item())
        assert "pmt" not in sys.modules
    """)
    assert float(printed) == plain.words.weight[5, 1].item()


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save],
)
def test_a_copy_has_the_same_class_and_ties_and_rows_of_its_own(storage, duplicate):
    managed, plain = twins(Tied(), storage)
    other = duplicate(managed)
    assert type(other.words) is Scaled and other.words.weight is other.scores.weight
    assert is_table(other.words.weight) and isinstance(other.words.weight, nn.Parameter)
    train(other)
    assert_same_models(managed, plain)
    train(plain)
    assert_same_models(other, plain)


def test_a_huge_lazy_table_saves_its_written_rows_and_initialiser():
    first, second = (pmt.Embedding(2**40, 4, storage=pmt.Host(lazy=True)) for _ in range(2))
    first.weight.data[2**39] = 1.0
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    assert file.tell() < 10_000
    file.seek(0)
    second.load_state_dict(torch.load(file))
    assert torch.equal(first.weight, second.weight) and second.weight[2**39].eq(1).all()


def test_conversions_change_wrapper_rows_and_gradient_together(storage):
    managed, plain = twins(Tied(), storage)
    weight = managed.words.weight
    for model in (managed, plain):
        model(IDS).backward()
        model.to("cpu").double().half()
    assert managed.words.weight is weight and table_of(weight).spec.dtype == torch.float16
    assert table_of(weight).store is storage
    assert_same_models(managed, plain)
    assert_same(managed.bags(IDS), plain.bags(IDS))


def test_a_plain_tensor_cannot_be_made_to_point_at_a_lazy_table():
    plain = nn.Embedding(20, 4)
    with pytest.raises(pmt.Error, match=r"plain.data.copy_"):
        plain.weight.data = pmt.table(20, 4, storage=pmt.Host(lazy=True))
    assert plain(IDS).any()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
def test_distributed_checkpoint_saves_and_loads_in_chunks(storage, small_blocks, tmp_path):
    managed, plain = twins(Tied(), storage)
    for number, source in enumerate((managed, plain)):
        dcp.save(source.state_dict(), checkpoint_id=tmp_path / str(number))
        for target in (pmt.manage(Tied(), storage), Tied()):
            dcp.load(target.state_dict(), checkpoint_id=tmp_path / str(number))
            assert_same_models(target, plain)


def test_a_moving_average_of_a_model(storage):
    models = twins(Tied(), storage)
    swa = torch.optim.swa_utils
    averages = [swa.AveragedModel(m, multi_avg_fn=swa.get_ema_multi_avg_fn(0.5)) for m in models]
    for model, average in zip(models, averages, strict=True):
        for _ in range(2):
            train(model)
            average.update_parameters(model)
    assert_same_models(*averages)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_trains_correctly(backend, quick_inductor):
    class Model(Tied):
        def __init__(self):
            super().__init__()
            self.more = pmt.unmanage(pmt.EmbeddingBagCollection({"a": (20, 4), "b": (20, 4)}))

        def forward(self, ids):
            pooled = self.more(ids.flatten(), torch.tensor([0, 1, 6])).sin().sum()
            return super().forward(ids) + pooled + self.words.weight.square().sum()

    torch.compiler.reset()
    managed, plain = twins(Model())
    optimizer = pmt.optim.SGD(managed.parameters(), lr=0.1)
    train(torch.compile(managed, backend=(watched := Watched(backend))), optimizer)
    train(plain)
    assert {"sin", "logsumexp"} <= watched.ran, watched.ran  # what follows each kind of lookup
    assert_same_models(managed, plain)


def test_torchrecs_dlrm_trains_to_the_same_losses(storage):
    import torchrec
    from torchrec.models.dlrm import DLRM

    names = ["user", "item"]
    tables = [torchrec.EmbeddingBagConfig(40, 8, name, feature_names=[name]) for name in names]
    models = twins(DLRM(torchrec.EmbeddingBagCollection(tables), 3, [8], [4, 1]), storage)
    losses = []
    for model in models:
        torch.manual_seed(0)
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-4)
        for _ in range(5):
            lengths = torch.randint(0, 4, (2 * 16,))
            ids = torch.randint(0, 40, (int(lengths.sum()),))
            logits = model(
                torch.randn(16, 3), torchrec.KeyedJaggedTensor(names, ids, lengths=lengths)
            )
            losses.append((logits - 1).square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    assert sum(map(is_table, models[0].parameters())) == 2
    torch.testing.assert_close([dense(loss) for loss in losses[:5]], losses[5:])
