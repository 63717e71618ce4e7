"""`pmt serve`: runs the app in uvicorn, until a signal ends it."""

import contextlib
import logging
import signal
import socket
import sys
from typing import Any

import uvicorn

import pmt
from pmt.ctr import terminal
from pmt.server.app import create_app

_DRAIN_SECONDS = 25  # less than the 30 that Kubernetes waits before it kills


def serve(path: str, host: str, port: int, shards: int, **options: Any) -> None:
    with contextlib.ExitStack() as stack:
        # Bound first, so that a taken port fails at once. It listens only once the model is ready.
        listener = stack.enter_context(_bound(host, port))
        _log_to_stderr(stack)
        storage = stack.enter_context(pmt.Sharded(shards)) if shards else None
        app = stack.enter_context(create_app(path, storage=storage, **options))
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,  # a load balancer's is often 60, and it should close first
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        # After its last reply uvicorn raises the signal again, which must let the shards close.
        earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        stack.callback(signal.signal, signal.SIGTERM, earlier)
        listener.listen(config.backlog)
        address, port = listener.getsockname()[:2]
        terminal.say(f"listening on http://{f'[{address}]' if ':' in address else address}:{port}")
        uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        try:
            # With the protocol named, asyncio turns Nagle's algorithm off for each connection.
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4 first
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise pmt.Error(f"cannot listen on {host}, port {port}: {error}") from None
        on_failure.pop_all()
    return listener


def _log_to_stderr(stack: contextlib.ExitStack) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("pmt: %(asctime)s %(levelname)s %(message)s"))
    for name, level in ("pmt.server", logging.INFO), ("uvicorn", logging.WARNING):
        logger = logging.getLogger(name)
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.setLevel(level)
        logger.addHandler(handler)
