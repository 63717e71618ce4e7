"""Another process never changes this one's tables, nor trains a copy that it takes for them."""

import os
import threading
from multiprocessing.connection import Pipe

import pytest
import torch
from torch import nn

import pmt
from tests.helpers import dense

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def forked(action):
    """Fork now. Give a function that lets the child act, and returns its result or its error."""
    ours, theirs = Pipe()
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            theirs.recv()
            theirs.send(action())
        except pmt.Error as error:
            theirs.send(str(error))
        finally:
            os._exit(0)
    theirs.close()

    def finish():
        ours.send(None)
        result = ours.recv()
        os.waitpid(child, 0)
        return result

    return finish


def step(w, row):
    w.grad = None
    torch.embedding(w, torch.tensor([row])).sum().backward()
    pmt.optim.SGD([w], lr=1).step()


WRITES = [lambda w, row: w.data[row].fill_(9), step]


def test_a_child_gets_no_plain_view_of_a_disk_table(tmp_path):
    w = pmt.table(4, 4, storage=pmt.Disk(tmp_path))
    assert "forked" in forked(lambda: w.view(torch.int32).fill_(1).tolist())()


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_childs_write_never_reaches_the_parent(tmp_path, on_disk, lazy, write):
    storage = pmt.Disk(tmp_path, lazy) if on_disk else pmt.Host(lazy)
    w = pmt.table(1000, 4, storage=storage).requires_grad_()
    write(w, 0)
    child = forked(lambda: (write(w, 900), w[900].tolist())[1])
    write(w, 7)
    before, result = dense(w), child()
    assert torch.equal(dense(w), before)
    assert "forked" in result if on_disk else result == before[7].tolist()


def test_a_child_reads_a_cached_table_until_the_parent_reuses_its_file(tmp_path):
    w = pmt.from_tensor(torch.ones(20_000, 16), pmt.Disk(tmp_path, lazy=True, cache=5000))
    ids = torch.arange(0, 20_000, 100)
    reads = [lambda: w.sum().item(), lambda: torch.embedding(w, ids).sum().item()]
    assert [forked(read)() for read in reads] == [320_000, 3200]
    children = [forked(read) for read in reads]
    w[torch.arange(20_000)] = 2.0
    assert all("its parent has changed since" in child() for child in children)
    children = [forked(read) for read in reads]
    w.zero_().copy_(torch.full((20_000, 16), 3.0))  # in a new log, which takes the old one's space
    assert all("its parent has changed since" in child() for child in children)


def test_a_child_reads_a_mapped_table_until_the_parent_changes_it(tmp_path):
    w = pmt.from_tensor(torch.ones(10, 1), pmt.Disk(tmp_path))
    reads = [lambda: w[3].tolist(), lambda: torch.embedding(w, torch.tensor(3)).tolist()]
    assert [forked(read)() for read in reads] == [[1], [1]]
    children = [forked(read) for read in reads]
    w[3] = 2.0
    assert all("its parent has changed since" in child() for child in children)


def test_a_child_forked_during_another_threads_step_is_refused():
    model = nn.Sequential(pmt.Embedding(5, 2), nn.Linear(2, 1))
    optimizer, halfway, go_on = (
        pmt.optim.SGD(model.parameters(), lr=1),
        *(threading.Event() for _ in range(2)),
    )
    optimizer._step_plain = lambda *_: (halfway.set(), go_on.wait())
    model(torch.tensor(0)).backward()
    (stepping := threading.Thread(target=optimizer.step)).start()
    halfway.wait()
    child = forked(lambda: model(torch.tensor(0)).item())
    go_on.set()
    stepping.join()
    assert "forked during an optimizer step" in child()
    assert model(torch.tensor(0)).isfinite()


@pytest.mark.parametrize("what", [lambda model: model, nn.Module.state_dict])
def test_a_table_that_cannot_be_shared_is_refused_when_it_is_sent(what):
    model = pmt.manage(nn.ModuleDict({"user": nn.Embedding(5, 2)}), pmt.Host(lazy=True))
    worker = torch.multiprocessing.get_context("spawn").Process(target=id, args=[what(model)])
    with pytest.raises(pmt.Error, match="cannot send table 'user' to another process"):
        worker.start()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_trains_the_rows_of_a_dense_table_in_memory(method):
    w = pmt.table(5, 2).requires_grad_()
    step(w, 0)  # so that the kernels have seen where the rows were
    if method == "fork":
        w.share_memory_()
    worker = torch.multiprocessing.get_context(method).Process(target=step, args=[w, 3])
    worker.start()
    worker.join()
    step(w, 1)
    assert dense(w)[:, 0].tolist() == [-1, -1, 0, -1, 0]
