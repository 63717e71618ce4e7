import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import pmt
import pmt_kernels
from pmt_kernels import threads
from tests.helpers import run_python

IDS = torch.randint(0, 10**6, (4, 500, 20), generator=torch.Generator().manual_seed(0))


def test_lookups_are_safe_while_other_threads_grow_the_table():
    bag = pmt.EmbeddingBag(2 * 10**6, 16, storage=pmt.Host(lazy=True)).requires_grad_(False)
    expected = [bag(ids) for ids in IDS]

    def work(number):
        for round in range(10):
            start = 10**6 + (number * 10 + round) * 5000
            bag.weight[start : start + 5000] = 1.0
            assert torch.equal(bag(IDS[number]), expected[number])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_forked_workers_can_look_up():
    bag = pmt.EmbeddingBag(10**6, 16, storage=pmt.Host(lazy=True)).requires_grad_(False)
    expected = [bag(ids) for ids in IDS]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader(IDS, batch_size=None, collate_fn=bag, **options)
    for ids, ours, theirs in zip(IDS, loader, expected, strict=True):
        assert torch.equal(ours, theirs) and torch.equal(bag(ids), theirs)


def test_kernels_run_on_as_many_threads_as_torch_has(monkeypatch):
    bag, counts, run = pmt.EmbeddingBag(10**6, 4), [], threads.run
    monkeypatch.setattr(threads, "run", lambda k, n, *args: counts.append(n) or run(k, n, *args))
    before = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            bag(IDS[0]).sum().backward()
            pmt.optim.SGD(bag.parameters(), lr=0.1).step()
    finally:
        torch.set_num_threads(before)
    assert counts == [1, 1, 3, 3]


def test_threads_work_without_openmp(monkeypatch):
    bag = pmt.EmbeddingBag(10**6, 4)
    expected = bag(IDS[0])
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    assert torch.equal(bag(IDS[0]), expected)


@pytest.mark.slow
def test_code_is_cached_for_a_plain_cpu_and_a_package_that_cannot_be_written(tmp_path):
    package = tmp_path / "site" / "pmt_kernels"
    source = Path(pmt_kernels.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__pycache__").touch()  # unlike a permission, this stops root too
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | {
        "PYTHONPATH": str(package.parent),
        "HOME": str(tmp_path / "home"),
        "XDG_CACHE_HOME": str(tmp_path / "home/.cache"),
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
    }
    program = """
        import torch, pmt
        from pmt_kernels.pool import pool
        for dtype in (torch.float32, torch.float16):
            w = pmt.from_tensor(torch.arange(14.0).view(2, 7).to(dtype))
            out = torch.nn.functional.embedding_bag(torch.tensor([[0, 1]]), w, mode="sum")
            assert out.tolist() == [[7, 9, 11, 13, 15, 17, 19]]
        print(bool(pool.stats.cache_misses))
    """
    compiled = [run_python(program, env=environment, cwd=tmp_path).strip() for _ in range(2)]
    assert compiled == ["True", "False"]
    assert list((tmp_path / "home").rglob("pool-*.nbc"))
