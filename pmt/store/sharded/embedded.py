"""The Ray that pmt starts when the user has none.

Ray's defaults suit a cluster: it listens on the network, asks cloud metadata addresses where it
runs, reports usage and keeps a token in the user's home. This instance does none of that.
"""

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import ray

from pmt.store.sharded import ray_internals

_TOKEN = secrets.token_hex(32)

# Ray adds 70 characters to its folder for a socket's path, which is limited to about 104.
_MAX_PARENT_LENGTH = 20

# Waits for the program to end, then kills Ray's agents and removes Ray's folder. It is given
# pidfds, because another process could be given a dead one's PID.
_CLEANER = """
import contextlib, select, shutil, signal, sys
program, *agents = map(int, sys.argv[2:])
watch = select.poll()
watch.register(program)
watch.poll()
for agent in agents:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(agent, signal.SIGKILL)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set environment variables for the length of a block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def quiet_options() -> Iterator[dict[str, Any]]:
    """Confine the Ray nodes that start in this block to loopback. The head must get the options."""
    # Ray's API server asks cloud metadata addresses, even with the dashboard and usage reports off,
    # and has no switch. But given a port that it cannot bind, Ray logs that and runs without it.
    logger = ray_internals.services_logger
    logger.addFilter(unrelated := lambda record: not isinstance(record.msg, OverflowError))
    try:
        with environment(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this selects loopback
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="disabled",
            RAY_AUTH_MODE="token",  # other users of this machine can reach loopback too
            RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN", _TOKEN),
        ):
            ray_internals.reload_settings()
            yield {"include_dashboard": False, "dashboard_port": -1}
    finally:
        logger.removeFilter(unrelated)


def start() -> None:
    """Start a private Ray that ends with this program."""
    if threading.current_thread() is threading.main_thread():
        return _start()
    # Ray's processes are killed when the thread that started them ends, so use one that never does.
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
    with quiet_options() as options:
        ray.init(
            address="local",
            # Ray would round half a CPU down to none, and then run nothing that asks for one.
            num_cpus=max(1, int(ray_internals.usable_cpus())),
            logging_level=logging.ERROR,
            object_store_memory=256 << 20,  # rows do not travel through it
            _temp_dir=folder,
            **options,
        )
    with contextlib.suppress(AttributeError, OSError):  # this needs Linux 5.3
        _start_cleaner(folder)


def _start_cleaner(folder: str) -> None:
    """Clean up after a SIGKILL, which leaves Ray's logs, and its two agents for a minute."""
    agents = ray_internals.psutil.Process(ray_internals.raylet_pid()).children()
    processes = [os.pidfd_open(pid) for pid in (os.getpid(), *(agent.pid for agent in agents))]
    command = [sys.executable, "-I", "-S", "-c", _CLEANER, folder, *map(str, processes)]
    nowhere: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    cleaner = subprocess.Popen(command, pass_fds=processes, start_new_session=True, **nowhere)
    atexit.register(cleaner.poll)  # keeps the Popen alive, to avoid a ResourceWarning
    for process in processes:
        os.close(process)


def _stop(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        ray.shutdown(wait_for_processes=True)
        shutil.rmtree(folder, ignore_errors=True)
