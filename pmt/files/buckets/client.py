"""The obstore client for object stores: its timeouts, retries and error messages."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import quote

from pmt.errors import CheckpointError
from pmt.files.buckets import environment
from pmt.files.location import Missing, Unreachable

TIMEOUT = "PMT_URL_TIMEOUT"
COMPLETION_TIMEOUTS = 30  # S3 may take minutes to join the parts of an upload

_SECRET = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS)")


class Conflict(CheckpointError):
    """A conditional write was refused: its condition is false, or it met another request."""


class Settings(NamedTuple):
    """The settings that are sent to shards. They hold no credentials: each process has its own."""

    timeout: float  # of one request, in seconds
    own_endpoint: bool  # whether the environment names a server in place of the cloud's
    retry: bool = True
    long_timeouts: bool = False  # for multipart uploads, whose caller watches the server meanwhile

    @property
    def retry_seconds(self) -> float:
        """Long enough that a request that times out gets a second try."""
        return 1.5 * self.timeout

    @classmethod
    def from_environment(cls, url: str) -> Settings:
        try:
            timeout = float(os.environ.get(TIMEOUT, 20))
        except ValueError:
            timeout = math.nan
        if not 0 < timeout < 1e6:
            raise CheckpointError(f"{TIMEOUT} must be a positive number of seconds")
        return cls(timeout, environment.has_own_endpoint(url))


@contextmanager
def request(url: str, settings: Settings, action: str, name: str = "") -> Iterator[Any]:
    """Yield obstore's store for a URL, and turn its errors into pmt's.

    The original errors are not chained, since their text can hold credentials.
    """
    try:
        from obstore import exceptions
    except ImportError:
        raise CheckpointError(
            f"{url} needs pmt's 'urls' extra, which is obstore: pip install obstore"
        ) from None
    if _first_user() != os.getpid():
        raise CheckpointError(
            f"cannot reach {url} in a process that was forked after its parent had used a URL, "
            "since obstore would wait for ever for its threads; start the process with 'spawn'"
        )
    where = f"{url}/{name}".rstrip("/")
    try:
        yield _connect(url, settings, frozenset(environment.variables().items()))
    except (exceptions.BaseError, OSError, NotImplementedError) as error:
        text = str(error)
        failure = f"cannot {action} {where}: {_without_secrets(text)}"
        if isinstance(error, exceptions.PreconditionError | exceptions.AlreadyExistsError):
            raise Conflict(failure) from None
        if isinstance(error, FileNotFoundError | exceptions.NotFoundError) and action == "read":
            raise Missing(f"{where} is missing") from None
        if re.search(r"error sending request|timed ?out|body error", text, re.IGNORECASE):
            raise Unreachable(
                f"cannot {action} {where}: the server is gone, or did not answer within "
                f"{settings.timeout:g} s ({TIMEOUT}): {_without_secrets(text)}"
            ) from None
        hint = "; an http:// endpoint needs AWS_ALLOW_HTTP=true" * ("BadScheme" in text)
        raise CheckpointError(failure + hint) from None


@functools.cache
def _first_user() -> int:
    """The PID of the process that first used a URL. A forked child inherits the cached value."""
    return os.getpid()


@functools.lru_cache(maxsize=32)
def _connect(url: str, settings: Settings, variables: object) -> Any:
    """Cached to reuse connections. `variables` is in the key, so new credentials take effect."""
    from obstore.store import from_url

    timeout = timedelta(seconds=settings.timeout)
    # Once it is given any option of its HTTP client, obstore reads none from the environment.
    options: Any = environment.http_options(url)
    options["timeout"] = timeout
    retries: Any = {
        "max_retries": 200 if settings.retry else 0,
        "retry_timeout": timedelta(seconds=settings.retry_seconds),
        "backoff": {"init_backoff": timeout / 200, "max_backoff": timeout / 4, "base": 2},
    }
    if settings.long_timeouts:
        # A completion must not run out of time, since obstore then aborts the upload. S3 sends
        # spaces while it works, which restart `read_timeout`; a silent server is asked again.
        # Errors that come at once use up the retries about as fast as they do for other requests.
        longest = (COMPLETION_TIMEOUTS + 2) * timeout  # so that the caller gives up first
        options |= {"timeout": longest, "read_timeout": 3 * timeout}
        backoff = {"init_backoff": timeout / 40, "max_backoff": timeout / 10, "base": 2}
        retries = {"max_retries": 25, "retry_timeout": longest, "backoff": backoff}
    return from_url(quote(url, safe=":/@"), client_options=options, retry_config=retries)


def _without_secrets(text: str) -> str:
    """Shorten an error to drop its secrets: URLs may be signed, and replies may quote requests."""
    code = re.search(r"<Code>(\w+)</Code>", text)
    gist = re.split(r"[\n<{]", text, maxsplit=1)[0]
    gist = re.sub(r"(\w+://)(?:\S*@)?([^\s/?]*)\S*", r"\1\2", gist)
    for name, value in environment.variables().items():
        if _SECRET.match(name) and len(value) > 3:
            gist = gist.replace(value, f"${name}")
    return gist.rstrip(": ") + (f": {code[1]}" if code else "")
