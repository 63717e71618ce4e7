"""A model to serve, a real server on loopback, and a plain HTTP client."""

import contextlib
import http.client
import json
import socket
import threading
import time

import torch
import uvicorn
from torch import nn

import pmt

INFER = "/v2/models/model/infer"
IDS, PRICES = torch.tensor([[1, 2, 3], [4, 5, 99]]), torch.tensor([0.5, 2.0])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.top = pmt.EmbeddingBag(100, 4), nn.Linear(4, 1)

    def forward(self, ids, prices):
        vectors = self.items(ids)
        return {"score": self.top(vectors)[:, 0] * prices, "vectors": vectors}


def tensor(name, datatype, shape, data=None, **parameters):
    content = {"parameters": parameters} if data is None else {"data": data}
    return {"name": name, "datatype": datatype, "shape": shape, **content}


def message(ids=None, prices=None, **fields):
    ids = ids or tensor("ids", "INT64", [2, 3], IDS.tolist())
    return {"inputs": [ids, prices or tensor("prices", "FP32", [2], PRICES.tolist())], **fields}


def scores(reply):
    return torch.tensor(reply["outputs"][0]["data"])


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Client:
    def __init__(self, port, prefix=""):
        self.port, self.prefix = port, prefix

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, path, body=None, headers=None):
        """The status, and the reply as JSON or else as text."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with self.connect() as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, self.prefix + path, body, headers or {})
            return read(connection)

    def infer(self):
        status, reply = self.ask(INFER, message())
        assert status == 200, reply
        return reply

    def wait_for(self, version):
        wait_until(lambda: self.infer()["model_version"] == version)
        return self.infer()

    def metric(self, start):
        lines = self.ask("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(start))

    @contextlib.contextmanager
    def half_sent(self):
        """A request whose last byte is held back. Gives the function that ends it."""
        body, before = json.dumps(message()).encode(), self.metric("pmt_pending")
        with self.connect() as connection:
            connection.request("POST", INFER, body[:-1], {"content-length": str(len(body))})
            wait_until(lambda: self.metric("pmt_pending") == before + 1)

            def finish(rest=body[-1:]):
                connection.send(rest)
                return read(connection)

            yield finish


def read(connection):
    response = connection.getresponse()
    text = response.read().decode()
    is_json = response.headers["content-type"] == "application/json"
    return response.status, json.loads(text) if is_json else text


@contextlib.contextmanager
def running(app, prefix=""):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Client(listener.getsockname()[1], prefix)
        finally:
            server.should_exit = True
            thread.join()
