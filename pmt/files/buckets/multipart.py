"""Uploading a large file in parts.

A server may take minutes to complete such an upload, so a timeout cannot tell a busy server from
a dead one. Instead, each call runs in a thread, and while it is slow the caller asks the server
whether the file exists. That short request fails in the usual time if the server is dead.
"""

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
        # The thread may be abandoned. It uses only a plain lock, as `parallel` does.
        busy, errors, ended = _thread.allocate_lock(), list[BaseException](), False

        def run() -> None:
            try:
                with request():
                    call()
            except BaseException as error:
                errors.append(error)
            busy.release()

        limit, start = timeouts * settings.timeout, time.monotonic()
        busy.acquire()
        _thread.start_new_thread(run, ())
        while True:
            ended = ended or busy.acquire(timeout=settings.timeout / 2)
            if (ended and not errors) or exists():
                return
            waited = time.monotonic() - start
            if errors:
                # A repeated completion finds no upload while the first one is still at work.
                may_appear = "NoSuchUpload" in str(errors[0]) and waited > settings.timeout
                if not may_appear or waited > limit:
                    raise errors[0]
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
