"""Training on three Ray nodes, with several trainers and with faults.

A process can be part of only one Ray, so the cluster and its driver live in a child process.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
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
_cluster = None


def start_cluster(folder):
    global _cluster
    from ray.cluster_utils import Cluster

    from pmt.store.sharded import embedded

    # The address file would lead any other `ray.init()` on this machine to the test's cluster.
    with embedded.quiet(), mock.patch("ray._private.utils.write_ray_address"):
        _cluster = Cluster(True, head_node_args={"include_dashboard": False, "temp_dir": folder})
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
        channels = {type(channel).__name__ for channel in storage.session.links._channels}
        runs = [training.train(storage)[0] for _ in range(2)]
        faults = {1: training.KILL, 5: training.STOP}
        recovered, losses = training.train(storage, folder=folder, faults=faults)
    gathered = [None, None]
    torch.distributed.all_gather_object(gathered, losses)
    return {"nodes": nodes, "channels": channels, "runs": [*runs, recovered], "losses": gathered}


@pytest.fixture(scope="module")
def two_trainers(on_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "checkpoint"
    return on_cluster(pmt.launch, partial(train_thrice, folder), 2)


def test_shards_spread_over_the_nodes_and_use_both_transports(two_trainers):
    assert len(two_trainers["nodes"]) == 3
    assert two_trainers["channels"] == {"SharedMemory", "Network"}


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


def test_a_cluster_without_room_is_an_error_within_the_timeout(on_cluster):
    def ask_too_much():
        started = time.monotonic()
        with pytest.raises(pmt.ShardError, match=r"no room .* 2 shards"):
            pmt.table(5, 4, storage=pmt.Sharded(2, timeout=1, resources={"CPU": 2}))
        return time.monotonic() - started

    assert on_cluster(ask_too_much) < 5


def lose_a_node(folder):
    victim = next(iter(_cluster.worker_nodes))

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
