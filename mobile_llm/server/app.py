"""The routes."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from mobile_llm.apps.documents.library import Library
from mobile_llm.apps.parameters import check_model, model_names
from mobile_llm.engine.llm import LLM
from mobile_llm.server import openai
from mobile_llm.server.body import MAX_BYTES_WITH_PICTURES, read_object
from mobile_llm.server.chat_routes import ChatRoutes
from mobile_llm.server.embedding_routes import EmbeddingRoutes
from mobile_llm.server.failures import Failure, json_response
from mobile_llm.server.handlers import complete
from mobile_llm.server.jobs import Job, Jobs
from mobile_llm.server.protocol import Endpoint
from mobile_llm.server.streaming import CompletionResponse


class App:
    def __init__(self, llm: LLM, jobs: Jobs, defaults: Mapping[str, Any], library: Library) -> None:
        self.llm, self.jobs, self.defaults = llm, jobs, defaults
        self.names = model_names(llm)
        self.card = {"id": llm.name, "object": "model", "created": int(time.time()), "owned_by": "mobile-llm"}
        self.router = Router(
            [
                *(Route(each.path, partial(self.accept, each), methods=["POST"]) for each in openai.ENDPOINTS),
                *EmbeddingRoutes(library.embedder.get).routes(),
                Route("/v1/models", self.models),
                Route("/v1/models/{name:path}", self.model),
                Route("/health", self.health),
                *ChatRoutes(llm, jobs, defaults, self.check_device, library).routes(),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Told that it has an app around it, the router raises its 404 and 405, and they get OpenAI's shape.
        await self.router({**scope, "app": self}, receive, send)

    async def accept(self, endpoint: Endpoint, http: Request) -> Response:
        body = await read_object(http, MAX_BYTES_WITH_PICTURES)
        read = await run_in_threadpool(endpoint.read, body, self.names)  # it compiles the schemas
        request = read.with_defaults(self.defaults)
        await self.check_device()
        jobs = [Job(partial(complete, self.llm, request.choice(index))) for index in range(request.choices)]
        return CompletionResponse(self.jobs, endpoint.format(self.llm, request, jobs))

    async def check_device(self) -> None:
        if refusal := await run_in_threadpool(self.llm.governor.refusal):
            raise Failure(503, refusal.reason, "device_unavailable", retry_after=refusal.retry_after)

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self.card]})

    async def model(self, request: Request) -> Response:
        check_model(request.path_params["name"], self.names)
        return json_response(self.card)

    async def health(self, request: Request) -> Response:
        llm, readings = self.llm, self.llm.governor.readings()
        return json_response(
            {
                "status": "busy" if self.jobs.running else "idle",
                "paused": llm.governor.paused,
                "waiting": self.jobs.waiting,
                "model": llm.name,
                "context": llm.context,
                "device": {"name": llm.info.gpu or "CPU", **asdict(llm.info)},
                "tokens_per_second": self.jobs.speed,
                "temperature": readings.temperature,
                "battery": readings.battery_percent,
                "plugged": readings.plugged,
            }
        )
