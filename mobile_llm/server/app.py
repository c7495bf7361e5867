"""The routes."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from mobile_llm.apps.documents.library import Library
from mobile_llm.apps.parameters import TEXT, Parameters, UnknownModelError
from mobile_llm.engine.llm import LLM
from mobile_llm.server import anthropic, ollama, openai, responses
from mobile_llm.server.body import MAX_BYTES_WITH_PICTURES, read_object
from mobile_llm.server.chat_routes import ChatRoutes
from mobile_llm.server.embedding_routes import EmbeddingRoutes
from mobile_llm.server.failures import Failure, check_device, json_response
from mobile_llm.server.handlers import complete
from mobile_llm.server.jobs import Job, Jobs
from mobile_llm.server.models import Models, Slot
from mobile_llm.server.protocol import CompletionRequest, Endpoint, Json, timestamp
from mobile_llm.server.streaming import CompletionResponse

ENDPOINTS = [*openai.ENDPOINTS, *responses.ENDPOINTS, *anthropic.ENDPOINTS, *ollama.ENDPOINTS]
ERROR_BODIES = {ollama.PREFIX: ollama.error_body, anthropic.PATH: anthropic.error_body}


def error_response(failure: Failure, path: str) -> Response:
    """In the shape of the path's protocol."""
    body = next((body for prefix, body in ERROR_BODIES.items() if path.startswith(prefix)), Failure.body)
    response = json_response(body(failure), failure.status)
    response.headers.update(failure.headers)
    return response


class App:
    """Without a `library` there is no chat page, and no route to the saved chats."""

    def __init__(self, models: Models, jobs: Jobs, defaults: Mapping[str, Any], library: Library | None) -> None:
        self.models, self.jobs, self.defaults = models, jobs, defaults
        no_page = Route("/", PlainTextResponse("mobile-llm is running. With --no-key it has no chat page."))
        self.router = Router(
            [
                *(Route(each.path, partial(self.accept, each), methods=["POST"]) for each in ENDPOINTS),
                *EmbeddingRoutes(models).routes(),
                Route(f"{anthropic.PATH}/count_tokens", self.count_tokens, methods=["POST"]),
                Route("/v1/models", self.list_models),
                Route("/v1/models/{name:path}", self.model),
                Route("/api/tags", self.tags),
                Route("/api/show", self.show, methods=["POST"]),
                Route("/api/ps", self.running),
                Route("/api/version", lambda _: json_response({"version": ollama.VERSION})),
                Route("/health", self.health),
                *(ChatRoutes(models, jobs, defaults, library).routes() if library else [no_page]),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Told that it has an app around it, the router raises its 404 and 405, and they get the protocol's shape.
        with contextlib.ExitStack() as until_answered:
            await self.router({**scope, "app": self, "until_answered": until_answered}, receive, send)

    async def read(self, endpoint: Endpoint, http: Request) -> tuple[CompletionRequest, Slot]:
        body = await read_object(http, MAX_BYTES_WITH_PICTURES)
        request = await run_in_threadpool(endpoint.read, body)  # it compiles the schemas
        slot = await self.models.find(request.model_name, embedder=False if request.choices else None)
        request.model_name = slot.name
        return request.with_defaults(self.defaults), slot

    async def borrow(self, slot: Slot, request: CompletionRequest, http: Request) -> LLM:
        llm = await self.models.acquire(slot, request.keep_alive, request.context)
        http.scope["until_answered"].callback(self.models.release, slot)
        return llm

    async def accept(self, endpoint: Endpoint, http: Request) -> Response:
        request, slot = await self.read(endpoint, http)
        if not request.choices and request.keep_alive == 0:
            await self.models.unload(slot)
            return json_response(endpoint.format(slot.model, request, []).whole())
        llm = await self.borrow(slot, request, http)
        await check_device(llm.governor)
        request = request.within(llm.context, slot.trained_context)
        jobs = [Job(partial(complete, llm, request.choice(index))) for index in range(request.choices)]
        return CompletionResponse(self.jobs, endpoint.format(llm, request, jobs))

    async def count_tokens(self, http: Request) -> Response:
        request, slot = await self.read(anthropic.ENDPOINTS[0], http)
        llm, think = await self.borrow(slot, request, http), request.options.get("think")
        tokens = await asyncio.to_thread(
            llm.prompt_tokens, request.messages or [], think=think, tools=request.tools.offered
        )
        return json_response({"input_tokens": len(tokens)})

    async def list_models(self, http: Request) -> Response:
        return json_response(
            {"object": "list", "data": list(map(listed, await self.models.offered())), "has_more": False}
        )

    async def model(self, http: Request) -> Response:
        return json_response(listed(await self.models.find(http.path_params["name"], embedder=None)))

    async def tags(self, http: Request) -> Response:
        return json_response({"models": list(map(ollama.tag, await self.models.offered()))})

    async def show(self, http: Request) -> Response:
        given = Parameters(await read_object(http))
        name = given.take("model", TEXT) or given.take("name", TEXT)
        return json_response(ollama.shown(await self.models.find(name, embedder=None)))

    async def running(self, http: Request) -> Response:
        return json_response({"models": [ollama.running(slot) for slot in self.models.loaded if not slot.leaving]})

    async def health(self, http: Request) -> Response:
        """Of the `model` in the query, or else of the one that answers when none is named. It loads nothing."""
        slot = None
        with contextlib.suppress(UnknownModelError):
            slot = await self.models.find_or_default(http.query_params.get("model"))
        llm = slot.model if slot and not slot.leaving else None
        readings = llm and llm.governor.readings()
        return json_response(
            {
                "status": "busy" if self.jobs.running else "idle",
                "paused": bool(llm and llm.governor.paused),
                "waiting": self.jobs.waiting,
                "model": slot and slot.name,
                "context": llm and llm.context,
                "device": llm and {"name": llm.info.gpu or "CPU", **asdict(llm.info)},
                "tokens_per_second": self.jobs.speed,
                "temperature": readings and readings.temperature,
                "battery": readings and readings.battery_percent,
                "plugged": readings and readings.plugged,
            }
        )


def listed(slot: Slot) -> Json:
    """OpenAI and Anthropic list models at one path, so an entry has the fields of both."""
    made = slot.modified
    entry = {"id": slot.name, "object": "model", "created": int(made), "owned_by": "mobile-llm"}
    entry |= {"type": "model", "display_name": slot.name, "created_at": timestamp(made)}
    return entry | {"kind": "embedding" if slot.is_embedder else "language", "loaded": slot.model is not None}
