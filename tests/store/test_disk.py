import gc
import os
import signal
import subprocess
import sys

import pytest
import torch

import pmt
from pmt.tensor import table_of

MADV_PAGEOUT = 21
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


def mapped_bytes(folder):
    """The size of the files in a folder that this process has mapped."""
    spans = [line.split()[0] for line in open("/proc/self/maps") if str(folder) in line]  # noqa: SIM115
    return sum(int(span.split("-")[1], 16) - int(span.split("-")[0], 16) for span in spans)


@linux_only
def test_rows_and_optimizer_state_are_in_files_until_they_are_dropped(tmp_path):
    bag = pmt.EmbeddingBag(10_000, 16, storage=pmt.Disk(tmp_path))
    optimizer = pmt.optim.Adagrad(bag.parameters(), lr=0.1)
    bag(torch.tensor([[1]])).sum().backward()
    optimizer.step()
    assert mapped_bytes(tmp_path) >= 2 * 10_000 * 16 * 4
    del bag, optimizer
    gc.collect()
    assert mapped_bytes(tmp_path) == 0


def test_a_crashed_program_leaves_a_shared_folder_as_it_was(tmp_path):
    (tmp_path / "notes").write_text("mine")
    ours = pmt.table(100, 4, storage=pmt.Disk(tmp_path)).fill_(1)
    program = (
        f"import os, pmt; w = pmt.table(100, 4, storage=pmt.Disk({str(tmp_path)!r})).fill_(2)\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert ours.full_tensor().eq(1).all()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("cache", [None, 1 << 20])
def test_a_table_larger_than_the_disk_is_refused(tmp_path, cache):
    with pytest.raises(pmt.Error, match=f"no space for .* in {tmp_path}: only .* bytes are free"):
        pmt.table(2**44, 64, storage=pmt.Disk(tmp_path, cache=cache))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_path_that_is_no_folder_is_named(tmp_path, lazy):
    (tmp_path / "file").touch()
    with pytest.raises(pmt.Error, match=r"cannot make a working file in .*file"):
        pmt.table(4, 4, storage=pmt.Disk(tmp_path / "file", lazy))


@linux_only
def test_cold_rows_are_read_ahead_and_others_are_left_on_disk(tmp_path):
    w = pmt.table(20_000, 64, storage=pmt.Disk(tmp_path)).normal_()
    table, ids = table_of(w), torch.arange(0, 20_000, 500)
    expected, memory = w[ids], table.column.memory
    os.sync()
    memory.advise(MADV_PAGEOUT, 0, memory.size())
    if not memory.is_cold(ids, 256):
        pytest.skip("this file system keeps its files in memory")
    requests = []
    read_ahead = memory.read_ahead
    memory.read_ahead = lambda *args: requests.append(read_ahead(*args))
    for _ in range(2):
        assert torch.equal(torch.embedding(w, ids), expected)
    assert len(requests) == 1 and memory.is_cold(ids + 250, 256)
