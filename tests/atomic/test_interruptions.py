"""Wherever a step or a load is stopped, it leaves the old state, the new one, or a refusal."""

import collections
import itertools
import os
import random
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn

import pmt
from tests.ray_fixtures import in_process

TABLES, ROWS = 20, 12
STORAGES = {
    "host": lambda request: pmt.Host(),
    "lazy-disk": lambda request: pmt.Disk(request.getfixturevalue("tmp_path") / "rows", True, 300),
    "sharded": lambda request: in_process(2, pmt.Host(lazy=True)),
    "ray": lambda request: request.getfixturevalue("ray_shards")(2),
}


class Run:
    """Tables and a layer in two parameter groups, with checkpoints from before and after a step."""

    def __init__(self, storage, folder, tables=TABLES):
        shapes = {f"t{number}": (ROWS, 4) for number in range(tables)}
        collection = pmt.EmbeddingBagCollection(shapes, storage=storage)
        self.model = nn.ModuleList([collection, nn.Linear(4 * tables, 1)])
        parameters, self.folder = list(self.model.parameters()), folder
        groups = [{"params": parameters[::2], "lr": 0.2}, {"params": parameters[1::2]}]
        self.optimizer = pmt.optim.Adagrad(groups, lr=0.1)
        self.bags, self.states = (
            (torch.randint(ROWS, (3 * tables,)), torch.arange(3 * tables + 1)),
            {},
        )
        for name in ("old", "new"):
            self.backward()
            self.optimizer.step()
            pmt.save(folder / name, self.model, self.optimizer)
            self.states[name] = self.state()

    def backward(self):
        self.optimizer.zero_grad()
        self.model[1](self.model[0](*self.bags)).square().sum().backward()

    def load(self, name):
        pmt.load(self.folder / name, self.model, self.optimizer)

    def state(self):
        states = [(p, self.optimizer.state[p]) for p in self.model.parameters()]
        return [(p[:].tolist(), own["sum"][:].tolist(), own["step"]) for p, own in states]

    def outcome(self):
        try:
            self.model[0](*self.bags)
        except pmt.Error as error:
            assert "pmt.load" in str(error)
            for use in (self.state, lambda: pmt.save(self.folder / "refused", self.model)):
                with pytest.raises(pmt.Error, match=r"pmt\.load"):
                    use()
            return "refused"
        state = self.state()
        return next((name for name in self.states if self.states[name] == state), "mixed")


def interrupted(action, point, interrupt):
    """Interrupt at the nth place where Python looks for signals. Give how many there were."""
    places, reached = itertools.count(), []

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(places) == point:
            reached.append(point)
            interrupt()

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        assert reached
    except pmt.CheckpointError:  # safetensors turns an exception into one of its own
        assert reached and interrupt is exception
    finally:
        sys.setprofile(None)
        assert torch.is_grad_enabled() or interrupt is exception
        torch.set_grad_enabled(True)  # torch's own `no_grad` does not withstand an exception
    return next(places)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def exception():
    """Like one from the user's own signal handler, which nothing holds back."""
    raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("what", ["step", "load"])
@pytest.mark.parametrize(
    ("storage", "interrupt"),
    [*itertools.product(["host", "lazy-disk", "sharded"], [ctrl_c, exception]), ("ray", ctrl_c)],
)
@pytest.mark.slow
def test_no_interruption_leaves_a_mixture(request, tmp_path, storage, interrupt, what):
    run = Run(STORAGES[storage](request), tmp_path, TABLES if storage == "host" else 3)
    action = run.optimizer.step if what == "step" else lambda: run.load("new")

    def attempt(point):
        run.load("old")
        run.backward()
        places = interrupted(action, point, interrupt)
        return run.outcome(), places

    outcome, places = attempt(-1)
    assert outcome == "new"
    points = random.Random(0).sample(range(places), 30)
    outcomes = collections.Counter(attempt(point)[0] for point in [20, *points])
    assert outcomes["old"] and not outcomes["mixed"]
    assert outcomes["new"] if interrupt is ctrl_c else outcomes["refused"]
    assert interrupt is exception or not outcomes["refused"]
    run.load("new")
    assert run.outcome() == "new"


@pytest.mark.parametrize(("presses", "expected"), [(1, "new"), (2, "refused")])
def test_ctrl_c_waits_for_a_step_unless_it_is_pressed_again(tmp_path, presses, expected):
    run, handler = Run(pmt.Host(), tmp_path), signal.getsignal(signal.SIGINT)
    run.load("old")
    run.backward()
    step_plain, remaining = run.optimizer._step_plain, iter(range(presses))
    run.optimizer._step_plain = lambda *args: ([ctrl_c() for _ in remaining], step_plain(*args))
    with pytest.raises(KeyboardInterrupt):
        run.optimizer.step()
    assert run.outcome() == expected and signal.getsignal(signal.SIGINT) is handler


def test_a_handler_of_sigterm_sees_a_whole_step(tmp_path):
    run, seen = Run(pmt.Host(), tmp_path), []
    run.load("old")
    run.backward()
    step_plain = run.optimizer._step_plain
    run.optimizer._step_plain = lambda *a: (signal.raise_signal(signal.SIGTERM), step_plain(*a))
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(run.outcome()))
    try:
        run.optimizer.step()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == ["new"]


def test_an_inconsistent_optimizer_stays_refused_when_only_the_model_is_loaded(tmp_path):
    run = Run(pmt.Host(), tmp_path)
    run.backward()
    run.optimizer._step_plain = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run.optimizer.step()
    pmt.load(tmp_path / "old", run.model)
    run.backward()
    with pytest.raises(pmt.Error, match="stopped halfway by ZeroDivisionError"):
        run.optimizer.step()


@pytest.mark.alone
def test_every_ctrl_c_in_a_loop_of_lookups_raises():
    bag, ids = pmt.EmbeddingBag(10**5, 16).requires_grad_(False), torch.randint(10**5, (999, 40))
    expected, delays = bag(ids), random.Random(0)
    for _ in range(100):
        timer = threading.Timer(delays.uniform(0, 0.004), os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            deadline = time.monotonic() + 5
            while time.monotonic() < deadline:
                bag(ids)
        timer.join()
    assert torch.equal(bag(ids), expected)
