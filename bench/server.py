"""`pmt serve` on loopback, against a bare server on the same stack that runs the plain model.

python -m bench.server [speed] [updates]
"""

from __future__ import annotations

import contextlib
import http.client
import json
import math
import multiprocessing
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.queues import Queue
from pathlib import Path
from typing import Any

import numpy as np
import torch
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from torch import Tensor, nn

import pmt
from bench.processes import run_parts

FIELDS, ROWS, DIM, BATCH = 26, 100_000, 16, 256
INFER, LENGTH = "/v2/models/model/infer", "inference-header-content-length"
TURNS, TURN_SECONDS = 3, 0.5

Message = tuple[bytes, dict[str, str]]


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleList(nn.EmbeddingBag(ROWS, DIM) for _ in range(FIELDS))
        self.top = nn.Sequential(nn.Linear(FIELDS * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids: Tensor) -> Tensor:
        rows = [table(ids[field]) for field, table in enumerate(self.tables)]
        return self.top(torch.cat(rows, 1)).sigmoid()


class Collected(nn.Module):
    """The same function, with the tables in one collection."""

    def __init__(self, plain: Ranker) -> None:
        super().__init__()
        shapes = {f"t{field}": (ROWS, DIM) for field in range(FIELDS)}
        self.tables, self.top = pmt.EmbeddingBagCollection(shapes, mode="mean"), plain.top
        for ours, theirs in zip(self.tables.parameters(), plain.tables.parameters(), strict=True):
            ours.copy_(theirs)

    def forward(self, ids: Tensor) -> Tensor:
        offsets = torch.arange(FIELDS * ids.shape[1] + 1) * ids.shape[2]
        return self.top(self.tables(ids.flatten(), offsets)).sigmoid()


def _ids(bag: int) -> Tensor:
    return torch.randint(ROWS, (FIELDS, BATCH, bag))


def _framed(fields: dict[str, Any], tensor: Tensor) -> Message:
    text = json.dumps(fields).encode()
    return text + tensor.numpy().tobytes(), {LENGTH: str(len(text))}


def _entry(name: str, datatype: str, tensor: Tensor) -> dict[str, Any]:
    size = {"binary_data_size": tensor.nbytes}
    return {"name": name, "datatype": datatype, "shape": tensor.shape, "parameters": size}


def _request(ids: Tensor) -> Message:
    options = {"binary_data_output": True}
    return _framed({"inputs": [_entry("ids", "INT64", ids)], "parameters": options}, ids)


def _run_bare(ports: Queue[dict[str, int]]) -> None:
    """At its fastest: it checks nothing, and runs the model in the event loop.

    The client shares the cores, so one port uses one of torch's threads and another all of them.
    """
    model = Ranker().eval()
    listeners = {n: socket.create_server(("127.0.0.1", 0)) for n in {1, torch.get_num_threads()}}
    threads = {listener.getsockname()[1]: n for n, listener in listeners.items()}

    async def infer(request: Request) -> Response:
        if torch.get_num_threads() != (wanted := threads[request.scope["server"][1]]):
            torch.set_num_threads(wanted)
        body, start = await request.body(), int(request.headers[LENGTH])
        shape = json.loads(body[:start])["inputs"][0]["shape"]
        ids = torch.from_numpy(np.frombuffer(body, np.int64, offset=start).copy()).view(shape)
        with torch.inference_mode():
            scores = model(ids)
        reply, headers = _framed({"outputs": [_entry("output", "FP32", scores)]}, scores)
        return Response(reply, headers=headers)

    app = Starlette(routes=[Route(INFER, infer, methods=["POST"])])
    for listener in listeners.values():
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ports.put({f"bare, {n} thread(s)": port for port, n in threads.items()})
    config = uvicorn.Config(app, log_config=None, access_log=False)
    uvicorn.Server(config).run([*listeners.values()])


@contextlib.contextmanager
def _bare_server() -> Iterator[Queue[dict[str, int]]]:
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_run_bare, args=(ports := context.Queue(),))
    process.start()
    try:
        yield ports
    finally:
        process.terminate()
        process.join()


@contextlib.contextmanager
def _pmt_server(path: str | Path) -> Iterator[int]:
    command = [sys.executable, "-m", "pmt", "serve", str(path), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            found = (re.search(r"listening on .*:(\d+)", line) for line in process.stderr)
            yield int(next(filter(None, found))[1])
        finally:
            process.terminate()


def _connect(port: int) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port))


def _ask(connection: http.client.HTTPConnection, request: Message) -> tuple[bytes, bytes]:
    """A reply's JSON and its binary data."""
    connection.request("POST", INFER, *request)
    response = connection.getresponse()
    body = response.read()
    if response.status != 200:
        raise RuntimeError(f"status {response.status}: {body!r}")
    start = int(response.headers[LENGTH])
    return body[:start], body[start:]


def _matches(data: bytes, expected: Tensor) -> bool:
    return np.allclose(np.frombuffer(data, np.float32), expected.flatten().numpy(), 0, 1e-5)


def _load(port: int, requests: list[Message], clients: int) -> tuple[list[float], float]:
    """The seconds that each request took, and that all did."""

    def client(_: int) -> list[float]:
        times: list[float] = []
        with _connect(port) as connection:
            while (sent := time.perf_counter()) < started + TURN_SECONDS:
                _ask(connection, requests[len(times) % len(requests)])
                times.append(time.perf_counter() - sent)
        return times

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        times = [each for own in pool.map(client, range(clients)) for each in own]
    return times, time.perf_counter() - started


def _latencies(times: list[float]) -> str:
    median, tail = 1000 * np.quantile(times, [0.5, 0.99])
    return f"median {median:5.2f} ms, p99 {tail:5.2f} ms"


@torch.no_grad()
def speed() -> None:
    """26 bags of 100,000 x 16 and two layers, at batch 256, with binary tensors"""
    model = Ranker().eval()
    with tempfile.TemporaryDirectory() as folder, _bare_server() as bare:
        pmt.export(model, (_ids(20),), f"{folder}/plain", check=False)
        pmt.export(Collected(model), (_ids(20),), f"{folder}/collected", check=False)
        with _pmt_server(f"{folder}/plain") as plain, _pmt_server(f"{folder}/collected") as one:
            ports = bare.get(timeout=120) | {"pmt": plain, "pmt, a collection": one}
            for bag in 1, 20:
                batches = [_ids(bag) for _ in range(16)]
                requests = [*map(_request, batches)]
                for port in ports.values():
                    with _connect(port) as connection:
                        for ids, request in zip(batches, requests, strict=True):
                            assert _matches(_ask(connection, request)[1], model(ids))
                for clients in 1, 8:
                    print(f"  {bag} id(s) in a bag, {clients} client(s)")
                    _race(ports, requests, clients)


def _race(ports: dict[str, int], requests: list[Message], clients: int) -> None:
    """The servers take turns. The bare ones come first, and the better of them is the peer."""
    turns = [[_load(port, requests, clients) for port in ports.values()] for _ in range(TURNS)]
    peer = 0.0
    for name, own in zip(ports, zip(*turns, strict=True), strict=True):
        times = [each for turn, _ in own for each in turn]
        rate = len(times) / sum(seconds for _, seconds in own)
        peer = max(peer, rate) if name.startswith("bare") else peer
        ratio = f" = {rate / peer:.2f}x" if name.startswith("pmt") else ""
        print(f"    {name:18} {rate:6,.0f} a second{ratio:8}  {_latencies(times)}", flush=True)


@torch.no_grad()
def updates() -> None:
    """Four clients, while a delta is published every second, and every fourth is taken back"""
    ids, rounds = torch.randint(ROWS, (BATCH, FIELDS)), 16
    model = _Small()
    request, expected, done = _request(ids), {}, threading.Event()

    def publish(number: int, base: Path | None) -> None:
        model.table.weight[ids[number::rounds].unique()] += 1  # each changes other rows
        model.top.bias.add_(1)
        expected[str(number)] = model(ids)
        pmt.export(model, (ids,), folder / str(number), base=base)

    def client(port: int) -> list[tuple[float, str | None, bool]]:
        replies: list[tuple[float, str | None, bool]] = []
        with _connect(port) as connection:
            while not done.is_set():
                sent = time.perf_counter()
                try:
                    text, data = _ask(connection, request)
                except (RuntimeError, OSError, http.client.HTTPException):
                    replies.append((math.nan, None, True))
                    connection.close()
                    continue
                seconds, version = time.perf_counter() - sent, json.loads(text)["model_version"]
                replies.append((seconds, version, _matches(data, expected[version])))
        return replies

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        publish(last := 0, None)
        with _pmt_server(folder) as port, ThreadPoolExecutor(4) as pool:
            clients, started = [pool.submit(client, port) for _ in range(4)], time.monotonic()
            try:
                for number in range(1, rounds + 1):
                    if number % 4:
                        publish(number, folder / str(last))
                        last = number
                    else:
                        shutil.rmtree(folder / str(last))
                        last -= 1
                    time.sleep(max(0, started + number - time.monotonic()))
                seconds = time.monotonic() - started
            finally:
                done.set()
            results = [each.result() for each in clients]
    replies = [reply for own in results for reply in own]
    seen = [int(version) for _, version, _ in results[0] if version]
    failed, mixed = sum(not r[1] for r in replies), sum(not r[2] for r in replies)
    print(f"  {len(replies):,} replies in {seconds:.0f} s: {failed} failed, {mixed} mixed")
    print(f"  {len(set(seen))} versions and {(np.diff(seen) < 0).sum()} rollbacks were seen")
    print(f"  {_latencies([r[0] for r in replies if r[1]])}")
    if failed or mixed:
        sys.exit(1)


class _Small(nn.Module):
    """It exports in well under a second."""

    def __init__(self) -> None:
        super().__init__()
        self.table = pmt.Embedding(2**40, DIM, storage=pmt.Host(lazy=True))
        self.top = nn.Linear(FIELDS * DIM, 1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.top(self.table(ids).flatten(1))


if __name__ == "__main__":
    run_parts(speed, updates)
