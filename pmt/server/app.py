"""The ASGI app: its routes, and how a request is admitted, scored and answered."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import re
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import pmt
from pmt.ctr.predict import predict_rows
from pmt.ctr.schema import LogError
from pmt.server import protocol
from pmt.server.bodies import decompress, read_body
from pmt.server.follower import Follower, Serving
from pmt.server.metrics import ServerMetrics

_log = logging.getLogger("pmt.server")

_THREADS = 4  # torch spreads each request over the cores; a few more overlap parsing and waits

# How some of torch's ops word a `RuntimeError` for a bad index or divisor, as a request may give.
_BAD_VALUE = re.compile(r"out of (DATA )?bounds|Class values must|ZeroDivisionError")

_Scorer = Callable[[Serving, bytes, Headers], Response]


def create_app(
    path: str | os.PathLike[str],
    *,
    name: str = "model",
    storage: pmt.Sharded | None = None,
    poll: float = 0.5,
    max_bytes: int = 32 << 20,
    max_values: int = 1 << 21,
    max_pending: int = 128,
) -> ServerApp:
    """Load an export, and give the ASGI app that `pmt serve` runs. It needs the `serve` extra.

    The app is ready at once and needs no lifespan events, so it can be mounted in another. A
    thread follows `path` until the app is closed or dropped. Make the app in the process that
    runs it, after any fork.

    Args:
        path: The folder or URL of an export, of a run of `pmt train`, or of a folder of either
            whose names are numbers. The highest that loads is served.
        name: The model's name in the routes.
        storage: Shards to hold the tables, which the caller closes. By default they are mapped.
        poll: Seconds between two looks at `path`.
        max_bytes: The largest body, before and after it is decompressed.
        max_values: The most values in a request's inputs, and in a reply's JSON.
        max_pending: How many requests may be in progress before others get a 503.

    Returns:
        A Starlette app, which also has `close()` and is a context manager.

    Raises:
        pmt.CheckpointError: `path` has no export that loads.
        pmt.ShardError: The shards cannot be started.
        TypeError: `storage` is not a `pmt.Sharded`.
        ValueError: `name` does not fit in a URL, or a limit or `poll` is not positive.

    Example:
        >>> from pmt.server import create_app
        >>> _ = pmt.export(pmt.Embedding(100, 8), (torch.tensor([3, 1, 4]),), "exports/1")
        >>> app = create_app("exports", name="items")
        >>> app.close()
    """
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ValueError(f"a model's name has letters, digits, '_', '.' and '-', unlike {name!r}")
    limits = {"max_bytes": max_bytes, "max_values": max_values, "max_pending": max_pending}
    for option, value in {"poll": poll, **limits}.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{option} must be a positive number, not {value!r}")
    return ServerApp(_Endpoints(name, Follower(path, storage, poll), **limits))


class ServerApp(Starlette):
    """What `create_app` returns."""

    def __init__(self, endpoints: _Endpoints) -> None:
        super().__init__(routes=endpoints.routes(), exception_handlers={HTTPException: _refusal})
        self._stop = weakref.finalize(self, endpoints.follower.stop)

    def close(self) -> None:
        """Stop following the path. The version that is being served stays."""
        self._stop()

    def __enter__(self) -> ServerApp:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Endpoints:
    def __init__(
        self, name: str, follower: Follower, max_bytes: int, max_values: int, max_pending: int
    ) -> None:
        self._name, self.follower = name, follower
        self._max_bytes, self._max_values, self._max_pending = max_bytes, max_values, max_pending
        self._pending = 0  # only the event loop changes it
        self._threads = ThreadPoolExecutor(_THREADS, "pmt-server")
        self._metrics = ServerMetrics(name, follower)
        self._metrics.pending.set_function(lambda: self._pending)

    def routes(self) -> list[Route]:
        routes = []
        for model in "/v2/models/{name}", "/v2/models/{name}/versions/{version}":
            routes += [
                Route(f"{model}/infer", partial(self._score, self._infer), methods=["POST"]),
                Route(f"{model}/predict", partial(self._score, self._predict), methods=["POST"]),
                Route(f"{model}/ready", self._ready),
                Route(model, self._model_metadata),
            ]
        return [
            *routes,
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/metrics", self._scrape),
        ]

    async def _live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, request: Request) -> Response:
        ready = not self._addressed(request).lost
        return JSONResponse({"name": self._name, "ready": ready}, 200 if ready else 503)

    async def _server_metadata(self, request: Request) -> Response:
        extensions = ["binary_tensor_data"]
        return JSONResponse({"name": "pmt", "version": pmt.__version__, "extensions": extensions})

    def _model_metadata(self, request: Request) -> Response:
        """Starlette calls it in a thread: an older export is run to learn its outputs."""
        serving = self._addressed(request)
        try:
            inputs, outputs = (
                [protocol.describe(each.name, each.dtype, each.shape) for each in tensors]
                for tensors in (serving.model.inputs, serving.model.outputs)
            )
        except (ValueError, pmt.Error) as error:
            raise HTTPException(500, str(error)) from None
        about = {"name": self._name, "versions": [serving.version], "platform": "pmt_export"}
        return JSONResponse({**about, "inputs": inputs, "outputs": outputs})

    async def _scrape(self, request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), headers={"content-type": kind})

    def _addressed(self, request: Request) -> Serving:
        """The version being served, unless the request names another. Names are only compared."""
        serving, named = self.follower.current, request.path_params
        if named.get("name", self._name) != self._name:
            raise HTTPException(404, f"the model is '{self._name}', not {named['name']!r:.200}")
        if named.get("version", serving.version) != serving.version:
            problem = f"version {serving.version} is being served, not {named['version']!r:.200}"
            raise HTTPException(404, problem)
        return serving

    async def _score(self, scorer: _Scorer, request: Request) -> Response:
        started = time.perf_counter()
        try:
            response = await self._admit(scorer, request)
        except HTTPException as error:
            response = await _refusal(request, error)
        self._metrics.record(response.status_code, time.perf_counter() - started)
        return response

    async def _admit(self, scorer: _Scorer, request: Request) -> Response:
        if self._pending >= self._max_pending:
            raise _unavailable(f"the server is busy with its limit of {self._max_pending} requests")
        self._pending += 1
        try:
            body = await read_body(request, self._max_bytes)
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, self._answer, scorer, request, body)
        finally:
            self._pending -= 1

    def _answer(self, scorer: _Scorer, request: Request, body: bytes) -> Response:
        """Runs in a thread, so that probes and refusals never wait for the model."""
        serving, headers = self._addressed(request), request.headers
        body = decompress(body, headers.get("content-encoding", "identity"), self._max_bytes)
        try:
            return scorer(serving, body, headers)
        except (ValueError, TypeError, IndexError, LogError) as error:
            raise HTTPException(400, str(error)) from None
        except pmt.ShardError as error:
            serving.lost = True  # so the follower loads it again
            raise _unavailable(str(error)) from None
        except Exception as error:
            if isinstance(error, RuntimeError) and _BAD_VALUE.search(str(error)):
                raise HTTPException(400, f"the model refused a value: {error}") from None
            _log.exception("version %s failed on a request", serving.version)
            raise HTTPException(500, f"the model raised {error!r}") from None

    def _infer(self, serving: Serving, body: bytes, headers: Headers) -> Response:
        model, limit = serving.model, self._max_values
        text, binary = protocol.split(body, headers.get(protocol.JSON_LENGTH))
        request = protocol.parse(text, protocol.InferenceRequest, limit)
        inputs = protocol.read_inputs(request, binary, [each.name for each in model.inputs], limit)
        outputs, parts = protocol.write_outputs(request, model.run(inputs), limit)
        return self._reply(serving, request.id, {"outputs": outputs}, parts)

    def _predict(self, serving: Serving, body: bytes, headers: Headers) -> Response:
        request = protocol.parse(body, protocol.RowsRequest, self._max_values)
        probabilities = predict_rows(serving.model, request.rows, self._max_values)
        return self._reply(serving, request.id, {"probabilities": probabilities})

    def _reply(
        self,
        serving: Serving,
        request_id: str | None,
        results: Mapping[str, Any],
        binary: Sequence[memoryview] = (),
    ) -> Response:
        message = {
            "model_name": self._name,
            "model_version": serving.version,
            "parameters": {"checksum": serving.model.checksum},
            **({} if request_id is None else {"id": request_id}),
            **results,
        }
        text = protocol.to_json(message)
        if not binary:
            return Response(text, media_type="application/json")
        headers = {protocol.JSON_LENGTH: str(len(text))}
        return Response(b"".join([text, *binary]), 200, headers, "application/octet-stream")


def _unavailable(reason: str) -> HTTPException:
    return HTTPException(503, reason, {"retry-after": "1"})


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    text = protocol.to_json({"error": error.detail})
    return Response(text, error.status_code, error.headers, "application/json")
