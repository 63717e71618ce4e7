"""Shards and trainers get the GPUs that they ask Ray for. Ray is only told that there are some."""

import os

import pytest
import torch
import torch.distributed as dist

import pmt
from pmt.tensor import table_of
from tests.sharded import test_cluster
from tests.sharded.test_cluster import on_cluster  # noqa: F401

pytestmark = pytest.mark.alone


def add_two_gpus():
    from pmt.store.sharded import embedded

    with embedded.quiet_options():
        test_cluster._cluster.add_node(num_cpus=4, num_gpus=2)


@pytest.fixture(scope="module")
def on_gpus(on_cluster):  # noqa: F811
    on_cluster(add_two_gpus)
    return on_cluster


def gpus_of_all_ranks():
    import ray

    own, gathered = [str(gpu) for gpu in ray.get_gpu_ids()], [None] * dist.get_world_size()
    assert set(own) <= set(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    dist.all_gather_object(gathered, own)
    return sorted(gathered)


def test_each_trainer_gets_a_gpu(on_gpus):
    assert on_gpus(lambda: pmt.launch(gpus_of_all_ranks, 2, gpus=1)) == [["0"], ["1"]]


def test_trainers_share_gpus_by_fractions(on_gpus):
    assert on_gpus(lambda: pmt.launch(gpus_of_all_ranks, 3, gpus=0.5)) in (
        [["0"], ["0"], ["1"]],
        [["0"], ["1"], ["1"]],
    )


@pytest.mark.parametrize(("trainers", "gpus"), [(3, 1), (3, 0.6)])
def test_too_few_gpus_are_an_error_where_no_node_can_join(on_gpus, trainers, gpus):
    with pytest.raises(pmt.ShardError, match="Ray has 2 GPUs, too few for 3 trainers"):
        on_gpus(lambda: pmt.launch(gpus_of_all_ranks, trainers, gpus=gpus))


@pytest.mark.parametrize("gpus", [2, -1, "1", None, float("nan")])
def test_a_share_is_at_most_one_gpu(gpus):
    with pytest.raises(ValueError, match="share of a GPU"):
        pmt.launch(print, 1, gpus=gpus)


def on_a_gpu():
    """A store that says it is on a GPU. Its copy on a shard is an ordinary `Host`."""

    class Claimed(pmt.Host):
        device = torch.device("cuda")

        def __reduce__(self):
            return pmt.Host, ()

    return Claimed()


@pytest.mark.parametrize("share", [0.5, 0.25])
def test_a_trainer_and_a_shard_share_each_gpu(on_gpus, share):
    def own_gpus(local):
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def placed():
        with pmt.Sharded(2, by="row", timeout=20, resources={"GPU": 1 - share}) as storage:
            table = pmt.table(2, 1, storage=storage)
            return gpus_of_all_ranks(), sorted(storage.visit(own_gpus, [table_of(table)]))

    assert on_gpus(lambda: pmt.launch(placed, 2, gpus=share)) == ([["0"], ["1"]], ["0", "1"])


def test_shards_on_gpus_ask_ray_for_one_each(on_gpus):
    def start(shards, **options):
        with pmt.Sharded(shards, on=on_a_gpu(), timeout=10, **options) as storage:
            return len(storage.session.links.nodes)

    assert on_gpus(start, 2) == 2
    with pytest.raises(pmt.ShardError, match=r"3 shards that each need .*GPU"):
        on_gpus(start, 3)
    assert on_gpus(lambda: start(3, resources={"GPU": 0.5})) == 3
