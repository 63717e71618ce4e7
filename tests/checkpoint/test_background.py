"""A save holds one instant's state, from any thread and while training goes on."""

import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pmt
from pmt import capture, progress
from pmt.checkpoint import describe, is_checkpoint
from pmt.files import Directory
from pmt.optim import steps
from pmt.store.local import snapshots
from pmt.store.local.index import Index
from pmt.tensor import table_of
from tests.atomic.test_processes import forked
from tests.background import held_up, while_repeating
from tests.checkpoint.models import STORAGES, Model, assert_same, row_wise, snapshot, train, trained
from tests.helpers import dense, run_python
from tests.ray_fixtures import InProcessPeer, in_process
from tests.sharded import test_round_trips as round_trips


def loaded(path, make=row_wise):
    extra = pmt.load(path, model := Model(), optimizer := make(model))
    return state_of(model, optimizer), extra


def state_of(model, optimizer):
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    found = {name: x for each in optimizers for name, x in snapshot(model, each).items()}
    return {name: x for name, x in found.items() if not name.endswith("last_step")}


def test_the_files_hold_the_state_at_the_call(storage, tmp_path):
    model, optimizer = trained(storage, steps=1)
    before, extra = state_of(model, optimizer), {"seen": [1], "tensor": torch.ones(2)}
    with held_up():
        future = pmt.save(tmp_path / "saved", model, optimizer, extra=extra, wait=False)
        train(model, optimizer, [1])
        model.user.weight.data.mul_(2)
        extra["seen"].append(2), extra["tensor"].zero_()
        assert not future.done() and not future.cancel() and not is_checkpoint(tmp_path / "saved")
    state, extra = loaded(tmp_path / "saved")  # which waits
    assert future.result(0) is None and not snapshots.active
    assert_same(state, before)
    assert extra["seen"] == [1] and extra["tensor"].all()


def test_writes_commit_in_the_order_of_their_calls(tmp_path):
    model, order = Model(), []
    with held_up():
        for number in range(3):
            future = pmt.save(tmp_path, model, extra=number, wait=False)
            future.add_done_callback(lambda done, number=number: order.append(number))
    pmt.save(tmp_path, model, extra="last")
    assert pmt.load(tmp_path, model) == "last" and order[:2] == [0, 1]


def test_closing_the_storage_waits(tmp_path):
    with in_process(2) as storage:
        future = pmt.save(tmp_path, Model(storage), wait=False)
    assert future.result(0) is None


def two_optimizers(model):
    tables = torch.optim.SparseAdam([model.user.weight, model.item.weight], 0.1)
    return [tables, torch.optim.Adam(model.top.parameters(), 0.1)]


@pytest.mark.parametrize("make", [row_wise, two_optimizers])
@pytest.mark.parametrize("storage", ["host", "2 lazy by row"])
def test_a_save_in_another_thread_holds_one_steps_state(tmp_path, small_blocks, storage, make):
    model, states, extra = Model(STORAGES[storage]()), [], {}
    optimizer = make(model)

    def step(number):
        train(model, optimizer, [number])
        states.append(state_of(model, optimizer))
        extra["step"] = number

    def save():
        for number in range(3):
            pmt.save(tmp_path / str(number), model, optimizer, extra=extra)

    while_repeating(step, save)
    for number in range(3):
        state, extra = loaded(tmp_path / str(number), make)
        assert_same(state, states[extra["step"]])


def assert_saved_between_iterations(path, model, optimizers):
    """Each iteration takes 1 from the first row of every table in a list."""

    def step(number):
        model.zero_grad()
        sum(table(torch.tensor([0])) for table in model).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            time.sleep(0.0002)

    for table in model:
        table.weight.data.zero_()
    while_repeating(step, lambda: [pmt.save(path / str(n), model) for n in range(4)])
    for number in range(4):
        pmt.load(path / str(number), model)
        assert len({table.weight[0, 0].item() for table in model}) == 1


def test_a_save_in_another_thread_waits_for_any_number_of_optimizers(tmp_path):
    model = nn.ModuleList(pmt.Embedding(1, 4) for _ in range(40))
    optimizers = [pmt.optim.SGD(table.parameters(), 1.0) for table in model]
    assert_saved_between_iterations(tmp_path, model, optimizers)


def test_a_lookup_within_a_step_is_not_the_end_of_an_iteration(tmp_path):
    class ByRows(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight[:1] = weight.index_select(0, torch.tensor([0])) - 1

    model = nn.ModuleList(pmt.Embedding(1, 4) for _ in range(3))
    optimizers = [pmt.optim.SGD(model[0].parameters(), 1.0), ByRows(model[1:].parameters(), {})]
    assert_saved_between_iterations(tmp_path, model, optimizers)


def test_saves_for_which_the_trainer_waits_do_not_take_ever_longer(tmp_path, monkeypatch):
    slept = []
    clock = SimpleNamespace(monotonic=lambda: 0.25 * len(slept), sleep=slept.append)
    monkeypatch.setattr(steps, "time", clock)
    model, optimizer = trained()
    with ThreadPoolExecutor(1) as other:
        for number in range(4):
            train(model, optimizer, [number])
            other.submit(pmt.save, tmp_path, model).result()
    assert clock.monotonic() == 4


@pytest.mark.parametrize("change", ["add_", "load"])
def test_a_save_in_another_thread_sees_no_change_halfway(tmp_path, small_blocks, change):
    model, copy = (pmt.Embedding(200, 4, storage=pmt.Disk(tmp_path / "rows")) for _ in range(2))
    for number in range(2):
        model.weight.data.fill_(number)
        pmt.save(tmp_path / f"all {number}", model)
    steps = {
        "add_": lambda number: model.weight.data.add_(1),
        "load": lambda number: pmt.load(tmp_path / f"all {number % 2}", model),
    }
    while_repeating(steps[change], lambda: [pmt.save(tmp_path / str(n), model) for n in range(3)])
    for number in range(3):
        pmt.load(tmp_path / str(number), copy)
        assert len(dense(copy.weight).unique()) == 1


def tie(w):
    (plain := torch.empty(0)).data = w
    return plain


def borrow(w):
    (other := pmt.table(5, 4)).data = w[:5]
    return other


ALIASES = {
    "numpy": lambda w: torch.from_numpy(w.numpy()[1:]),
    "DLPack": torch.from_dlpack,
    "a storage": lambda w: torch.empty(0).set_(w.untyped_storage()),
    "a view of its bits": lambda w: w.view(torch.int32),
    "unsafe_chunk": lambda w: w.unsafe_chunk(2)[0],
    "dequantize": torch.dequantize,
    "sparse values": lambda w: torch.sparse_coo_tensor(
        torch.arange(9)[None], w, check_invariants=True
    )._values(),
    "a plain tensor's .data": tie,
    "another table's .data": borrow,
}


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("made", ["before", "after"])
@pytest.mark.parametrize("way", ALIASES)
def test_a_write_through_an_alias_does_not_reach_the_files(tmp_path, monkeypatch, way, made, fits):
    def late(self, ids, read=snapshots.LocalSnapshot.read):
        wrote.wait(1 if fits else 0.02)
        return read(self, ids)

    monkeypatch.setattr(snapshots, "MIN_CAP", 10**6 * fits)
    monkeypatch.setattr(snapshots.LocalSnapshot, "read", late)
    model, wrote = pmt.Embedding(9, 4), threading.Event()
    before = dense(model.weight)
    alias = ALIASES[way](model.weight.data) if made == "before" else None
    pmt.save(tmp_path, model, wait=False)
    (ALIASES[way](model.weight.data) if alias is None else alias).fill_(1)
    wrote.set()
    assert not torch.equal(dense(model.weight), before)
    pmt.load(tmp_path, model)
    assert torch.equal(dense(model.weight), before)


def test_ordinary_use_lends_no_table(tmp_path):
    model = pmt.manage(pmt.unmanage(Model()))
    train(model, optimizer := row_wise(model), range(2))
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "pickle")
    model.load_state_dict(model.float().state_dict())
    assert model.user.weight.detach().numpy().any()
    assert not table_of(model.user.weight).is_lent


def test_plain_tensors_that_are_too_large_to_copy_are_written_first(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "ALWAYS_COPIED", 0)
    monkeypatch.setattr("pmt.store.host.has_ample_memory", lambda size: False)
    assert pmt.save(tmp_path, Model(), wait=False).result(0) is None


def test_a_failure_reaches_the_future_or_else_a_warning(tmp_path):
    (tmp_path / "notes").touch()
    model = Model()
    with pytest.raises(pmt.CheckpointError, match="something other"):
        pmt.save(tmp_path, model, wait=False).result()
    with pytest.warns(RuntimeWarning, match="failed in the background.*something other") as seen:
        unasked = pmt.save(tmp_path, model, wait=False)
        for _ in range(2):  # the first waits for it, and the second finds that it has failed
            pmt.save(tmp_path / "good", model)
    assert len(seen) == 1 and unasked.done() and not snapshots.active


@pytest.mark.slow
def test_a_program_that_ends_first_finishes_its_writes(tmp_path):
    code = f"""
        import atexit, sys, time, pmt
        from pmt import background
        sys.stderr, model = sys.stdout, pmt.Embedding(9, 2, storage=pmt.Sharded(2, by="row"))
        background.start("waiting", lambda: time.sleep(0.5))
        pmt.save("{tmp_path}/first", model, wait=False)
        kept = pmt.save("{tmp_path}", model, wait=False)
        atexit.register(pmt.save, "{tmp_path}/last", model, wait=False)
    """
    assert "failed in the background" in run_python(code)
    assert describe(tmp_path / "first") and describe(tmp_path / "last")


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_child_waits_for_nothing(tmp_path, monkeypatch):
    def in_child():
        signal.alarm(20)
        train(model, optimizer, [3])
        pmt.save(tmp_path / "child", model, wait=False).result()
        future.result()

    monkeypatch.setattr(snapshots, "MIN_CAP", 0)
    model, optimizer = trained(pmt.Host(lazy=True))
    with held_up():
        future = pmt.save(tmp_path / "parent", model, optimizer, wait=False)
        assert "forked" in forked(in_child)()
    assert future.result() is None and is_checkpoint(tmp_path / "child")


def test_a_save_in_the_middle_of_a_step_is_refused_and_one_in_its_hooks_is_not(tmp_path):
    class Interrupted(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure):
            with torch.enable_grad():
                closure()
            with pytest.raises(pmt.Error, match="middle of a step"):
                save()

    def save(*_):
        saves.append(pmt.save(tmp_path, model))

    model, saves = Model(), []
    optimizer = Interrupted(model.parameters(), {})
    optimizer.register_step_pre_hook(save), optimizer.register_step_post_hook(save)
    optimizer.step(save)
    assert len(saves) == 3


@pytest.mark.parametrize("method", ["ids", "find", "_grow"])
def test_a_signals_handler_can_save_while_a_lazy_table_is_read(tmp_path, monkeypatch, method):
    def signalled(*arguments):
        if threading.current_thread() is threading.main_thread():
            monkeypatch.undo()
            signal.raise_signal(signal.SIGTERM)
        return call(*arguments)

    def handler(*_):
        errors.append(pmt.save(tmp_path / "last", model, wait=False).exception(20))

    model, errors = pmt.Embedding(10**6, 4, storage=pmt.Host(lazy=True)), []
    model.weight.data[3], call = 1, getattr(Index, method)
    earlier = signal.signal(signal.SIGTERM, handler)
    try:
        monkeypatch.setattr(Index, method, signalled)
        if method == "_grow":
            table_of(model.weight).hold(torch.arange(10_000))
        else:
            pmt.save(tmp_path / "regular", model)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert errors == [None]


def test_ctrl_c_while_snapshots_are_taken_leaves_none_open(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "free_memory", lambda: signal.raise_signal(signal.SIGINT) or 0)
    with pytest.raises(KeyboardInterrupt):
        pmt.save(tmp_path, Model())
    assert not snapshots.active


def test_a_step_that_has_raised_holds_up_no_other_threads_save(tmp_path):
    model = Model()
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(model.parameters()).step(lambda: 1 / 0)
    saver = threading.Thread(target=pmt.save, args=[tmp_path, model], daemon=True)
    saver.start()
    saver.join(30)
    assert is_checkpoint(tmp_path)


def test_a_step_still_waits_for_the_shards_once(tmp_path):
    model = round_trips.Collection(storage := in_process(2))
    optimizer = pmt.optim.SGD(model.parameters(), 0.1)
    with held_up():
        future = pmt.save(tmp_path, model, optimizer, wait=False)
        assert round_trips.waits_in_a_step(storage, model, optimizer) == 1
    before = storage.traffic()
    future.result()
    assert (storage.traffic() - before).messages == 0


def test_a_dense_delta_on_shards_reads_nothing_of_its_base(tmp_path, monkeypatch):
    model, optimizer = trained(in_process(2))
    pmt.save(tmp_path / "0", model, optimizer)
    for link in 1, 2:
        train(model, optimizer, [link])
        with monkeypatch.context() as patch:
            patch.delattr(Directory, "read_range"), patch.delattr(Directory, "verify")
            pmt.save(tmp_path / str(link), model, optimizer, base=tmp_path / str(link - 1))
        assert describe(tmp_path / str(link)).tables[0].stored_rows <= 4
        assert_same(loaded(tmp_path / str(link))[0], state_of(model, optimizer))
        pmt.load(tmp_path / str(link), model, optimizer)


def test_a_dense_table_whose_journal_does_not_fit_is_compared(tmp_path, monkeypatch):
    monkeypatch.setattr("pmt.store.local.journal._MIN_CAPACITY", 1 << 58)
    model, optimizer = trained(in_process(2))
    pmt.save(tmp_path / "0", model, optimizer)
    train(model, optimizer, [3])
    pmt.save(tmp_path / "1", model, optimizer, base=tmp_path / "0")
    assert_same(loaded(tmp_path / "1")[0], state_of(model, optimizer))


def test_shards_that_do_not_see_the_folder_are_read_by_the_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(Directory, "can_write", lambda self: False)
    model, optimizer = trained(in_process(2, pmt.Host(lazy=True)))
    pmt.save(tmp_path / "0", model, optimizer, wait=False)
    pmt.save(tmp_path / "1", *(other := trained(in_process(3), 5)), base=tmp_path / "0")
    assert_same(loaded(tmp_path / "0")[0], state_of(model, optimizer))
    assert_same(loaded(tmp_path / "1")[0], state_of(*other))


def test_a_shard_that_is_lost_at_any_call_leaves_the_old_or_the_new_checkpoint(tmp_path):
    def call(peer, function, call=InProcessPeer.__call__):
        if peer is storage.peers[1] and next(calls) >= point:
            raise pmt.ShardError("shard 1 is lost")
        return call(peer, function)

    model, outcomes = Model(storage := in_process(2)), []
    for point in range(5):  # noqa: B007
        pmt.save(tmp_path, model, extra="old")
        with pytest.MonkeyPatch.context() as patch:
            calls = itertools.count()
            patch.setattr(InProcessPeer, "__call__", call)
            error = pmt.save(tmp_path, model, extra="new", wait=False).exception()
        outcomes.append((describe(tmp_path).extra, type(error)))
        assert all(each.spec.shard for each in snapshots.active) and len(os.listdir(tmp_path)) == 2
        for each in snapshots.active.copy():
            each.close()
    assert set(outcomes) == {("old", pmt.ShardError), ("new", type(None))}


@pytest.mark.slow
def test_a_killed_shard_fails_the_future_and_a_load_goes_back(tmp_path):
    with pmt.Sharded(2, by="row") as storage:
        model, optimizer = trained(storage)
        pmt.save(tmp_path, model, optimizer, extra="old")
        before, victim = snapshot(model, optimizer), pmt.stats(model.user.weight)[1].pid
        train(model, optimizer, [3])
        with held_up():
            future = pmt.save(tmp_path, model, optimizer, extra="new", wait=False)
            os.kill(victim, signal.SIGKILL)
        with pytest.raises(pmt.ShardError, match="shard 1"):
            future.result(60)
        assert pmt.load(tmp_path, model, optimizer) == "old"
        assert_same(snapshot(model, optimizer), before)


@pytest.mark.slow
@pytest.mark.alone
def test_a_shard_that_has_stalled_during_a_save_is_replaced_by_a_load(tmp_path):
    with pmt.Sharded(1, timeout=2) as storage:
        model = pmt.Embedding(9, 4, storage=storage)
        pmt.save(tmp_path, model, extra="old")
        victim = pmt.stats(model.weight)[0].pid
        with held_up():
            future = pmt.save(tmp_path, model, extra="new", wait=False)
            os.kill(victim, signal.SIGSTOP)
        error = future.exception(60)
        os.kill(victim, signal.SIGCONT)
        assert isinstance(error, pmt.ShardError)
        with pytest.raises(pmt.ShardError, match=r"pmt\.load"):  # its snapshot is still open
            model.weight.full_tensor()
        assert pmt.load(tmp_path, model) == "old"
        pmt.save(tmp_path, model)


def test_a_terminal_sees_how_far_a_long_call_has_come(tmp_path, monkeypatch, capsys):
    def slowly(work, size, advance=progress.advance):
        advance(work, size)
        time.sleep(0.02)

    model = nn.Sequential(pmt.Embedding(9, 2), pmt.Embedding(9, 2, storage=in_process(2)))
    monkeypatch.setattr(progress, "SECONDS", 0.002)
    monkeypatch.setattr(progress, "advance", slowly)
    pmt.save(tmp_path, model)
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    pmt.save(tmp_path, model, wait=False)
    pmt.load(tmp_path, model)
    shown = capsys.readouterr().err
    for work in "saving", "verifying", "loading":
        assert f"pmt: {work} {Path(tmp_path).resolve()}: 100% of" in shown
