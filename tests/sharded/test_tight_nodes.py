"""A node with little memory, or less than one CPU. Ray is only told so, and nothing is full."""

import os
import sys

import pytest

from tests.helpers import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.alone,
    pytest.mark.skipif(sys.platform != "linux", reason="Ray has these limits only on Linux"),
]


def run(program):
    """Run a program that has a Ray of its own, and that ends if it hangs."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    run_python(f"import signal; signal.alarm(150)\n{program}", env=environment)


LITTLE_MEMORY = """
import os, time, pytest, torch, pmt
from pmt.store import host
from pmt.tensor import table_of
from ray._common.utils import get_system_memory

MIB, total = 1 << 20, get_system_memory()

def used():
    size, free = min(host.memory_limits(), key=lambda limit: abs(limit[0] - total))
    return size - free

threshold = used() + 2500 * MIB
os.environ["RAY_memory_usage_threshold"] = str(threshold / total)
refused = lambda: pytest.raises(pmt.Error, match="before Ray would kill the shard")
with pmt.Sharded(2, by="row") as storage:
    kept = pmt.from_tensor(torch.ones(4, 4), storage)
    kept.sum()
    rows = (threshold - used()) // 1024  # of 256 values, which would fill what is left
    with refused():
        pmt.table(2 * rows, 256, storage=storage)

    # This must fit, so it comes before any large free, which Linux may count only much later.
    weight = torch.nn.Parameter(pmt.table(rows // 2, 256, storage=storage))
    torch.nn.functional.embedding(torch.tensor([1]), weight).sum().backward()
    with refused():
        pmt.optim.LazyAdam([weight]).step()
    del weight

    tables = []
    with refused():
        for _ in range(2 * rows // 8000):  # each is too small to be worth a look by itself
            tables.append(pmt.table(8000, 256, storage=storage))
    tables.clear()

    lazy = storage.create(table_of(kept).spec._replace(rows=2**40, dim=4096), lazy=True)
    with refused():
        for start in range(0, rows // 8, 1000):
            lazy.write(range(start, start + 1000), torch.ones(1000, 4096))
    assert lazy.read(range(start)[-2:]).all() and kept.sum() == 16

    def overfill(local):  # with memory that is no table's
        held = []
        for _ in range(300 * local.spec.shard):
            if used() < threshold + 200 * MIB and len(held) < 40:  # others may free some meanwhile
                held.append(torch.ones(100 * MIB, dtype=torch.uint8))
            time.sleep(0.1)

    with pytest.raises(pmt.ShardError, match="Ray says: .*low on memory"):
        storage.visit(overfill, [table_of(kept)])
"""


def test_tables_stop_below_rays_memory_threshold_and_a_kill_gives_rays_reason():
    run(LITTLE_MEMORY)


HALF_A_CPU = """
import ray, pmt
from pmt.store.sharded import embedded
ray._private.utils._get_docker_cpus = lambda: 0.5

def train():
    with pmt.Sharded(1, timeout=20) as storage:
        return pmt.table(3, 2, storage=storage).full_tensor().shape
"""

OWN_RAY = """
from unittest import mock
with embedded.quiet_options() as options, mock.patch("ray._private.utils.write_ray_address"):
    ray.init(address="local", _temp_dir={folder!r}, **options)
assert "CPU" not in ray.cluster_resources()
"""


@pytest.mark.parametrize("start", ["", OWN_RAY], ids=["pmt's Ray", "the program's Ray"])
def test_half_a_cpu_is_enough(start, short_folder):
    run(f"{HALF_A_CPU}{start.format(folder=short_folder)}assert pmt.launch(train, 2) == (3, 2)")
