"""Reading a request's body within limits of size and time."""

import asyncio
import zlib

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

BODY_SECONDS = 20.0  # a stalled client must not keep its place, or hold up a shutdown


async def read_body(request: Request, max_bytes: int) -> bytes:
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and int(stated) > max_bytes:
        raise _too_large(max_bytes)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                if (size := size + len(chunk)) > max_bytes:
                    raise _too_large(max_bytes)
                chunks.append(chunk)
    except TimeoutError:
        problem = f"the body did not arrive within {BODY_SECONDS:g} seconds"
        raise HTTPException(408, problem, {"connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(400, "the client left before it had sent the body") from None
    return b"".join(chunks)


def decompress(body: bytes, encoding: str, max_bytes: int) -> bytes:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise HTTPException(415, "the content-encoding must be gzip or deflate, or be left out")
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # takes the header of either
    try:
        body = stream.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
    if len(body) > max_bytes:
        raise _too_large(max_bytes)
    if not stream.eof or stream.unused_data:
        raise HTTPException(400, f"the body is not one whole {encoding} stream")
    return body


def _too_large(max_bytes: int) -> HTTPException:
    return HTTPException(413, f"the body has more than the limit of {max_bytes:,} bytes")
