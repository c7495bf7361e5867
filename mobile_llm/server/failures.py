"""Errors with their status, in OpenAI's shape unless a protocol has its own."""

import asyncio
import json
import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from mobile_llm.apps.parameters import ParameterError, UnknownModelError
from mobile_llm.engine.turns import PromptTooLongError
from mobile_llm.errors import DeviceError, MobileLLMError
from mobile_llm.power.governor import Governor

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Failure(MobileLLMError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None, retry_after: int = 0
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = {"Retry-After": str(retry_after)} if retry_after else {}
        if status == 401:
            self.headers["WWW-Authenticate"] = "Bearer"

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, Failure):
            return error
        if isinstance(error, HTTPException):
            failure = cls(error.status_code, f"{error.detail}. Try POST /v1/chat/completions or GET /v1/models.")
            failure.headers.update(error.headers or {})  # a 405 must say what is allowed
            return failure
        if isinstance(error, ParameterError):
            return cls(404 if isinstance(error, UnknownModelError) else 400, str(error), error.code, error.param)
        if isinstance(error, PromptTooLongError):
            return cls(400, str(error), "context_length_exceeded")
        if isinstance(error, MobileLLMError):
            return cls(500 if isinstance(error, DeviceError) else 400, str(error))
        # The error's own text may quote a prompt, so only its kind and place are logged.
        kind, place = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger("mobile_llm").error("A request failed with %s:\n%s", kind, place)
        return cls(500, f"The server failed with {kind}. Please report what its terminal shows.")

    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


async def check_device(governor: Governor) -> None:
    if refusal := await asyncio.to_thread(governor.refusal):
        raise Failure(503, refusal.reason, "device_unavailable", retry_after=refusal.retry_after)


def invalid(param: str, message: str) -> Failure:
    return Failure(400, message, param=param)


def json_response(value: object, status: int = 200) -> Response:
    """In ASCII: what a client sent may hold half a surrogate pair, which has no UTF-8 form."""
    return Response(json.dumps(value), status, media_type="application/json")
