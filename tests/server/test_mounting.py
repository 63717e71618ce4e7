"""The app works inside a user's own, which passes it no lifespan events."""

import doctest
import gc
import shutil
import threading

import pytest
import torch
from fastapi import FastAPI
from starlette.applications import Starlette

import pmt
from pmt.server import create_app
from tests.server.harness import INFER, Client, running, scores


@pytest.mark.parametrize("outer", [Starlette, FastAPI])
def test_two_mounted_apps_serve_and_follow(outer, chain, tmp_path):
    folder, site = shutil.copytree(chain.folder, tmp_path / "exports"), outer()
    with create_app(folder, poll=0.01) as first, create_app(chain.folder, name="b") as second:
        site.mount("/a", first)
        site.mount("/b", second)
        with running(site, "/a") as client:
            torch.testing.assert_close(scores(client.infer()), chain.results["10"]["score"])
            shutil.rmtree(folder / "10")
            torch.testing.assert_close(scores(client.wait_for("9")), chain.results["9"]["score"])
            assert client.ask(INFER, {})[0] == 400
            assert client.ask("/v2/models/b") == (404, {"error": "the model is 'model', not 'b'"})
            other = Client(client.port, "/b")
            assert other.ask("/v2/models/b")[1]["versions"] == ["10"]
            assert client.metric("pmt_requests_total") > other.metric("pmt_requests_total") == 0


def test_the_thread_ends_when_the_app_is_closed_or_dropped(chain):
    before = set(threading.enumerate())
    closed, dropped = create_app(chain.folder), create_app(chain.folder)
    threads = [each for each in set(threading.enumerate()) - before if "follower" in each.name]
    closed.close()
    del dropped
    gc.collect()
    assert [thread.is_alive() for thread in threads] == [False, False]


def test_the_example_in_the_docstring_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = doctest.DocTestFinder().find(create_app, globs={"torch": torch, "pmt": pmt})
    assert doctest.DocTestRunner().run(example) == (0, 4)
