"""Serving an export from shards, with the results of one process."""

import gc
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import pmt
from pmt.errors import ShardError
from pmt.serving.shards import ranges, share
from tests.ray_fixtures import in_process
from tests.s3_fixtures import put, upload
from tests.serving import test_retrieval
from tests.serving.models import Ranker, assert_refuses_bad_input, batch
from tests.serving.test_deltas import EVERY_ID, export
from tests.serving.test_rollback import BASES, family, written  # noqa: F401


@pytest.fixture(autouse=True)
def long_searches(monkeypatch):
    monkeypatch.setattr(ranges, "_KEYS_AT_ONCE", 4)
    monkeypatch.setattr(ranges, "_MIN_SAMPLE", 1)


def shares_on(storage):
    return [[*worker._held.values()] for worker in storage.session.links.workers]


@pytest.mark.parametrize(
    ("lazy", "mode", "quantize"),
    [(False, "mean", None), (True, "max", "int8"), (False, "sum", "int4")],
)
def test_bags_equal_one_process_s_after_one_round_trip(tmp_path, lazy, mode, quantize):
    model = Ranker(pmt.Host(lazy), mode=mode)
    for weight in model.tables.parameters():
        weight.data[torch.arange(0, 40, 2)] = torch.randn(20, weight.shape[1])
    pmt.export(model, batch(3), tmp_path, quantize=quantize, check=False)
    local = pmt.load_exported(tmp_path)
    for shards in 1, 3, 50:
        served = pmt.load_exported(tmp_path, storage=(storage := in_process(shards)), warm=True)
        for size in (1, 3), (1, 0), (0, 0), (2, 1), (33, 9):
            request, before = batch(*size), storage.traffic()
            assert torch.equal(served(*request), local(*request))
            assert (storage.traffic() - before).waits == 1
        assert_refuses_bad_input(served)
        assert served.version.outputs == local.version.outputs


@pytest.mark.parametrize("shards", [2, 5])
def test_updates_and_rollbacks_leave_pinned_versions_alone(family, shards):  # noqa: F811
    root, expected = family
    served = pmt.load_exported(root / "2", storage=in_process(shards), verify=False)
    pinned = {"2": served.version}
    for name in "3", "1", "sibling", "0", "3", "3", "next", "other", "2":
        served.update(root / name)
        pinned[name] = served.version
        for each, version in pinned.items():
            assert torch.equal(version(EVERY_ID), expected[each])
        ids, local = EVERY_ID.flip(0).repeat(2, 1), pmt.load_exported(root / name)
        assert torch.equal(served.holds("users.weight", ids), local.holds("users.weight", ids))
    for name in "0", "1":
        shutil.rmtree(root / name)
    served.update(root / "sibling")
    assert torch.equal(served(EVERY_ID), expected["sibling"])


def test_shards_free_a_version_with_its_last_holder(family):  # noqa: F811
    root, storage = family[0], in_process(2)
    gc.collect()
    gc.disable()
    try:
        others = len(share._shares)
        served = pmt.load_exported(root / "1", storage=storage)
        pinned = served.version
        for name in "3", "2", "other":
            served.update(root / name)
        assert len(share._shares) == others + 4
        del pinned
        served(EVERY_ID)
        assert len(share._shares) == others + 2
    finally:
        gc.enable()


def test_shards_verify_every_byte_and_the_server_goes_on(family):  # noqa: F811
    root, expected = family
    served = pmt.load_exported(root / "0", storage=in_process(3))
    for path in [*(root / "other").iterdir(), *(root / "next").iterdir()]:
        intact = path.read_bytes()
        for at in {7, len(intact) // 2 | 7, len(intact) - 2} if len(intact) > 8 else ():
            path.write_bytes(intact[:at] + bytes([intact[at] ^ 0x81]) + intact[at + 1 :])
            with pytest.raises(pmt.CheckpointError, match=path.name):
                served.update(root / "next")
        path.write_bytes(intact)
    assert torch.equal(served(EVERY_ID), expected["0"])
    served.update(root / "next")
    assert torch.equal(served(EVERY_ID), expected["next"])


def test_rows_that_came_in_deltas_are_spread_too(tmp_path):
    model = pmt.Embedding(2**40, 4, storage=pmt.Host(lazy=True))
    export(model, tmp_path / "0", check=False)
    model.weight.data[torch.arange(400)] = torch.randn(400, 4)
    export(model, tmp_path / "1", base=tmp_path / "0", check=False)
    served = pmt.load_exported(tmp_path / "1", storage=(storage := in_process(4)))
    assert torch.equal(served(torch.arange(500)), model(torch.arange(500)))
    for (own,) in shares_on(storage):
        assert len(own._chain.banks["rows0.bin"].overlay.keys.values) == 101


def test_each_byte_of_the_rows_is_downloaded_once(s3, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_KEYS_AT_ONCE", 512)
    lazy = pmt.Embedding(2**40, 64, storage=pmt.Host(lazy=True))
    model = nn.Sequential(pmt.Embedding(5000, 64)), lazy
    lazy.weight.data[torch.arange(5000) * 7] = torch.randn(5000, 64)
    sizes = []

    def count(method, path, forward):
        reply = forward()
        sizes.extend([len(reply[2])] if method == "GET" and "rows0.bin" in path else [])
        return reply

    for number, each in enumerate(model):
        export(each, f"{s3}/{number}", check=False)
        proxy.intercept, storage = count, in_process(4, pmt.Disk(tmp_path / "scratch"))
        sizes.clear()
        served = pmt.load_exported(f"{s3}/{number}", storage=storage)
        assert len(sizes) == 4 and max(sizes) <= 1252 * 256
        assert torch.equal(served(torch.arange(5000)), each(torch.arange(5000)))
    assert os.listdir(tmp_path / "scratch") == []


def test_damage_in_a_bucket_is_found_even_without_verify(s3, family):  # noqa: F811
    upload(family[0] / "0", s3)
    put(s3, "rows0.bin", (family[0] / "0/rows0.bin").read_bytes()[::-1])
    with pytest.raises(pmt.CheckpointError, match=r"rows0\.bin is damaged"):
        pmt.load_exported(s3, storage=in_process(2), verify=False)


@pytest.mark.parametrize(("lazy", "quantize"), [(False, None), (True, "int8")])
def test_a_search_takes_one_round_trip(tmp_path, lazy, quantize):
    model = test_retrieval.Towers(pmt.Host(lazy), 2**40 if lazy else 200)
    pmt.export(model, model.request(), tmp_path / "0", quantize=quantize, check=False)
    model.items.weight.data[model.ids[::7]] = torch.randn(22, test_retrieval.DIM)
    pmt.export(model, model.request(), tmp_path / "1", quantize=quantize, base=tmp_path / "0")
    for shards in 2, 7:
        served = pmt.load_exported(tmp_path / "0", storage=(storage := in_process(shards)))
        for name in "1", "0":
            served.update(tmp_path / name)
            local = pmt.load_exported(tmp_path / name)
            for size in (1, 1), (7, 9), (2, 0), (0, 2):
                request, before = model.request(*size), storage.traffic()
                torch.testing.assert_close(served(*request), local(*request), rtol=0, atol=0)
                assert (storage.traffic() - before).waits == 2  # the queries are a lookup too
        with pytest.raises(IndexError, match="to exclude is out of range"):
            served(torch.tensor([1]), torch.tensor([[2**41]]))


def test_requests_that_wait_share_the_next_round_trip(family, monkeypatch):  # noqa: F811
    root, expected = family
    served = pmt.load_exported(root / "1", storage=(storage := in_process(2)))
    trips, before = served.version._rows._trips, storage.traffic()

    def wait(shards):
        while len(trips._waiting) < 6 and (storage.traffic() - before).waits == 1:
            threading.Event().wait(0.001)

    monkeypatch.setattr(storage.session.links, "wait", wait)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(served, EVERY_ID.split(10)))
    torch.testing.assert_close(torch.cat(results), expected["1"])
    assert (storage.traffic() - before).waits <= 2


def test_what_shards_cannot_serve_is_refused(family):  # noqa: F811
    here = Path(__file__).parent
    with pytest.raises(TypeError, match=r"must be a pmt\.Sharded"):
        pmt.load_exported(family[0] / "0", storage=pmt.Host())
    with pytest.raises(pmt.CheckpointError, match="only a standalone program"):
        pmt.load_exported(here / "version_1", storage=in_process(2))
    with in_process(2) as storage:
        served = pmt.load_exported(family[0] / "0", storage=storage)
        with pytest.raises(pmt.CheckpointError, match="only a standalone program"):
            served.update(here / "version_1")
    with pytest.raises(ShardError, match="has been closed"):
        served(EVERY_ID)


def test_format_2_is_served():
    delta = Path(__file__).parent / "version_2/delta"
    served, local = pmt.load_exported(delta, storage=in_process(3)), pmt.load_exported(delta)
    specs = local.version.inputs
    flat = {x.name: torch.arange(6).view(-1, *[1] * (len(x.shape) - 1)) for x in specs}
    torch.testing.assert_close(served.version.run(flat), local.version.run(flat), rtol=0, atol=0)


@pytest.mark.slow
def test_on_ray_no_reply_is_mixed_and_an_update_replaces_a_lost_shard(family):  # noqa: F811
    (root, expected), done = family, threading.Event()

    def client():
        seen = set()
        while not done.is_set():
            version = served.version
            assert torch.equal(version(EVERY_ID), expected[version.extra])
            seen.add(version.extra)
        return seen

    with pmt.Sharded(2) as storage, ThreadPoolExecutor(3) as pool:
        served = pmt.load_exported(root / "0", storage=storage)
        clients = [pool.submit(client) for _ in range(3)]
        try:
            for name in [*BASES, "3", "1", "2"]:
                served.update(root / name)
        finally:
            done.set()
        assert all(len(each.result()) > 1 for each in clients)

        pinned = served.version
        os.kill(storage.peers[1](os.getpid), signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(ShardError, match=r"shard 1 .* is lost.*until update\(\)"):
                served(EVERY_ID)
        served.update(root / "2")
        assert torch.equal(served(EVERY_ID), expected["2"])
        with pytest.raises(ShardError, match="is lost"):
            pinned(EVERY_ID)


def test_a_bad_id_is_named_with_its_own_table(tmp_path):
    class Two(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.large, self.small = pmt.Embedding(100, 4), pmt.Embedding(10, 4)

        def forward(self, a, b):
            return self.large(a) + self.small(b)

    ids = torch.tensor([1, 2])
    pmt.export(Two(), (ids, ids.clone()), tmp_path / "export", check=False)
    for storage in None, in_process(2):
        served = pmt.load_exported(tmp_path / "export", storage=storage)
        with pytest.raises(IndexError, match=r"id 10 is out of range for table 'small\.weight'"):
            served(torch.tensor([50, 99]), torch.tensor([9, 10]))
