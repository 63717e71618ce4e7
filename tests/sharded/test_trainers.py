"""With two trainers, a sharded table behaves as a plain one does under torch's own DDP."""

import contextlib
import copy
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks

import pmt
from pmt.trainers import once
from tests.ray_fixtures import in_process
from tests.sharded import test_round_trips as round_trips
from tests.sharded.trainers import two_trainers  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def both(two_trainers):  # noqa: F811
    return two_trainers()


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.common = nn.EmbeddingBag(30, 4, mode="sum", padding_idx=0, sparse=sparse)
        self.rare = nn.Embedding(30, 4, sparse=sparse)
        self.head = nn.Linear(4, 1)

    def forward(self, ids, rare=True, score=False):
        hidden = self.common(ids) + (self.rare(ids[:, 0]) if rare else 0)
        loss = self.head(hidden).square().mean()
        return loss + (hidden @ self.common.weight.T).square().mean() / 10 if score else loss


def twins(storage, sparse=False, buffers=False, **options):
    plain = Model(sparse)
    if buffers:
        plain.register_buffer("seen", torch.zeros(1))
    managed = pmt.manage(copy.deepcopy(plain), storage)
    wrappers = nn.parallel.DistributedDataParallel, pmt.DistributedDataParallel
    return [wrap(model, **options) for wrap, model in zip(wrappers, (plain, managed), strict=True)]


def ids_for(rank, step=0):
    return torch.randint(30, (6, 3), generator=torch.Generator().manual_seed(2 * step + rank))


def dense(tensor):
    if isinstance(tensor, pmt.ManagedTensor):
        return tensor.detach().full_tensor()
    return None if tensor is None else tensor.detach().to_dense()


def assert_same(plain, managed):
    for ours, theirs in zip(managed.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(dense(ours), dense(theirs))
        torch.testing.assert_close(dense(ours.grad), dense(theirs.grad))


PLACEMENTS = pytest.mark.parametrize("by", ["row", "table"])


def test_torch_s_own_wrapper_is_refused_with_advice(both):
    def check(rank, storage):
        model = pmt.manage(Model(), storage)
        with pytest.raises(pmt.Error, match=r"pmt\.DistributedDataParallel"):
            nn.parallel.DistributedDataParallel(model)

    both(check)


@PLACEMENTS
@pytest.mark.parametrize("score", [False, True], ids=["lookups", "dense gradient"])
def test_grad_is_local_under_no_sync_and_then_the_mean(both, score, by):
    def check(rank, storage):
        models = twins(storage)
        for step, syncs in enumerate([False, True, True, False, True]):
            for model in models:
                with contextlib.nullcontext() if syncs else model.no_sync():
                    model(ids_for(rank, step), score=score).backward()
            assert_same(*models)

    both(check, by)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    ("optimizer", "sparse"),
    [
        (pmt.optim.Adagrad, False),
        (partial(torch.optim.SGD, momentum=0.9), False),
        (torch.optim.AdamW, False),
        (torch.optim.Adagrad, True),
    ],
)
def test_each_step_applies_once(both, optimizer, sparse, set_to_none):
    def check(rank, storage):
        models = twins(storage, sparse)
        for model in models:
            own = optimizer(model.parameters(), lr=0.01)
            for step in range(3):
                own.zero_grad(set_to_none)
                model(ids_for(rank, step)).backward()
                own.step()
        assert_same(*models)

    both(check)


@PLACEMENTS
def test_clipping_a_mean_together_with_a_local_gradient_keeps_that_local(both, by):
    def check(rank, storage):
        models = twins(storage)
        for model in models:
            model(ids_for(rank)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            with model.no_sync():
                model.module.rare(ids_for(rank, 1)).sum().backward()
            nn.utils.clip_grad_value_(model.parameters(), 1.5)
        assert_same(*models)

    both(check, by)


@PLACEMENTS
@pytest.mark.parametrize("optimizer", [pmt.optim.Adagrad, torch.optim.RMSprop])
def test_one_rank_may_read_a_clipped_gradient_and_each_step_applies_it_once(both, optimizer, by):
    def check(rank, storage):
        models = twins(storage)
        own = [optimizer(model.parameters(), lr=0.01) for model in models]
        for step in range(4):
            for model in models:
                model.zero_grad(set_to_none=False) if step == 1 else None
                model(ids_for(rank, step), rare=True).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                if rank == step % 2:
                    model.module.rare.weight.grad.norm()
                nn.utils.clip_grad_value_(model.parameters(), 0.02)
            if rank == step // 2:
                assert_same(*models)
            for each in own * 2:
                each.step()
            assert_same(*models)

    both(check, by)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_step_waits_for_the_shards_twice_and_clipping_once_more(both, lazy):
    def check(rank, _):
        with pmt.Sharded(2, pmt.Host(lazy=lazy), "row") as storage:
            modules = pmt.manage(round_trips.Modules(), storage)
            return [
                round_trips.waits_in_a_step(storage, model, own(model.parameters(), 0.1), clip=clip)
                for model, own in [
                    (pmt.DistributedDataParallel(round_trips.Collection(storage)), pmt.optim.SGD),
                    (pmt.DistributedDataParallel(modules), torch.optim.Adagrad),
                ]
                for clip in (False, True)
            ]

    assert both(check) == [[2, 3, 2, 3]] * 2


def test_a_background_save_ends_alike_on_every_rank(both, tmp_path):
    def check(rank, storage):
        from tests.background import held_up

        model = twins(storage)[1]
        optimizer = pmt.optim.Adagrad(model.parameters(), 0.1)

        def step(number):
            optimizer.zero_grad()
            model(ids_for(rank, number)).backward()
            optimizer.step()

        step(0)
        before = [dense(p).clone() for p in model.parameters()]
        with held_up():
            saved = pmt.save(tmp_path / "run", model, optimizer, wait=False)
            refused = pmt.save(tmp_path, model, optimizer, wait=False)  # it holds the first
            step(1), step(2)
        assert isinstance(refused.exception(60), pmt.CheckpointError) and saved.result(0) is None
        with ThreadPoolExecutor(1) as other, pytest.raises(pmt.Error, match="only the thread"):
            other.submit(pmt.save, tmp_path / "run", model).result()
        pmt.load(tmp_path / "run", model, optimizer)
        torch.testing.assert_close([dense(p) for p in model.parameters()], before, rtol=0, atol=0)

    both(check)


def test_zero_grad_frees_the_mean_on_every_shard(both):
    def check(rank, storage):
        model = twins(storage)[1]
        weight = model.module.common.weight
        model(ids_for(rank)).backward()
        gradient = weight.grad
        assert all(shard.grad_rows for shard in pmt.stats(weight))
        model.zero_grad(set_to_none=False)
        assert not any(shard.grad_rows for shard in pmt.stats(weight))
        model(ids_for(rank)).backward()
        assert weight.grad is gradient

    both(check)


@PLACEMENTS
def test_ranks_may_use_different_tables_or_only_padding(both, by):
    def check(rank, storage):
        models = twins(storage, find_unused_parameters=True)
        for rare in (False, rank == 1):
            for model in models:
                model.zero_grad()
                model(ids_for(rank) * rank, rare).backward()
                pmt.optim.SGD(model.parameters(), lr=0.1).step()
            assert_same(*models)

    both(check, by)


@PLACEMENTS
def test_an_empty_batch_a_skipped_step_and_one_dense_gradient(both, by):
    def check(rank, storage):
        models = twins(storage)
        for model in models:
            optimizer = pmt.optim.SGD(model.parameters(), lr=0.1)
            for step in range(4):
                optimizer.zero_grad()
                ids = ids_for(rank, step)[: 0 if step == rank else None]
                model(ids, score=step == 3 and rank == 1).backward()
                if step != 2:
                    optimizer.step()
        assert_same(*models)

    both(check, by)


@PLACEMENTS
@pytest.mark.parametrize("optimizer", [pmt.optim.LazyAdam, torch.optim.RMSprop])
def test_a_step_has_at_most_three_small_collectives(both, optimizer, by):
    def check(rank, storage):
        module = pmt.manage(Model(), storage)
        module.register_buffer("count", torch.zeros(1))  # which torch broadcasts in every forward
        model = pmt.DistributedDataParallel(module)
        own = optimizer([{"params": [p]} for p in model.parameters()], lr=0.01)
        for step in range(3):
            with (
                mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as meet,
                mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
                mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
            ):
                with model.no_sync():
                    model(ids_for(rank, step)).backward()
                model(ids_for(rank, step + 5)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                own.step()
                own.zero_grad(set_to_none=False)
        others = reduce.call_count + gather.call_count
        return [call.args[0].numel() for call in meet.call_args_list], others

    assert both(check, by) == [([2, 2, 2], 0)] * 2


@PLACEMENTS
@pytest.mark.parametrize(
    ("optimizer", "setting"),
    [
        (pmt.optim.RowWiseAdagrad, "lr"),
        (pmt.optim.SGD, "weight_decay"),
        (torch.optim.SGD, "lr"),
        (torch.optim.RMSprop, "alpha"),
    ],
)
def test_trainers_whose_settings_differ_are_refused(both, optimizer, setting, by):
    def check(rank, storage):
        plain, managed = twins(storage)
        for model in (plain, managed):
            model(ids_for(rank)).backward()
        own = optimizer(managed.parameters(), **{"lr": 0.1, setting: 0.1 + rank / 10})
        with pytest.raises(pmt.Error, match=rf"{setting}=0\.2|same settings"):
            own.step()
        for model in (plain, managed):
            pmt.optim.SGD(model.parameters(), lr=0.1).step()
        assert_same(plain, managed)

    both(check, by)


def test_so_are_different_clipping_factors_and_storages(both):
    def check(rank, storage):
        model = twins(storage)[1]
        model(ids_for(rank)).backward()
        before = [*map(dense, model.parameters())]
        nn.utils.clip_grad_norm_(model.parameters(), 0.01 + rank / 100)
        for optimizer in pmt.optim.SGD, torch.optim.SGD, torch.optim.RMSprop:
            with pytest.raises(pmt.Error, match="same settings"):
                optimizer(model.parameters(), lr=0.1).step()
        torch.testing.assert_close([*map(dense, model.parameters())], before, rtol=0, atol=0)
        with pytest.raises(pmt.Error, match=r"trainer 1 wants to start 2 shards on Host\(lazy"):
            pmt.table(5, 4, storage=pmt.Sharded(2, pmt.Host(lazy=rank == 1)))
        with pytest.raises(pmt.Error, match=r"trainer 1 wants to make a table .*float64"):
            pmt.table(5, 4, (torch.float32, torch.float64)[rank], storage)

    both(check)


def test_a_step_that_one_rank_skips_is_an_error_on_all(both):
    def check(rank, storage):
        plain, managed = twins(storage)
        for _ in range(2):  # torch rebuilds its buckets in the second pass
            for model in (plain, managed):
                model(ids_for(rank)).backward()
        with pytest.raises(pmt.Error, match=r"trainer 0 wants to step .* trainer 1 wants to end"):
            managed(ids_for(rank)) if rank else pmt.optim.SGD(managed.parameters(), 0.1).step()
        for model in (plain, managed):
            model(ids_for(rank)).backward()
            pmt.optim.SGD(model.parameters(), lr=0.1).step()
        assert_same(plain, managed)

    both(check)


def test_one_rank_sees_a_step_although_the_other_says_nothing_more(both):
    def check(rank, storage):
        models = twins(storage)
        for model in models:
            model(ids_for(rank)).backward()
            pmt.optim.SGD(model.parameters(), lr=0.1).step()
        for reader in range(2):
            if rank == reader:
                assert_same(*models)
            dist.barrier()

    both(check)


def test_a_gradient_may_be_replaced_by_one_that_is_the_same_on_all_ranks(both):
    def check(rank, storage):
        models = twins(storage)
        for model in models:
            model(ids_for(rank)).backward()
            for parameter in model.parameters():
                parameter.grad = parameter.grad / 2
            pmt.optim.Adagrad(model.parameters(), lr=0.1).step()
        assert_same(*models)

    both(check)


def test_admission_and_eviction_count_a_step_of_all_trainers_once(both, tmp_path):
    def run(storage, ranks, folder):
        torch.manual_seed(0)
        table = pmt.Embedding(30, 4, storage=storage)
        model = table if len(ranks) > 1 else pmt.DistributedDataParallel(table)
        optimizer, removed = pmt.optim.Adagrad(model.parameters(), 0.1, admit_after=2), []
        for step in range(9):
            model(torch.cat([ids_for(r, step)[:2] for r in ranks])).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            options = [{"keep": 7}, {"idle": 2}, {"ids": [3, 4, 5]}][step % 3]
            removed.append(pmt.evict(model, optimizer, **options))
            pmt.save(folder / str(step), model, optimizer, base=folder / "0" if step else None)
            if step == 4:
                pmt.load(folder / "4", model, optimizer)
        return removed, dense(table.weight), dense(optimizer.state[table.weight]["waiting"])

    def check(rank, _):
        with pmt.Sharded(2, pmt.Host(lazy=True), "row") as storage:
            found = run(storage, [rank], tmp_path / "two")
            table = pmt.table(2**40, 4, storage=storage)
            with pytest.raises(pmt.Error, match="different tables or values"):
                pmt.evict(table, ids=[2**39 + rank])
        return found

    expected = run(pmt.Host(lazy=True), [0, 1], tmp_path / "one")
    assert sum(expected[0]) > 5
    torch.testing.assert_close(both(check), [expected] * 2)


def test_one_rank_may_take_a_state_dict_before_the_first_step(both):
    def run(rank, storage, limit):
        model = pmt.Embedding(2**40, 2, storage=storage)
        wrapped = pmt.DistributedDataParallel(model)
        optimizer = pmt.optim.Adagrad(model.parameters(), 0.1, admit_after=2)
        if rank == 0:
            optimizer.state_dict()
        if limit:
            pmt.evict(model, optimizer, **limit)
        for ids in [rank], [0]:
            wrapped(torch.tensor(ids)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return pmt.held_ids(model.weight).tolist()

    def check(rank, _):
        with pmt.Sharded(1, pmt.Host(lazy=True)) as storage:
            return [run(rank, storage, limit) for limit in ({}, {"ids": [3]}, {"keep": 9})]

    assert both(check) == [[[0]] * 3] * 2


def test_a_model_starts_from_the_first_ranks_values_and_needs_no_dense_layer(both):
    def check(rank, storage):
        torch.manual_seed(rank)
        table = pmt.Embedding(30, 4, storage=storage)
        model, before = pmt.DistributedDataParallel(table), dense(table.weight)
        assert list(table.state_dict()) == ["weight"]
        for _ in range(2):
            model.zero_grad()
            model(torch.tensor([rank])).sum().backward()
            pmt.optim.SGD(model.parameters(), lr=1).step()
        return before, dense(table.weight)

    expected = dense(pmt.Embedding(30, 4).weight)
    for before, after in both(check):
        assert torch.equal(before, expected)
        torch.testing.assert_close(after, before - (torch.arange(30) < 2).float()[:, None])


def test_one_rank_may_read_and_compute_alone(both):
    def check(rank, storage):
        plain, managed = twins(storage)
        if rank == 1:
            with torch.no_grad():
                torch.testing.assert_close(managed(ids_for(0)), plain(ids_for(0)))
                doubled = managed.module.rare.weight * 2
                torch.testing.assert_close(doubled.norm(), 2 * plain.module.rare.weight.norm())
            torch.testing.assert_close(managed.eval()(ids_for(0)), plain.eval()(ids_for(0)))

    both(check)


def test_a_bad_id_on_one_rank_is_raised_by_all_and_changes_nothing(both):
    def check(rank, storage):
        models = twins(storage)
        with pytest.raises(IndexError, match="out of range"):
            models[1](ids_for(rank) + 100 * rank)
        with pytest.raises(IndexError, match="out of range"):
            with models[1].no_sync():
                models[1](ids_for(rank) + 100 * rank)
            models[1](ids_for(rank))
        for model in models:
            model(ids_for(rank)).backward()
        assert_same(*models)

    both(check)


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("failing", [0, 1])
def test_accumulation_goes_on_after_one_rank_has_failed(both, failing, buffers):
    def check(rank, storage):
        def accumulate(model, failing=None):
            model.zero_grad()
            for micro in range(2):
                with contextlib.nullcontext() if micro else model.no_sync():
                    model(ids_for(rank, micro) + 100 * rank * (micro == failing)).backward()

        models = twins(storage, buffers=buffers)
        for _ in range(2):
            with pytest.raises(IndexError, match="out of range"):
                accumulate(models[1], failing)
            for model in models:
                accumulate(model)
            assert_same(*models)

    both(check)


@pytest.mark.parametrize(("training", "cause"), [(True, "no_sync"), (False, "in eval mode")])
def test_ranks_that_have_skipped_different_batches_are_refused(both, training, cause):
    def check(rank, storage):
        model = twins(storage)[1].train(training)
        with pytest.raises(pmt.Error, match=cause):
            for batch in range(8):
                local = model.no_sync() if training and batch % 2 == 0 else contextlib.nullcontext()
                with contextlib.suppress(IndexError), local:
                    model(ids_for(rank, batch) + 100 * rank * (batch == 2)).backward()
        assert batch <= 5

    both(check)


def test_all_ranks_may_skip_a_batch_in_eval_mode(both):
    def check(rank, storage):
        models = [model.eval() for model in twins(storage)]
        with pytest.raises(IndexError, match="out of range"):
            models[1](ids_for(rank) + 100)
        for model in models:
            model(ids_for(rank)).backward()
        assert_same(*models)

    both(check)


def test_two_models_go_on_after_the_ranks_have_raised_in_different_ones(both):
    def check(rank, storage):
        def accumulate(towers, shift=0):
            for tower in towers:
                tower.zero_grad()
            with towers[0].no_sync(), towers[1].no_sync():
                (towers[0](ids_for(rank)) + towers[1](ids_for(rank) + shift)).backward()
            sum(tower(ids_for(rank, 1)) for tower in towers).backward()

        pairs = twins(storage), twins(storage, buffers=True)
        plain, managed = zip(*pairs, strict=True)
        for _ in range(2):
            accumulate(plain), accumulate(managed)
            for pair in pairs:
                assert_same(*pair)
            with pytest.raises(IndexError, match="out of range"):
                accumulate(managed, 100 * rank)

    both(check)


@pytest.mark.parametrize("optimizer", [pmt.optim.SGD, torch.optim.SGD])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_step_with_one_ranks_gradient_is_refused(both, optimizer, sparse):
    def check(rank, storage):
        table = pmt.Embedding(30, 4, sparse=sparse, storage=storage)
        before = dense(table.weight)
        (table(torch.tensor([3])) * (rank + 1)).sum().backward()
        with pytest.raises(pmt.Error, match=r"DistributedDataParallel|different tables or values"):
            optimizer(table.parameters(), lr=0.1).step()
        assert torch.equal(dense(table.weight), before)

    both(check)


@pytest.mark.parametrize(
    "use",
    [lambda w: torch.ones(4) @ w.T, lambda w: w[:6], lambda w: w],
    ids=["x @ w.T", "w[:6]", "w"],
)
def test_so_is_one_that_came_from_no_lookup(both, use):
    def check(rank, storage):
        weight = pmt.Embedding(30, 4, storage=storage).weight
        (use(weight).sum() * (rank + 1)).backward()
        with pytest.raises(pmt.Error, match="DistributedDataParallel"):
            torch.optim.SGD([weight], lr=0.1).step()

    both(check)


def test_gradients_are_averaged_although_the_output_hides_the_loss(both):
    def check(rank, storage):
        models = twins(storage)
        for model in models:
            model.module.register_forward_hook(lambda _, args, loss: SimpleNamespace(loss=loss))
            model(ids_for(rank), score=True).loss.backward()
        assert_same(*models)

    both(check)


def test_what_cannot_be_right_is_refused(both):
    def check(rank, storage):
        with pytest.raises(pmt.Error, match="copy of its own"):
            pmt.DistributedDataParallel(pmt.manage(Model()))
        with pytest.raises(pmt.Error, match="max_norm"):
            pmt.DistributedDataParallel(pmt.Embedding(5, 4, max_norm=1.0, storage=storage))
        with pytest.raises(pmt.Error, match=r"trainer 1 wants to make a table of 6 x 4"):
            pmt.table(5 + rank, 4, storage=storage)
        with pytest.raises(pmt.Error, match="write rows"):
            pmt.table(5, 4, storage=storage)[rank] = 1.0
        with pytest.raises(pmt.Error, match="join"):
            twins(storage)[1].join()

    both(check)


def test_once_runs_in_one_trainer_and_tells_all(both):
    def check(rank, storage):
        with pytest.raises(ZeroDivisionError):
            once([storage], lambda: 1 / rank)
        return once([storage], lambda: once([storage], os.getpid))

    first, second = both(check)
    assert first == second


def test_a_communication_hook_that_may_not_average_is_refused(both):
    def check(rank, storage):
        def add_up(state, bucket):
            future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
            return future.then(lambda done: done.value()[0])

        model, half = twins(storage)[1], [dist.new_group([r]) for r in range(2)][rank]
        for state, hook in [
            (None, add_up),
            (None, default_hooks.fp16_compress_wrapper(add_up)),
            (None, wraps(default_hooks.allreduce_hook)(lambda *given: add_up(*given))),
            (None, debugging_hooks.noop_hook),
            (half, default_hooks.allreduce_hook),
        ]:
            with pytest.raises(pmt.Error, match=r"hook .* table 'common\.weight'"):
                model.register_comm_hook(state, hook)
        with pytest.raises(pmt.Error, match="hook"):
            model._register_fused_optim(torch.optim.SGD, 0.1)

        tables = nn.ModuleList([model.module.common, model.module.rare]).requires_grad_(False)
        model.register_comm_hook(None, add_up)
        model(ids_for(rank)).backward()
        tables.requires_grad_(True)
        with pytest.raises(pmt.Error, match="add_up"):
            model(ids_for(rank))

    both(check)


def test_torchs_hooks_that_average_work(both):
    def check(rank, storage):
        for register in [
            lambda m: m.register_comm_hook(None, default_hooks.allreduce_hook),
            lambda m: m.register_comm_hook(dist.group.WORLD, default_hooks.fp16_compress_hook),
            lambda m: m.register_comm_hook(
                None, default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)
            ),
            lambda m: m._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE),
        ]:
            models = twins(storage)
            for model in models:
                register(model)
                model(ids_for(rank)).backward()
            torch.testing.assert_close(
                *([dense(p.grad) for p in m.parameters()] for m in models), rtol=2e-3, atol=2e-3
            )

    both(check)


def test_nothing_from_another_trainer_is_unpickled(both, tmp_path):
    def check(rank, _):
        from torch.distributed.fsdp import fully_shard

        class Refusal(LookupError):
            def __init__(self, *, code):
                super().__init__(f"refused with {code}")
                self.code = code

        def refuse(module, args):
            if rank == 1:
                raise Refusal(code=7)

        unpickle = mock.patch.object(
            dist.distributed_c10d, "_tensor_to_object", side_effect=AssertionError("unpickled")
        )
        with unpickle, pmt.Sharded(1, pmt.Host(lazy=True)) as storage:
            model = twins(storage)[1]
            model.module.tied = model.module.head
            optimizer = pmt.optim.Adagrad(model.parameters(), lr=0.1)
            extra = {"step": 1, (2, 3): [torch.arange(3), float("inf")]}
            for name, base in [("base", None), ("delta", tmp_path / "base")]:
                model(ids_for(rank)).backward()
                optimizer.step()
                pmt.save(tmp_path / name, model, optimizer, extra=extra, base=base)
            saved = [dense(p).clone() for p in model.parameters()]
            optimizer.step()
            # Only the first rank has to see the files.
            path = tmp_path / ("nowhere" if rank else "delta")
            torch.testing.assert_close(pmt.load(path, model, optimizer), extra)
            torch.testing.assert_close(
                [dense(p) for p in model.parameters()], saved, rtol=0, atol=0
            )
            with pytest.raises(pmt.CheckpointError, match="no checkpoint"):
                pmt.load(tmp_path / "nowhere", model)
            with (
                model.module.register_forward_pre_hook(refuse),
                pytest.raises(Refusal, match="refused with 7") as caught,
            ):
                model(ids_for(rank))
            assert caught.value.code == 7
            with pytest.raises(pmt.CheckpointError, match="something other than a checkpoint"):
                pmt.save(tmp_path, fully_shard(nn.Linear(4, 6)))

    both(check)


def test_a_storage_from_before_the_process_group_is_refused(both):
    def check(rank, _):
        with mock.patch.object(dist, "is_initialized", return_value=False):
            table = pmt.Embedding(5, 4, storage=in_process(1))
        with pytest.raises(pmt.Error, match=r"do not share.*after torch\.distributed is init"):
            pmt.DistributedDataParallel(table)

    both(check)


@pytest.mark.parametrize(("backend", "whole"), [("inductor", False), ("aot_eager", True)])
def test_a_compiled_model_trains_as_an_eager_one(both, backend, whole):
    def check(rank, storage):
        plain, managed = twins(storage)
        if whole:
            managed.compile(backend=backend)
        else:
            quick = {"cpp.vec_isa_ok": True, "cpp_cache_precompile_headers": False}
            managed.module.compile(backend=backend, fullgraph=True, options=quick)
        optimizers = (
            pmt.optim.SGD(managed.parameters(), 0.1),
            torch.optim.SGD(plain.parameters(), 0.1),
        )
        for step in range(3):
            for model, optimizer in zip((managed, plain), optimizers, strict=True):
                optimizer.zero_grad()
                with model.no_sync():
                    model(ids_for(rank, step + 3)).backward()
                model(ids_for(rank, step)).backward()
                optimizer.step()
            assert_same(plain, managed)

    both(check)
