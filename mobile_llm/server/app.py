"""The routes."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from importlib import resources
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from mobile_llm.apps import chats
from mobile_llm.apps.parameters import TEXT, Parameters, check_model
from mobile_llm.engine import saved
from mobile_llm.engine.llm import LLM
from mobile_llm.server import openai
from mobile_llm.server.body import read_object
from mobile_llm.server.failures import Failure, invalid, json_response
from mobile_llm.server.handlers import complete
from mobile_llm.server.jobs import Job, Jobs
from mobile_llm.server.protocol import CompletionRequest, Endpoint, Json
from mobile_llm.server.streaming import CompletionResponse

PAGE = {  # these hold no secret, and need no key
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    **{f"/{name}": (name, "text/javascript") for name in ("chat.js", "api.js", "markdown.js")},
}
CHATS_LISTED = 30


class App:
    def __init__(self, llm: LLM, jobs: Jobs, defaults: Mapping[str, Any]) -> None:
        self.llm, self.jobs, self.defaults = llm, jobs, defaults
        self.names = [llm.name, llm.path.name, llm.path.stem, str(llm.path)]
        self.card = {"id": llm.name, "object": "model", "created": int(time.time()), "owned_by": "mobile-llm"}
        self.router = Router(
            [
                *(Route(each.path, partial(self.accept, each), methods=["POST"]) for each in openai.ENDPOINTS),
                Route("/v1/models", self.models),
                Route("/v1/models/{name:path}", self.model),
                Route("/health", self.health),
                Route("/chats", list_chats),
                Route("/chats", self.save_chat, methods=["POST"]),
                Route("/chats/{id}", load_chat),
                Route("/chats/{id}", delete_chat, methods=["DELETE"]),
                *(Route(path, page) for path in PAGE),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Told that it has an app around it, the router raises its 404 and 405, and they get OpenAI's shape.
        await self.router({**scope, "app": self}, receive, send)

    async def accept(self, endpoint: Endpoint, http: Request) -> Response:
        request, jobs = await self.prepare(endpoint, await read_object(http))
        return CompletionResponse(self.jobs, endpoint.format(self.llm, request, jobs))

    async def prepare(self, endpoint: Endpoint, body: Json) -> tuple[CompletionRequest, list[Job]]:
        """The checked request, and a job for each of its choices, ready to be submitted."""
        read = await run_in_threadpool(endpoint.read, body, self.names)  # it compiles the schemas
        request = read.with_defaults(self.defaults)
        if refusal := await run_in_threadpool(self.llm.governor.refusal):
            raise Failure(503, refusal.reason, "device_unavailable", retry_after=refusal.retry_after)
        return request, [Job(partial(complete, self.llm, request.choice(index))) for index in range(request.choices)]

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

    async def save_chat(self, request: Request) -> Response:
        given = Parameters(await read_object(request))
        chat_id, revision = given.take("id", TEXT) or chats.new_id(), given.take("revision", TEXT)
        chat = chats.Chat(self.llm.name, given.take("messages", required=True), chat_id, revision)
        given.finish()
        await run_in_threadpool(chats.save, chat)
        return json_response({"id": chat.id, "revision": chat.revision})


def list_chats(request: Request) -> Response:
    offset = request.query_params.get("offset", "0")
    if not offset.isdecimal() or len(offset) > 9:
        raise invalid("offset", "offset is not a count of chats. Send a whole number.")
    found = chats.recent(CHATS_LISTED + 1, int(offset))
    return json_response({"chats": [asdict(each) for each in found[:CHATS_LISTED]], "more": len(found) > CHATS_LISTED})


def load_chat(request: Request) -> Response:
    chat = chats.load(request.path_params["id"])
    return json_response({"id": chat.id, "revision": chat.revision, "messages": chat.messages})


def delete_chat(request: Request) -> Response:
    chats.delete(request.path_params["id"])
    saved.remove(request.path_params["id"])  # the terminal's saved state holds the same text
    return json_response({})


async def page(request: Request) -> Response:
    name, media_type = PAGE[request.scope["path"]]
    return Response((resources.files("mobile_llm.server") / "page" / name).read_bytes(), media_type=media_type)
