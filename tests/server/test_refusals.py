"""A bad request gets its cause, limits hold before memory is taken, and overload gets a 503."""

import gzip
import json

import pytest
import torch
from torch import nn

import pmt
from pmt.server import create_app
from tests.server.harness import IDS, INFER, message, read, tensor, wait_until


def ids(shape, data=None, datatype="INT64", **parameters):
    return message(tensor("ids", datatype, shape, data, **parameters))


ONES = [1] * 300
BAD = [
    (b"", "cannot be read"),
    (b"{", "cannot be read"),
    (b'{"inputs": [{"name": "\xff"}]}', "cannot be read"),
    (b"[]", "Expected `object`"),
    (b'{"unknown": ' + b"[" * 5000, "cannot be read"),
    ({}, "missing required field `inputs`"),
    ({"inputs": []}, "the model's inputs are ['ids', 'prices']"),
    ({"inputs": message()["inputs"] * 2}, "the model's inputs are"),
    (message(outputs=[{"name": "label"}]), "outputs are ['score', 'vectors'], not 'label'"),
    (message(outputs=[{"name": "score", "parameters": {"classification": 2}}]), "classification"),
    (message(prices=tensor("prices", "FP32", [2], [1, 1e39])), "too large for FP32"),
    (message(prices=tensor("prices", "FP32", [2], [1, None])), "got `null`"),
    (ids([2, 1], [1, 100]), "id 100 is out of range for table 'items.weight'"),
    (ids([2, 1], [1, -1]), "id -1 is out of range for table 'items.weight'"),
    (ids([2, 1], [1, 2.5]), "input 'ids': Expected `int`, got `float`"),
    (ids([2, 1], [1, "2"]), "got `str`"),
    (ids([2, 1], [1, True]), "got `bool`"),
    (ids([2, 1], [1, 2**32 + 1], "INT32"), "out of bounds for int32"),
    (ids([2, 1], [1, 2**64 + 1]), "input 'ids'"),
    (ids([2, 1], [1, 2], "FP32"), "'ids' must be torch.int64"),
    (ids([2, 1], ["a", "b"], "BYTES"), "the datatype must be one of"),
    (ids([2, 1], [1, 2, 3]), "has 2 values, but the data has 3"),
    (ids([2, 2], [[1], [2, 3, 4]]), "does not have the shape [2, 2]"),
    (ids([3, 1], [1, 2, 3]), "to go with 'ids'"),
    (ids([2], [1, 2]), "must have 2 dimensions"),
    (ids([-1, 1], [1, 2]), ">= 0"),
    (ids([1] * 33, [1]), "length <= 32"),
    (ids([2, 1]), "either 'data' or"),
    (ids([2, 1], binary_data_size=8), "takes 16 bytes, not 8"),
    (ids([2, 1], binary_data_size=16), "the body has only 0 left"),
    (ids([2**40, 2**40], binary_data_size=16), "the limit of 1,000 values"),
    (ids([2**40, 0], []), "the limit of 1,000 values"),
    (ids([2, 1], [[]] * 10_000), "the limit of 1,000 values"),
    (
        message(tensor("ids", "INT64", [300, 1], ONES), tensor("prices", "FP32", [300], ONES)),
        "ask for binary data",
    ),
]


@pytest.mark.parametrize(("body", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_request_gets_a_400_with_the_cause(client, body, cause):
    status, reply = client.ask(INFER, body)
    assert status == 400 and cause in reply["error"]
    assert client.metric("pmt_pending") == 0


def test_binary_data_must_add_up(client):
    text = json.dumps(ids([2, 3], binary_data_size=48)).encode()
    body = text + IDS.numpy().tobytes()

    def ask(body, length):
        return client.ask(INFER, body, {"inference-header-content-length": str(length)})

    assert ask(body, len(text)) == (200, client.infer())
    assert "1 bytes that belong to no input" in ask(body + b"0", len(text))[1]["error"]
    assert "only 47 left" in ask(body[:-1], len(text))[1]["error"]
    assert [ask(body, length)[0] for length in (-1, "x", 0, len(body) + 1)] == [400] * 4


def test_a_large_body_is_refused_before_it_is_sent(client):
    with client.connect() as connection:
        connection.request("POST", INFER, headers={"content-length": str(2**40)})
        status, reply = read(connection)
    assert status == 413 and "100,000 bytes" in reply["error"]


def test_the_limit_holds_for_chunked_and_compressed_bodies(client):
    assert client.ask(INFER, iter([b" " * 60_000] * 2))[0] == 413
    zipped = {"content-encoding": "gzip"}
    assert client.ask(INFER, gzip.compress(b" " * 10**6), zipped)[0] == 413
    good = gzip.compress(json.dumps(message()).encode())
    assert [client.ask(INFER, x, zipped)[0] for x in (good, good[:-1], b"{}")] == [200, 400, 400]
    assert client.ask(INFER, good, {"content-encoding": "br"})[0] == 415


def test_no_request_chooses_what_is_loaded(client):
    for path in "model/versions/9", "model/versions/..%2F9", "9", "..%2F9":
        assert client.ask(f"/v2/models/{path}/infer", message())[0] == 404
    assert client.ask("/v2/repository/models/9/load", {}) == (404, {"error": "Not Found"})
    assert client.ask(INFER) == (405, {"error": "Method Not Allowed"})
    assert client.infer()["model_version"] == "10" and client.metric("pmt_updates") == 0


def test_overload_gets_a_503_while_probes_are_answered(serve, chain):
    client = serve(chain.folder, max_pending=2)
    with client.half_sent() as finish, client.half_sent():
        status, reply = client.ask(INFER, message())
        assert status == 503 and "limit of 2" in reply["error"]
        assert client.ask("/v2/health/ready")[0] == 200
        assert finish()[0] == 200
    wait_until(lambda: client.metric("pmt_pending") == 0)  # a client that leaves frees its place
    counts = [client.metric(f'pmt_requests_total{{code="{code}"') for code in (200, 400, 503)]
    assert counts == [1, 1, 1] and client.metric("pmt_request_seconds_count") == 1


def test_a_stalled_client_loses_its_place(client, monkeypatch):
    monkeypatch.setattr("pmt.server.bodies.BODY_SECONDS", 0.05)
    assert client.ask(INFER, b"{", {"content-length": "2"})[0] == 408
    assert client.metric("pmt_pending") == 0


def test_a_failure_of_the_model_is_a_logged_500(client, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no memory")

    monkeypatch.setattr(pmt.serving.Version, "run", fail)
    status, reply = client.ask(INFER, message())
    assert status == 500 and "no memory" in reply["error"] and "no memory" in caplog.text


@pytest.mark.parametrize(
    "options", [{"name": "a/b"}, {"poll": 0}, {"max_pending": -1}, {"storage": pmt.Host()}]
)
def test_bad_options_are_refused(chain, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        create_app(chain.folder, **options)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.bias = pmt.Embedding(10, 4), nn.Parameter(torch.randn(5))

    def forward(self, ids, gathered, selected, classes, divisor):
        parts = self.bias.gather(0, gathered), self.bias.index_select(0, selected)
        return self.items(ids // divisor), *parts, nn.functional.one_hot(classes, 5)


def test_a_value_that_torch_s_own_ops_refuse_gets_a_400(serve, tmp_path):
    good = dict.fromkeys(["ids", "gathered", "selected", "classes", "divisor"], 1)
    pmt.export(Positions(), [torch.tensor([1, 2]) for _ in good], tmp_path / "export", check=False)
    client = serve(tmp_path / "export")
    for change, cause in [
        ({"gathered": 5}, "index 5 is out of bounds"),
        ({"selected": 5}, "out of"),
        ({"classes": 5}, "Class values"),
        ({"classes": -1}, "Class values"),
        ({"divisor": 0}, "ZeroDivisionError"),
    ]:
        inputs = [tensor(name, "INT64", [2], [1, x]) for name, x in (good | change).items()]
        status, reply = client.ask(INFER, {"inputs": inputs})
        assert (status, cause in str(reply)) == (400, True), (change, reply)
