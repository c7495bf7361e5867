"""A request's JSON body, within limits of size and time."""

import asyncio
import json
import re
from typing import Any, NoReturn

from starlette.requests import Request

from mobile_llm.server.failures import Failure

MAX_BYTES = 2 * 1024 * 1024
MAX_BYTES_WITH_PICTURES = 64 * 1024 * 1024
PICTURE = re.compile(rb'"[\w+/\\=:;,.-]{4096,}+"')  # a string that may be one, in base64
PATIENCE_SECONDS = 30.0  # for a client to send its body, and to take each part of a stream


async def read_object(request: Request, limit: int = MAX_BYTES) -> dict[str, Any]:
    """Whatever the limit, only base64 may take it past MAX_BYTES: all else costs far more to parse and to tokenize."""

    def check(size: int) -> None:
        if size > limit:
            raise Failure(413, f"The request has more than {limit} bytes. Send less.", "request_too_large")

    check(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for chunk in request.stream():
                data += chunk
                check(len(data))
        if len(data) - sum(found.end() - found.start() for found in PICTURE.finditer(data)) > MAX_BYTES:
            raise Failure(413, f"The request has more than {MAX_BYTES} bytes of text. Send less.", "request_too_large")
        value = json.loads(data.decode("utf-8-sig"), parse_constant=not_json)
    except TimeoutError:
        raise Failure(408, f"The body did not arrive within {PATIENCE_SECONDS:.0f} s. Send it again.") from None
    except RecursionError:
        raise Failure(400, "The body is nested too deeply. Flatten it.") from None
    except ValueError as error:
        raise Failure(400, f"The body is not JSON in UTF-8: {error}. Correct it.") from None
    if not isinstance(value, dict):
        raise Failure(400, 'The body is not a JSON object. Send one like {"messages": [...]}.')
    return value


def not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON number")
