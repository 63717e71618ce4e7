"""Shards as processes: busy, interrupted, lost and ended."""

import copy
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import pmt
from pmt.store.sharded.wire import Task
from pmt.tensor import table_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at processes through /proc")


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def survivors(pids, seconds=30):
    deadline = time.monotonic() + seconds
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return list(filter(alive, pids))


def test_messages_of_growing_and_shrinking_size_arrive_whole(ray_shards):
    values = torch.randn(40_000, 64)
    w = pmt.from_tensor(values, ray_shards(2))
    for count in (1, 300, 40_000, 2000):
        ids = torch.randint(len(values), (count,))
        assert torch.equal(table_of(w).read(ids), values[ids])


def test_outputs_and_gradients_in_shared_memory_stay_as_they_were(ray_shards):
    plain = torch.nn.EmbeddingBag(500, 64, mode="sum")
    managed = pmt.manage(copy.deepcopy(plain), ray_shards(2, by="table"))
    batches, upstream, outputs = torch.randint(500, (8, 100, 3)), torch.empty(100, 64), []
    for model in (plain, managed):
        outputs.append([model(ids).mul_(2) for ids in batches])
        for number, output in enumerate(outputs[-1]):
            output.backward(upstream.fill_(number))
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(managed.weight.grad.full_tensor(), plain.weight.grad)


def test_shared_memory_is_used_again(ray_shards):
    storage = ray_shards(2, by="table")
    model = pmt.EmbeddingBag(500, 64, storage=storage)
    optimizer, ends = pmt.optim.SGD(model.parameters(), 0.1), []
    for _ in range(30):
        model(torch.randint(500, (100, 3))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(storage.session.links._arena._end)
    assert ends[-1] == ends[5]


@pytest.mark.alone
def test_ctrl_c_during_a_call_leaves_the_shards_in_step(ray_shards):
    def add_one_slowly(local):
        time.sleep(local.spec.shard)
        local.write(range(local.spec.rows), local.read(range(local.spec.rows)) + 1)

    w = pmt.table(6, 4, storage=ray_shards(2))
    table = table_of(w)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        table.store.visit(add_one_slowly, [table], writes=[table])
    assert torch.equal(w.full_tensor(), torch.ones(6, 4))


@pytest.mark.alone
def test_a_shard_that_is_too_busy_to_read_a_message_is_not_lost(monkeypatch):
    monkeypatch.setattr("pmt.store.sharded.arena.AVAILABLE", False)  # so that it fills the socket
    with pmt.Sharded(1, timeout=2) as storage:
        w = pmt.table(100_000, 64, storage=storage)
        task = Task(lambda local: time.sleep(3))
        storage.session.post([(0, ("visit", task, [table_of(w).key], []))])
        table_of(w).write(range(100_000), torch.ones(100_000, 64))
        assert w.sum() == w.numel()


@pytest.mark.alone
def test_a_busy_shard_is_not_lost_but_a_stopped_one_is_and_close_ends_it():
    with pmt.Sharded(2, by="row", timeout=2) as storage:
        w, other = pmt.table(6, 4, storage=storage), pmt.table(1, 4, storage=storage)
        shards = pmt.stats(w)
        assert storage.visit(lambda local: time.sleep(3), [table_of(w)]) == [None, None]
        os.kill(shards[1].pid, signal.SIGSTOP)
        started = time.monotonic()
        with pytest.raises(pmt.ShardError, match=f"shard 1 on node {shards[1].node}"):
            w.full_tensor()
        assert time.monotonic() - started < 3
        with pytest.raises(pmt.ShardError, match=r"pmt\.load"):
            other.full_tensor()  # although its own shard is well
    assert not survivors([shard.pid for shard in shards])
    with pytest.raises(pmt.Error, match="closed"):
        w.full_tensor()


PROGRAM = """
import json, os, sys, threading, pmt
made, before = [], dict(os.environ)
thread = threading.Thread(target=lambda: made.append(pmt.table(9, 4, storage=pmt.Sharded(1))))
thread.start(), thread.join()
import psutil, ray
family = [psutil.Process(), *psutil.Process().children(recursive=True)]
sockets = [s for process in family for s in process.net_connections()]
print(json.dumps({
    "shard": pmt.stats(made[0])[0].pid,
    "changed": [name for name, _ in os.environ.items() ^ before.items()],
    "pids": [process.pid for process in family],
    "commands": [" ".join(process.cmdline()) for process in family],
    "addresses": [address.ip for s in sockets for address in (s.laddr, s.raddr) if address],
    "started": list(ray._private.worker._global_node.all_processes),
    "folder": ray._private.worker._global_node.temp_dir,
}), flush=True)
sys.stdin.read()
"""


@pytest.mark.alone
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_embedded_ray_keeps_to_itself_and_ends_with_the_program(tmp_path, ending):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # If the API server ever starts, this file keeps it from asking cloud metadata addresses.
    (safeguard := tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    segments, pipe = set(os.listdir("/dev/shm")), subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM],
        env=environment | {"HOME": str(tmp_path)},
        stdin=pipe,
        stdout=pipe,
        stderr=subprocess.DEVNULL if ending == signal.SIGINT else None,
    ) as program:
        seen = json.loads(program.stdout.readline())
        program.send_signal(ending)
        program.wait()
    assert {address.removeprefix("::ffff:") for address in seen["addresses"]} == {"127.0.0.1"}
    assert not any("dashboard.py" in command for command in seen["commands"])
    assert "raylet" in seen["started"] and "dashboard" not in seen["started"]
    assert seen["shard"] in seen["pids"]
    assert not survivors(seen["pids"])
    assert os.listdir(tmp_path) == [safeguard.name]
    assert not [name for name in seen["changed"] if re.match("RAY_(?!CLIENT_MODE)|HOME", name)]
    assert not {name for name in set(os.listdir("/dev/shm")) - segments if "sem." not in name}
    assert not os.path.exists(seen["folder"])
