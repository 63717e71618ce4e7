"""Delta exports, and a server that follows them."""

import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import pmt
from pmt.cli import main
from pmt.files import directory, location_of
from pmt.files.commit import drafting
from pmt.serving import describe, folder, stored
from pmt.store.local.table import LazyTable
from tests.ray_fixtures import in_process

ROWS = 60
EVERY_ID = torch.arange(ROWS)


class Towers(nn.Module):
    """Two lazy tables in one bank, a dense one that is also used whole, and a layer."""

    def __init__(self, storage=None):
        super().__init__()
        storage = storage or pmt.Host(lazy=True)
        self.users, self.items = (pmt.Embedding(2**40, 5, storage=storage) for _ in range(2))
        self.shops, self.top, self.temperature = nn.Embedding(ROWS, 5), nn.Linear(5, 1), 1.0

    def forward(self, ids):
        rows = [self.users(ids), self.items(ids), self.shops(ids)]
        more = [self.top(sum(rows)) / self.temperature, rows[0] @ self.shops.weight[:2].T]
        return torch.cat([*rows, *more, self.shops.weight.mean(1, keepdim=True)[ids]], 1)

    def learn(self):
        ids, optimizer = torch.randint(ROWS, (12,)), pmt.optim.SGD(self.parameters(), lr=0.05)
        self.top(self.users(ids) + self.items(ids // 2) + self.shops(ids)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        pmt.evict(self, optimizer, ids=torch.randperm(ROWS)[:8])


def export(model, path, **options):
    return pmt.export(model, (EVERY_ID[:3],), path, **options)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """A folder with the exports 0, 1 and 2, of which each is the base of the next."""
    model, root = Towers(), tmp_path_factory.mktemp("chain")
    for link in range(3):
        model.learn()
        export(model, root / str(link), base=root / str(link - 1) if link else None, extra=link)
    return root


@pytest.mark.parametrize(("shards", "quantize"), [(0, None), (3, "int4")])
@pytest.mark.slow
def test_a_chain_equals_a_full_export_and_no_request_sees_a_mixture(
    tmp_path, monkeypatch, shards, quantize
):
    monkeypatch.setattr(stored, "_MAX_BUFFERS", 3)
    model, expected = Towers(in_process(shards, pmt.Host(lazy=True)) if shards else None), []
    for link in range(7):
        model.learn()
        if link == 3:  # a load makes the tables forget the last export, so they are compared
            pmt.save(tmp_path / "checkpoint", model)
            pmt.load(tmp_path / "checkpoint", model)
        if link == 5:
            model.temperature = 2.0
            nn.init.normal_(model.items.weight, std=0.5)
        base = tmp_path / str(link - 1) if link else None
        report = export(model, tmp_path / str(link), quantize=quantize, base=base)
        expected.append(pmt.load_exported(tmp_path / str(link))(EVERY_ID))
        assert (expected[-1] - model(EVERY_ID))[:, :15].abs().max() <= report.max_error + 1e-6
        if link in (2, 3, 6):
            export(model, tmp_path / "full", quantize=quantize)
            assert torch.equal(expected[-1], pmt.load_exported(tmp_path / "full")(EVERY_ID))

    served, seen, done = pmt.load_exported(tmp_path / "0"), set(), threading.Event()

    def client():
        link = 0
        while not done.is_set():
            result = served(EVERY_ID)
            link = next(n for n in range(link, 7) if torch.equal(result, expected[n]))
            seen.add(link)

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            for link in range(7):
                served.update(tmp_path / str(link))
                while link not in seen and not any(each.done() for each in clients):
                    done.wait(0.001)
        finally:
            done.set()
    assert [each.result() for each in clients] == [None] * 3 and seen == set(range(7))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_delta_of_1_percent_is_under_3_percent_of_its_base(tmp_path, monkeypatch, lazy):
    model = nn.Sequential(pmt.Embedding(50_000, 16, storage=pmt.Host(lazy)), nn.Linear(16, 1))
    model[0].weight.data[torch.arange(50_000)] = torch.randn(50_000, 16)
    full = export(model, tmp_path / "0", quantize="int8")
    model[0].weight.data[torch.arange(0, 50_000, 100)] = torch.randn(500, 16)
    monkeypatch.setattr(LazyTable, "written", None)  # its cost must follow the change
    delta = export(model, tmp_path / "1", quantize="int8", base=tmp_path / "0")
    assert delta.bytes < 0.03 * full.bytes
    assert describe(tmp_path / "1").tables[0].stored_rows == 500


def test_tables_that_change_places_are_not_taken_for_unchanged(tmp_path):
    model = Towers()
    model.learn()
    export(model, tmp_path / "0")
    model.users, model.items = model.items, model.users
    export(model, tmp_path / "1", base=tmp_path / "0")
    torch.testing.assert_close(pmt.load_exported(tmp_path / "1")(EVERY_ID), model(EVERY_ID))


def test_an_overlay_keeps_only_what_it_needs():
    def keys(*values):
        return torch.tensor([*values, 2**63 - 1])

    bank = stored.StoredBank.of(torch.tensor([[1.0], [0.0]]), keys(0))
    for day in range(1, 100):
        bank = bank.changed(torch.tensor([[day], [0.0]]), keys(day), keys(day - 1)[:1])
    assert bank.overlay.keys.values.tolist() == keys(0, 99).tolist()
    assert sum(map(len, bank.overlay.buffers)) <= 4
    held, rows = bank.read(torch.tensor([0, 98, 99]).numpy())
    assert held.tolist() == [False, False, True] and rows.view("f4")[2] == 99


def test_a_wrong_or_damaged_update_is_refused_and_the_server_goes_on(chain, tmp_path):
    root = shutil.copytree(chain, tmp_path / "copy")
    served = pmt.load_exported(root / "0", warm=True)
    before = served(EVERY_ID)
    with pytest.raises(pmt.CheckpointError, match="there is no export"):
        served.update(root / "3")
    for path in (root / "1").iterdir():
        intact = path.read_bytes()
        for damaged in (intact[:-4], intact[:-4] + b"\xa5" + intact[-3:]) if intact else ():
            path.write_bytes(damaged)
            with pytest.raises(pmt.CheckpointError, match=path.name):
                served.update(root / "1")
            with pytest.raises(pmt.CheckpointError, match=path.name):
                served.update(root / "2")
        path.write_bytes(intact)
    assert served.extra == 0 and torch.equal(served(EVERY_ID), before)

    shutil.rmtree(root / "0")  # a server needs no base but the one that it has
    for link in 1, 2, 2:
        served.update(root / str(link))
        assert served.extra == link
    with pytest.raises(pmt.CheckpointError, match="holds only what changed since its base"):
        pmt.load_exported(root / "2")
    served.update(chain / "0")
    assert torch.equal(served(EVERY_ID), before)


def test_a_delta_that_could_not_be_served_is_not_written(chain, tmp_path):
    model, base = Towers(), chain / "1"
    with pytest.raises(pmt.CheckpointError, match="would replace the export"):
        export(model, chain / "0", base=base)
    with pytest.raises(pmt.CheckpointError, match="quantize is 'int8', and was None"):
        export(model, tmp_path, base=base, quantize="int8")
    with pytest.raises(ValueError, match="cannot have target='onnx'"):
        export(model, tmp_path, base=base, target="onnx")
    model.shops = nn.Embedding(ROWS + 1, 5)
    with pytest.raises(pmt.CheckpointError, match=r"'shops\.weight' has rows=61, and had 60"):
        export(model, tmp_path, base=base)
    model.more = nn.Embedding(2, 2)
    with pytest.raises(pmt.CheckpointError, match=r"'more\.weight' is new"):
        export(model, tmp_path, base=base)
    assert not os.listdir(tmp_path)


def test_inspect_names_the_base_and_verifies_it(chain, tmp_path, capsys):
    root = shutil.copytree(chain, tmp_path / "copy")
    assert main(["inspect", str(root / "2")]) == 0
    facts = dict(
        line.split("  ", 1) for line in capsys.readouterr().out.split("\n\n")[0].splitlines()
    )
    assert facts["base"].strip() == str(root / "1") and int(facts["removed rows"]) > 0
    (root / "0/rows0.bin").write_bytes((root / "0/rows0.bin").read_bytes()[::-1])
    assert main(["inspect", str(root / "2")]) == 1
    assert "rows0.bin is damaged" in capsys.readouterr().err


def test_format_1_can_be_a_base(tmp_path):
    base = shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "0")
    served, (table,) = pmt.load_exported(base), describe(base).tables
    model = pmt.Embedding(table.rows, table.dim, storage=pmt.Host(lazy=True))
    model.weight.data[4] = 1
    export(model, tmp_path / "1", base=base, quantize=describe(base).details["quantize"])
    ids = torch.tensor([4, *served.extra["ids"]])
    served.update(tmp_path / "1")
    torch.testing.assert_close(served(ids), model(ids))


@pytest.mark.parametrize("atomic", [True, False])
def test_loading_outlasts_a_writer_that_never_rests(chain, tmp_path, monkeypatch, atomic):
    if not atomic:
        monkeypatch.setattr(directory, "_RENAME_EXCHANGE", 1 << 20)  # as if the system lacked it
    sources = [chain / "0", tmp_path / "other"]
    export(Towers(), sources[1])
    expected = [pmt.load_exported(source)(EVERY_ID) for source in sources]
    path, done = shutil.copytree(sources[0], tmp_path / "export"), threading.Event()
    commits, results = [], []

    def write():
        for number, source in enumerate(itertools.cycle(sources)):
            manifest = folder.FORMAT.read_committed(location_of(source))
            with drafting(location_of(path), folder.FORMAT) as draft:
                for name in manifest["files"]:
                    shutil.copy(source / name, draft.data.path)
                draft.commit(manifest | {"mark": str(number)})
            commits.append(number)
            if done.is_set():
                return number

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            while (len(results) < 60 or len(commits) < 12) and not writer.done():
                results.append(pmt.load_exported(path)(EVERY_ID))
        finally:
            done.set()
    assert writer.result() > 10
    assert all(any(torch.equal(result, each) for each in expected) for result in results)
