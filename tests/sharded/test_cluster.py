"""Training on three Ray nodes, with several trainers and with faults.

A process can be part of only one Ray, so the cluster and its driver live in a child process.
"""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from unittest import mock

import cloudpickle
import pytest
import torch

import pmt
from tests.sharded import training
from tests.sharded.test_actors import survivors

pytestmark = pytest.mark.alone

TIMEOUT = 4
VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE"
KILL_FIRST = training.signal_shard(0, signal.SIGKILL)
_cluster = None


def start_cluster(folder):
    global _cluster
    from ray.cluster_utils import Cluster

    from pmt.store.sharded import embedded

    # The address file would lead any other `ray.init()` on this machine to the test's cluster.
    with embedded.quiet_options() as options, mock.patch("ray._private.utils.write_ray_address"):
        _cluster = Cluster(True, head_node_args={"temp_dir": folder, **options})
        for _ in range(2):
            _cluster.add_node()
        _cluster.connect()


def stop_cluster():
    import ray

    ray.shutdown()
    _cluster.shutdown()


def call(pickled):
    return cloudpickle.dumps(cloudpickle.loads(pickled)())


@pytest.fixture(scope="module")
def on_cluster(short_folder):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver:

        def run(function, *args):
            pickled = cloudpickle.dumps(partial(function, *args))
            return cloudpickle.loads(driver.submit(call, pickled).result())

        run(start_cluster, short_folder)
        yield run
        run(stop_cluster)


def train_thrice(folder):
    with pmt.Sharded(3, by="row", timeout=TIMEOUT) as storage:
        nodes = {record.node for record in pmt.stats(pmt.table(3, 1, storage=storage))}
        channels = set(storage.session.links.same_node)
        runs = [training.train(storage)[0] for _ in range(2)]
        faults = {1: training.KILL, 5: training.STOP}
        recovered, losses = training.train(storage, folder=folder, faults=faults)
        storage.by = "table"
        whole = (
            training.train(storage)[0],
            training.train(storage, 6, f"{folder}2", {2: KILL_FIRST})[0],
        )
    return {
        "nodes": nodes,
        "channels": channels,
        "runs": [*runs, recovered],
        "whole": whole,
        "losses": from_all(losses),
        "locations": from_all((this_node(), {name: os.environ[name] for name in VARIABLES})),
    }


def from_all(value):
    gathered = [None, None]
    torch.distributed.all_gather_object(gathered, value)
    return gathered


def this_node():
    import ray

    return ray.get_runtime_context().get_node_id()


@pytest.fixture(scope="module")
def two_trainers(on_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "checkpoint"
    return on_cluster(pmt.launch, partial(train_thrice, folder), 2)


def test_shards_spread_over_the_nodes_and_use_both_transports(two_trainers):
    assert len(two_trainers["nodes"]) == 3
    assert two_trainers["channels"] == {True, False}


def test_two_trainers_match_one_process_with_clipping_and_accumulation(two_trainers):
    expected, _ = training.train(pmt.Host())
    torch.testing.assert_close(two_trainers["runs"][0], expected, rtol=0, atol=1e-5)


def test_a_repeated_run_is_bit_identical(two_trainers):
    torch.testing.assert_close(*two_trainers["runs"][:2], rtol=0, atol=0)


def test_two_trainers_recover_from_a_killed_and_a_stopped_shard(two_trainers):
    for (killed, _), (stopped, seconds) in two_trainers["losses"]:
        assert "shard 1 on node" in killed
        assert "shard 2 on node" in stopped
        assert seconds < 2 * TIMEOUT
    torch.testing.assert_close(*two_trainers["runs"][1:], rtol=0, atol=0)


def test_so_do_whole_tables(two_trainers):
    torch.testing.assert_close(*two_trainers["whole"], rtol=0, atol=0)
    torch.testing.assert_close(two_trainers["whole"][0], two_trainers["runs"][0], rtol=0, atol=1e-5)


def test_the_first_trainer_runs_here_and_each_has_torchruns_variables(on_cluster, two_trainers):
    (first, ours), (second, theirs) = two_trainers["locations"]
    assert first == on_cluster(this_node) != second
    assert [[*ours.values()], [*theirs.values()]] == [["0", "0", "2"], ["1", "0", "2"]]


def train_from(folder, faults):
    with pmt.Sharded(3, by="row", timeout=TIMEOUT) as storage:
        return training.train(storage, folder=folder, faults=faults)[0]


def test_a_run_goes_on_from_its_checkpoint_after_a_lost_trainer(on_cluster, two_trainers, tmp_path):
    def die(model):
        if torch.distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(pmt.ShardError, match="trainer 1 is lost"):
        on_cluster(pmt.launch, partial(train_from, tmp_path, {3: die}), 2)
    resumed = on_cluster(pmt.launch, partial(train_from, tmp_path, {}), 2)
    torch.testing.assert_close(resumed, two_trainers["runs"][0], rtol=0, atol=0)


def save_on_another_node(folder):
    import ray

    def save():
        pmt.save(folder / "shared", torch.nn.Linear(2, 1))
        # All nodes here share one disk, so send the other node to a folder that is not there.
        with mock.patch("os.path.split", lambda path: (f"{path}-elsewhere", "")):
            pmt.save(folder / "local", torch.nn.Linear(2, 1))

    here = [{"ray.io/node-id": this_node()}]
    busy = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=here)
    try:
        assert busy.wait(30)
        while ray._private.state.available_resources_per_node()[this_node()].get("CPU"):
            time.sleep(0.05)
        pmt.launch(save, 1)
    finally:
        ray.util.remove_placement_group(busy)


def test_a_checkpoint_that_the_launching_node_would_not_find_is_refused(on_cluster, tmp_path):
    with pytest.raises(pmt.CheckpointError, match="does not see that trainer's"):
        on_cluster(save_on_another_node, tmp_path)
    assert pmt.checkpoint.is_checkpoint(tmp_path / "shared")
    assert not pmt.checkpoint.is_checkpoint(tmp_path / "local")


def test_a_lone_save_is_an_error_once_the_other_trainer_has_finished(on_cluster, tmp_path):
    def train():
        model = pmt.Embedding(5, 4, storage=pmt.Sharded(1, timeout=TIMEOUT))
        if torch.distributed.get_rank() == 0:
            pmt.save(tmp_path, model)

    with pytest.raises(pmt.Error, match="trainer 1 has finished; every rank must call"):
        on_cluster(pmt.launch, train, 2)


def test_a_cluster_without_room_is_an_error_within_the_timeout(on_cluster):
    def ask_too_much():
        started = time.monotonic()
        with pytest.raises(pmt.ShardError, match=r"no room .* 2 shards"):
            pmt.table(5, 4, storage=pmt.Sharded(2, timeout=1, resources={"CPU": 2}))
        return time.monotonic() - started

    assert on_cluster(ask_too_much) < 5


def wait_for_a_worker(folder):
    import ray
    from ray.cluster_utils import Cluster

    from pmt.store.sharded import embedded

    head = {"num_cpus": 0, "temp_dir": folder}
    with embedded.quiet_options() as options, mock.patch("ray._private.utils.write_ray_address"):
        cluster = Cluster(True, connect=True, head_node_args=head | options)
    try:
        with pytest.raises(pmt.ShardError, match="no node with CPUs joined"):
            pmt.table(5, 4, storage=pmt.Sharded(1, timeout=1))
        with ThreadPoolExecutor(1) as pool:
            table = pool.submit(pmt.table, 5, 4, storage=pmt.Sharded(1))
            time.sleep(1)
            with embedded.quiet_options():
                worker = cluster.add_node(num_cpus=1)
            return pmt.stats(table.result())[0].node, worker.node_id
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_shards_keep_off_a_head_without_cpus_and_wait_for_a_worker():
    with (
        tempfile.TemporaryDirectory(prefix="pmt-", dir="/tmp") as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver,
    ):
        pickled = cloudpickle.dumps(partial(wait_for_a_worker, folder))
        shard, worker = cloudpickle.loads(driver.submit(call, pickled).result())
    assert shard == worker


def lose_a_node_under_two_trainers(folder):
    """The node has a shard and no trainer. A thread here removes it when a file asks for that."""
    from pmt.store.sharded import embedded

    with embedded.quiet_options():
        nodes = [_cluster.add_node(num_cpus=0, resources={"shard": 3}) for _ in range(2)]
    victim, asked, done = nodes[0], folder / "asked", folder / "done"

    def remove():
        wait_for(asked)
        _cluster.remove_node(victim, allow_graceful=False)
        done.touch()

    def fault(model, node=victim.node_id):
        shards = pmt.stats(model.tables.embedding_bags.user.weight)
        torch.distributed.barrier()
        asked.touch()
        wait_for(done)
        assert not survivors([shard.pid for shard in shards if shard.node == node])

    def train():
        with pmt.Sharded(3, by="row", timeout=TIMEOUT * 3, resources={"shard": 1}) as storage:
            return training.train(storage, folder=folder / "checkpoint", faults={3: fault})

    threading.Thread(target=remove, daemon=True).start()
    return victim.node_id, *pmt.launch(train, 2)


def wait_for(path):
    while not path.exists():
        time.sleep(0.05)


def test_two_trainers_go_on_without_a_removed_node(on_cluster, two_trainers, tmp_path):
    node, recovered, [(error, _)] = on_cluster(lose_a_node_under_two_trainers, tmp_path)
    assert node in error
    torch.testing.assert_close(recovered, two_trainers["runs"][0], rtol=0, atol=0)


def lose_a_node(folder):
    victim = next(n for n in _cluster.worker_nodes if n.get_resource_and_label_spec().num_cpus)

    def remove(model):
        shards = pmt.stats(model.tables.embedding_bags.user.weight)
        _cluster.remove_node(victim, allow_graceful=False)
        # Here, unlike on a machine that fails, a shard outlasts its node by a moment.
        assert not survivors([shard.pid for shard in shards if shard.node == victim.node_id])

    with pmt.Sharded(3, by="row", timeout=TIMEOUT) as storage:
        undisturbed, _ = training.train(storage)
        recovered, losses = training.train(storage, folder=folder, faults={3: remove})
    return victim.node_id, undisturbed, recovered, losses


def test_training_goes_on_without_a_removed_node(on_cluster, tmp_path):
    node, undisturbed, recovered, [(error, _)] = on_cluster(lose_a_node, tmp_path / "checkpoint")
    assert node in error
    torch.testing.assert_close(recovered, undisturbed, rtol=0, atol=0)
