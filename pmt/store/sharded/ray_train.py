"""Ray Train's `TorchTrainer`, set up to listen on no more addresses than Ray itself does."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import ray
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig, WorkerGroupError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend

T = TypeVar("T")

_listener: socket.socket | None = None


def fit(function: Callable[[], T], trainers: int) -> T:
    cores = ray.cluster_resources().get("CPU", 0)
    folder = os.getcwd()

    def train() -> T:
        with contextlib.suppress(OSError):  # another node need not have that folder
            os.chdir(folder)
        return function()

    with tempfile.TemporaryDirectory(prefix="pmt-") as storage:
        trainer = TorchTrainer(
            train,
            torch_config=_Config(),
            scaling_config=ScalingConfig(
                num_workers=trainers,
                resources_per_worker={"CPU": min(1, int(100 * cores / trainers) / 100)},
                placement_strategy="SPREAD",
            ),
            run_config=RunConfig(name="pmt", storage_path=storage),
        )
        try:
            return trainer.fit().return_value
        except WorkerGroupError as error:
            raise _cause(error.worker_failures) from None


def _cause(failures: dict[int, Exception]) -> BaseException:
    return failures[min(failures)]


class _Config(TorchConfig):
    @property
    def backend_cls(self) -> Any:
        return _Backend


class _Backend(_TorchBackend):
    """Ray's own backend lets torch's TCPStore, which has no password, listen on all addresses."""

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        size = len(worker_group)
        host, port = worker_group.execute_single(0, _listen)
        join = worker_group.execute_single_async
        ray.get(
            [join(r, _join, host, port, r, size, backend_config.timeout_s) for r in range(size)]
        )


def _listen() -> tuple[str, int]:
    global _listener
    host = ray.util.get_node_ip_address()
    _listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
    return _listener.getsockname()[:2]


def _join(host: str, port: int, rank: int, size: int, seconds: float) -> None:
    if ipaddress.ip_address(host).is_loopback:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout, listener = timedelta(seconds=seconds), _listener and _listener.detach()
    store = dist.TCPStore(host, port, size, rank == 0, timeout, master_listen_fd=listener)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
