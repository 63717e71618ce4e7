"""Uploading a large file in parts.

A server may take minutes to complete such an upload, so a timeout cannot tell a busy server from
a dead one. Instead, each call runs in a thread, and while it is slow the caller asks the server
whether the file exists. That short request fails in the usual time if the server is dead.
"""

from __future__ import annotations

import _thread
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from pmt.errors import CheckpointError
from pmt.files.buckets import client
from pmt.files.location import Unreachable

PART_TIMEOUTS = 4  # enough for a second try of a part that got no answer


def upload(
    url: str,
    settings: client.Settings,
    name: str,
    parts: Iterable[bytes],
    part_bytes: int,
    exists: Callable[[], bool],
) -> None:
    """Write a file whose name has never been used, so that it is whole as soon as it `exists`."""
    request = partial(client.request, url, settings._replace(long_timeouts=True), "write", name)
    with request() as store:
        from obstore import open_writer

        file = open_writer(store, name, buffer_size=part_bytes, max_concurrency=2)

    def watched(call: Callable[[], object], timeouts: int) -> None:
        def run() -> None:
            with request():
                call()

        limit, start, running = timeouts * settings.timeout, time.monotonic(), _Call(run)
        while True:
            ended = running.wait(settings.timeout / 2)
            if (ended and not running.error) or exists():
                return
            waited = time.monotonic() - start
            if running.error:
                # A repeated completion finds no upload while the first one is still at work.
                may_appear = "NoSuchUpload" in str(running.error) and waited > settings.timeout
                if not may_appear or waited > limit:
                    raise running.error
                time.sleep(settings.timeout / 2)
            elif waited > limit:
                raise Unreachable(
                    f"cannot write {url}/{name}: the server did not finish the upload within "
                    f"{limit:g} s, which is {timeouts} times {client.TIMEOUT}"
                )

    try:
        for part in parts:
            watched(partial(file.write, part), PART_TIMEOUTS)
    except BaseException as error:
        abort = partial(file.__exit__, type(error), None, None)  # frees the parts on the server
        if not isinstance(error, Unreachable):
            with suppress(CheckpointError):
                watched(abort, 1)
        raise
    watched(file.close, client.COMPLETION_TIMEOUTS)


class _Call:
    """A call in a thread that may be abandoned. It uses only a plain lock, as `parallel` does."""

    def __init__(self, call: Callable[[], object]) -> None:
        self.error: BaseException | None = None
        self._ended, self._busy = False, _thread.allocate_lock()
        self._busy.acquire()
        _thread.start_new_thread(self._run, (call,))

    def _run(self, call: Callable[[], object]) -> None:
        try:
            call()
        except BaseException as error:
            self.error = error
        self._busy.release()

    def wait(self, seconds: float) -> bool:
        """Whether the call has ended."""
        self._ended = self._ended or self._busy.acquire(timeout=seconds)
        return self._ended
