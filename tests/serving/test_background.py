"""An export holds one instant's model while training goes on, and shards write its rows."""

import copy
import threading
import time

import pytest
import torch
from torch import nn

import pmt
from pmt import pauses
from pmt.exporter import assembly
from pmt.files import Directory
from pmt.serving import describe
from tests.background import held_up, while_repeating
from tests.helpers import dense
from tests.ray_fixtures import in_process

ROWS = 300
IDS, EVERY_ID = torch.tensor([3, 1, 4]), torch.arange(ROWS)


class Model(nn.Module):
    def __init__(self, storage=None, second=None):
        super().__init__()
        self.first = pmt.Embedding(ROWS, 4, storage=storage)
        self.second = pmt.Embedding(ROWS, 4, storage=second or storage)
        self.top = nn.Sequential(nn.Dropout(), nn.Linear(4, 2))

    def forward(self, ids):
        return self.top(self.first(ids) + self.second(ids))

    def results(self):
        return self.top[1](dense(self.first.weight) + dense(self.second.weight)).detach()

    def learn(self, optimizer):
        optimizer.zero_grad()
        self(torch.randint(ROWS, (50,))).square().mean().backward()
        optimizer.step()


def test_the_check_compares_with_the_model_at_the_call(tmp_path):
    class Magnifying(Model):
        def forward(self, ids):  # its rounding errors are large enough to need noisy runs
            return (super().forward(ids[:, None].expand(-1, 7)).mean(1) - self.known) * 1e5

    model = Magnifying(pmt.Host(lazy=True))
    model.known = model.results()[3]
    optimizer, before = torch.optim.Adam(model.parameters(), 0.1), copy.deepcopy(model).eval()
    with held_up():
        future = pmt.export(model, (ids := IDS.clone(),), tmp_path, wait=False)
        model.learn(optimizer), ids.zero_()
        generator = torch.get_rng_state()
    assert future.result().requests > 4 and torch.equal(torch.get_rng_state(), generator)
    assert pmt.check_export(before, tmp_path, [(EVERY_ID,)]).requests


def test_a_failed_check_reaches_the_future(tmp_path):
    model = Model()
    model.top.register_forward_hook(lambda _, args, rows: rows + torch.compiler.is_exporting())
    error = pmt.export(model, (IDS,), tmp_path, wait=False).exception()
    assert "differs from the model" in str(error) and not pmt.serving.is_export(tmp_path)


def test_an_export_in_another_thread_holds_one_step_and_does_not_disturb_training(tmp_path):
    def training():
        torch.manual_seed(0)
        model, results = Model(pmt.Host(lazy=True)), []
        optimizer = pmt.optim.Adagrad(model.parameters(), 0.1)

        def step(number):
            model.learn(optimizer)
            pmt.evict(model, optimizer, keep=60)
            results.append(model.results())

        return model, step, results

    model, step, results = training()
    while_repeating(step, lambda: pmt.export(model, (IDS,), tmp_path))
    served = pmt.load_exported(tmp_path)(EVERY_ID)
    assert sum(torch.allclose(served, each, atol=1e-6) for each in results) == 1
    _, step, undisturbed = training()
    for number in range(len(results)):
        step(number)
    assert torch.equal(undisturbed[-1], results[-1])


def test_the_check_leaves_the_generator_to_other_threads(tmp_path):
    def draw_elsewhere(module, args):
        other = threading.Thread(target=lambda: drawn.append(torch.rand((), dtype=torch.double)))
        other.start(), other.join()

    model, drawn = Model(), []
    model.top.register_forward_pre_hook(draw_elsewhere)
    pmt.export(model, (IDS,), tmp_path)
    assert len(torch.stack(drawn).unique()) == len(drawn) > 4


def exporting_before_a_step(model, optimizer, path, **options):
    """Start an export in another thread, and take the step that it waits for."""
    model.learn(optimizer)
    other = threading.Thread(target=pmt.export, args=(model, (IDS,), path), kwargs=options)
    other.daemon = True
    other.start()
    while other.is_alive() and not pauses.pending:
        time.sleep(0.001)
    optimizer.step()
    return other


def test_extra_is_from_the_same_instant_as_the_rows(tmp_path):
    model, progress = Model(), {"steps": 1}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    other = exporting_before_a_step(model, optimizer, tmp_path, extra=progress, check=False)
    progress["steps"] = 2
    model(IDS), other.join()
    assert describe(tmp_path).extra == {"steps": 2}


@pytest.mark.parametrize("checks", [False, True])
def test_the_training_thread_may_export_or_check_while_another_exports(tmp_path, checks):
    def train():
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        other = exporting_before_a_step(model, optimizer, tmp_path / "other", check=False)
        if checks:
            reports.append(pmt.check_export(model, tmp_path / "own", [(IDS,)]))
        else:
            reports.append(pmt.export(model, (IDS,), tmp_path / "own"))
        other.join()

    model, reports = Model(), []
    if checks:
        pmt.export(model, (IDS,), tmp_path / "own", check=False)
    (trainer := threading.Thread(target=train, daemon=True)).start()
    trainer.join(120)
    assert reports and pmt.serving.is_export(tmp_path / "other")


def test_the_callers_autocast_plays_no_part(tmp_path):
    with torch.autocast("cpu"):
        future = pmt.export(Model(), (IDS,), tmp_path, wait=False)
    assert future.result().max_difference < 1e-6


def test_both_programs_hold_the_same_buffers_while_another_thread_writes_them(tmp_path):
    model = nn.Sequential(pmt.Embedding(ROWS, 4), nn.BatchNorm1d(4))
    while_repeating(  # which takes no step, and so is never stopped
        lambda _: (model(torch.randint(ROWS, (9,))), time.sleep(0.001)),
        lambda: pmt.export(model, (IDS,), tmp_path),
    )
    standalone = torch.export.load(tmp_path / "model.pt2").module()
    expected = standalone(EVERY_ID, dense(model[0].weight))
    torch.testing.assert_close(pmt.load_exported(tmp_path)(EVERY_ID), expected)


def test_a_model_that_writes_a_buffer_is_exported_in_inference_mode(tmp_path):
    model = Model()
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_hook(lambda own, args, rows: rows * own.calls.add_(1))
    with torch.inference_mode():
        future = pmt.export(model, (IDS,), tmp_path, wait=False)
    assert future.result().requests > 4 and model.calls == 0


def arrays(path):
    return {file.name: file.read_bytes() for file in path.glob("*.bin")}


@pytest.mark.parametrize(
    ("lazy", "quantize", "blind"),
    [(False, "int8", False), (True, None, False), (True, "int4", True)],
)
def test_shards_write_the_files_of_one_process(tmp_path, monkeypatch, lazy, quantize, blind):
    monkeypatch.setattr("pmt.store.blocks.BLOCK_ELEMENTS", 64)
    monkeypatch.setattr(assembly, "PIECES_IN_STRIPE", 2)
    if blind:
        monkeypatch.setattr(assembly.ArrayFile, "_can_write", lambda *_: False)
        monkeypatch.setattr(Directory, "can_read", lambda *_: False)
    for name, storage in ("one", pmt.Host(lazy)), ("shards", in_process(3, pmt.Host(lazy))):
        torch.manual_seed(0)
        model, folder = Model(storage, pmt.Host(lazy)), tmp_path / name
        model.first.weight.data[::2] = torch.randn(ROWS // 2, 4)
        options = {"quantize": quantize, "check": False}
        pmt.export(model, (IDS,), folder / "0", **options)
        model.first.weight.data[::7] = torch.randn(43, 4)
        if lazy:
            pmt.evict(model, ids=[2, 4, 298])
        model = copy.deepcopy(model)  # which has no journal, and so is compared
        pmt.export(model, (IDS,), folder / "1", base=folder / "0", **options)
    for link in "01":
        assert arrays(tmp_path / "shards" / link) == arrays(tmp_path / "one" / link)
        assert (
            describe(tmp_path / "shards" / link).tables == describe(tmp_path / "one" / link).tables
        )


def test_a_file_system_that_loses_a_shards_stripe_is_noticed(tmp_path, monkeypatch):
    def write_at(folder, name, start, blocks, write=Directory.write_at):
        (folder.path / name).write_bytes(bytes(folder.size(name)))
        return write(folder, name, start, blocks)

    monkeypatch.setattr(Directory, "write_at", write_at)
    with pytest.raises(pmt.CheckpointError, match="has lost rows"):
        pmt.export(Model(in_process(2)), (IDS,), tmp_path, check=False)


def test_ray_shards_exchange_their_rows_without_the_trainer(ray_shards, tmp_path):
    model = pmt.Embedding(300_000, 32, storage=(storage := ray_shards(2)))
    expected, before = dense(model.weight), storage.traffic()
    with held_up():
        future = pmt.export(model, (IDS,), tmp_path, wait=False)
        model.weight.data[:100] = 1.0
    future.result()
    traffic = storage.traffic() - before
    assert traffic.bytes_received < model.weight.nbytes / 100
    assert torch.equal(pmt.load_exported(tmp_path)(torch.arange(300_000)), expected)
