import mmap

import pytest
import torch

import pmt
from pmt.store import host
from pmt.tensor import table_of

GIB = 2**30


def test_a_table_that_cannot_fit_is_refused_with_the_ways_out():
    ways = r"needs 262,144.0 GiB.*lazy=True.*pmt.Disk.*pmt.Sharded"
    with pytest.raises(pmt.Error, match=ways):
        pmt.EmbeddingBag(2**40, 64)


def test_tables_that_fit_only_one_at_a_time_are_refused():
    room = min(free for _, free in host.memory_limits())
    tables = []
    with pytest.raises(pmt.Error, match="more memory than"):
        for _ in range(1000):
            tables.append(pmt.table(room // 16, 1))
    tables.clear()
    assert pmt.table(room // 16, 1).shape == (room // 16, 1)


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current", "")),
        ("4:memory:/", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, membership, folder, files):
    group, (limit, usage, prefix) = tmp_path / "sys/fs/cgroup" / folder, files
    contents = {
        tmp_path / "proc/self/cgroup": membership,
        group / limit: 4 * GIB,
        group / usage: 3 * GIB,
        group / "memory.stat": f"{prefix}active_file {GIB}\n{prefix}inactive_file {GIB}",
        group / "task" / limit: "max",
    }
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert list(host.memory_limits(tmp_path))[1:] == [(4 * GIB, 3 * GIB)]


@pytest.mark.parametrize("stride", [1, 2**10, 2**20, 2**30])
def test_the_lazy_index_grows_and_spreads_strided_ids(stride):
    w, ids = pmt.table(2**48, 2, storage=pmt.Host(lazy=True)), torch.arange(100_000) * stride
    rows = torch.randn(len(ids), 2)
    for part, values in zip(ids.split(7_000), rows.split(7_000), strict=True):
        w[part] = values
    assert torch.equal(w[ids], rows) and pmt.stats(w)[0].rows == len(ids)
    free = torch.from_numpy(table_of(w).column.index._entries[:, 0] == 0).nonzero()[:, 0]
    assert free.diff().max() < 200  # the longest run that a probe can meet


def test_growth_works_where_mappings_cannot_be_resized(monkeypatch):
    class WithoutMremap(mmap.mmap):
        def resize(self, size):
            raise SystemError

    monkeypatch.setattr(mmap, "mmap", WithoutMremap)
    w, rows = pmt.table(10**6, 4, storage=pmt.Host(lazy=True)), torch.randn(5000, 4)
    w[:10], w[10:5000] = rows[:10], rows[10:]
    assert torch.equal(w[:5000], rows)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((-1, 4), ValueError, "cannot be -1 x 4"),
        ((4, 0), ValueError, "at least one column"),
        ((2**48 + 1, 4), ValueError, r"2\*\*48 rows"),
        ((4.0, 4), TypeError, "integer"),
        ((4, 4, torch.int64), TypeError, "not torch.int64"),
        ((4, 4, torch.float32, "disk"), TypeError, "storage must be like pmt.Host"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        pmt.table(*arguments)
