"""The Ray that pmt starts when the user has none. Every use of Ray's private parts is here.

Ray's defaults suit a cluster: it listens on the network, asks cloud metadata addresses where it
runs, reports usage and keeps a token in the user's home. This instance does none of that.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from unittest import mock

import ray
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

# Ray's sockets lie 70 characters below its folder, and a socket's path may have about 104.
_MAX_PARENT_LENGTH = 20


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keep the Ray nodes that start in this block, and their workers, to this machine."""
    ray_constants.ENABLE_RAY_CLUSTER = False
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this selects the loopback address
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",
        RAY_AUTH_MODE="token",  # other users of this machine can reach the loopback address too
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    # Ray may have read the last two before.
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
    # The API server probes for a cloud even with the dashboard and the usage reports switched off.
    with mock.patch.object(services, "start_api_server", return_value=(None, None)):
        yield


def start() -> None:
    """Start a private Ray that ends with this program."""
    if threading.current_thread() is threading.main_thread():
        return _start()
    # Linux ends Ray's processes with the thread that started them, so that one must stay.
    started: Future[None] = Future()

    def start_and_stay() -> None:
        try:
            started.set_result(_start())  # type: ignore[func-returns-value]
        except BaseException as error:
            return started.set_exception(error)
        threading.Event().wait()

    threading.Thread(target=start_and_stay, name="pmt-ray", daemon=True).start()
    started.result()


def _start() -> None:
    short = len(tempfile.gettempdir()) <= _MAX_PARENT_LENGTH
    folder = tempfile.mkdtemp(prefix="pmt-", dir=None if short else "/tmp")
    atexit.register(_stop, folder, os.getpid())
    with quiet():
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            object_store_memory=256 << 20,  # rows do not travel through it
            _temp_dir=folder,
        )


def _stop(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        ray.shutdown(wait_for_processes=True)
        shutil.rmtree(folder, ignore_errors=True)
