"""Ray Train's `TorchTrainer`, set up to listen on no more addresses than Ray itself does."""

import contextlib
import math
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import cloudpickle
import ray
import torch
import torch.distributed as dist
from ray.train import LoggingConfig, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.torch import TorchConfig

from pmt import background
from pmt.errors import ShardError
from pmt.store.sharded import channel, embedded, nodes, ray_internals
from pmt.store.sharded.group import watchdog
from pmt.store.sharded.outcomes import picklable
from pmt.store.sharded.ray_internals.train import RayTrainer, TorchBackend
from pmt.trainers import driver, gpus

T = TypeVar("T")

_listener: socket.socket | None = None


class _Failed(Exception):
    """Carries a trainer's exception, and the time of it, through Ray Train."""


def fit(function: Callable[[], T], trainers: int, gpu_share: float) -> T:
    folder, caller, no_cpus = os.getcwd(), nodes.here(), nodes.is_the_only_choice()

    def train() -> Any:
        with contextlib.suppress(OSError):  # another node need not have that folder
            os.chdir(folder)
        driver.node = None if nodes.here() == caller else caller
        nodes.launched_without_cpus = no_cpus
        watchdog.start()
        if dist.get_rank() == 0:  # which starts the shards, and so needs the rest of each GPU
            gpus.release(reserved)
        try:
            result = function()
            # As bytes, since Ray Train refuses a result that holds a tensor.
            return cloudpickle.dumps(result) if dist.get_rank() == 0 else None
        except Exception as error:
            raise _Failed(time.time(), picklable(error)) from None
        finally:
            watchdog.finished.set()
            background.wait()  # Ray kills the process, so Python would not wait for its threads
            background.warn_of_failures()

    # A trainer asks for less than one CPU only where there are too few, as on a laptop. Where there
    # are none, an autoscaler may yet add some.
    cpus = sum(map(int, nodes.cores_by_node().values())) or trainers
    share = math.floor(1000 / math.ceil(trainers / cpus)) / 1000
    resources = {"CPU": share, "GPU": gpu_share}
    if no_cpus:
        resources.update(CPU=0, memory=1)  # Ray schedules nothing that asks for nothing
    if gpu_share:
        gpus.check(trainers, gpu_share)
    # NCCL refuses two ranks on one GPU.
    backend = "cpu:gloo,cuda:nccl" if gpu_share == 1 and dist.is_nccl_available() else "gloo"
    # Ray's preemption watcher is one more actor to start, and pmt does not use its warnings.
    no_watcher = embedded.environment(RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0")
    quiet: Any = {"logging_config": LoggingConfig("CRITICAL")}  # errors are raised, not logged too
    selectors: Any = {"label_selector": [_this_node(resources)] + [{}] * (trainers - 1)}
    with (
        no_watcher,
        tempfile.TemporaryDirectory(prefix="pmt-") as storage,
        gpus.spread(trainers, resources) as reserved,
    ):
        trainer = RayTrainer(
            train,
            torch_config=_Config(backend),
            scaling_config=ScalingConfig(
                num_workers=trainers,
                use_gpu=gpu_share > 0,
                resources_per_worker=resources,
                placement_strategy="SPREAD",
                **selectors,
            ),
            run_config=RunConfig(name="pmt", storage_path=storage, **quiet),
        )
        try:
            return cloudpickle.loads(trainer.fit().return_value)  # type: ignore[attr-defined]
        except WorkerGroupError as error:
            raise _cause(error.worker_failures) from None
        except TrainingFailedError as error:
            raise ShardError(f"Ray Train could not run {trainers} trainers: {error}") from error
        except KeyboardInterrupt:
            trainer.abort()
            raise


def _this_node(needed: dict[str, float]) -> dict[str, str]:
    """A label selector for this node, so that rank 0 writes checkpoints to the caller's disk."""
    node = nodes.here()
    free = ray_internals.free_resources().get(node, {})
    fits = all(free.get(name, 0) >= amount for name, amount in needed.items())
    return {"ray.io/node-id": node} if fits else {}


def _cause(failures: dict[int, Exception]) -> BaseException:
    """One trainer's failure makes the others fail too, so pick the one that came first."""
    for rank, failure in failures.items():
        if not isinstance(failure, _Failed):
            return ShardError(f"trainer {rank} is lost: {nodes.reason_in(failure)}")
    raised = sorted((failure.args for failure in failures.values()), key=lambda args: args[0])
    return min((error for _, error in raised), key=lambda error: isinstance(error, ShardError))


class _Config(TorchConfig):
    @property
    def backend_cls(self) -> Any:
        return _Backend


class _Backend(TorchBackend):
    """Ray's own backend lets torch's TCPStore, which has no password, listen on all addresses."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        ids = worker_group.execute(nodes.here)
        address = worker_group.execute_single(0, _open_rendezvous)
        run, ranks = worker_group.execute_single_async, range(len(ids))
        ray.get([run(rank, _join, address, rank, ids, backend_config) for rank in ranks])


def _open_rendezvous() -> channel.Address:
    """Open a port on this node's address. If Ray is on loopback, give a file's path instead."""
    global _listener
    if nodes.is_on_loopback():  # a TCPStore would also ask DNS for its peers' names
        return os.path.join(tempfile.mkdtemp(dir=ray_internals.session_folder()), "rendezvous")
    _listener = channel.listen(ray.util.get_node_ip_address())
    return _listener.getsockname()[:2]


def _join(address: channel.Address, rank: int, ids: list[str], config: Any) -> None:
    # Ray would give a trainer one thread, for the one CPU that it asked for.
    cpus = nodes.cores_by_node()[ids[rank]]
    torch.set_num_threads(max(1, int(cpus) // ids.count(ids[rank])))
    size, node = len(ids), ids[rank]
    backend, timeout = config.backend, timedelta(seconds=config.timeout_s)
    numbers = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": ids[:rank].count(node),
        "LOCAL_WORLD_SIZE": ids.count(node),
        "GROUP_RANK": list(dict.fromkeys(ids)).index(node),
    }
    os.environ.update({name: str(number) for name, number in numbers.items()})
    # By default gloo listens on the address of the host name, which on Debian is 127.0.1.1.
    if interface := _interface_of(ray.util.get_node_ip_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store: dist.Store
    if isinstance(address, str):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        store = dist.FileStore(address, size)
    else:
        os.environ.update(MASTER_ADDR=address[0], MASTER_PORT=str(address[1]))
        listener = None if _listener is None else _listener.detach()
        store = dist.TCPStore(*address, size, rank == 0, timeout, master_listen_fd=listener)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _interface_of(host: str) -> str | None:
    interfaces = ray_internals.psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == host for a in own)), None)
