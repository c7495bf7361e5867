"""Embeddings, in OpenAI's protocol and in Ollama's."""

import asyncio
import base64
import json
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mobile_llm.apps.parameters import TEXT, ParameterError, Parameters, read_sampling
from mobile_llm.engine.embedder import Embedder, Kind, TextTooLongError
from mobile_llm.engine.options import SWITCH, Rule, one_of, whole
from mobile_llm.graph import Floats
from mobile_llm.server.body import read_object
from mobile_llm.server.failures import Failure, check_device
from mobile_llm.server.models import Models
from mobile_llm.server.ollama import parameters_of
from mobile_llm.server.protocol import read_context, read_keep_alive

MAX_INPUTS = 2048  # as OpenAI's
MAX_WAITING = 8
LOOK_SECONDS = 0.5  # between looks at whether the client is still there
KINDS: dict[str, Kind] = {"query": "query", "document": "document", "passage": "document"}
INPUT = Rule(
    f"a string, a list of token ids, or a list of 1 to {MAX_INPUTS} of those",
    lambda value: isinstance(value, str | list) and 0 < len(as_texts(value)) <= MAX_INPUTS,
)


class Embedded(NamedTuple):
    model: str
    vectors: Floats
    tokens: int


class EmbeddingRoutes:
    def __init__(self, models: Models) -> None:
        self.models = models
        self.running = 0

    def routes(self) -> list[Route]:
        handlers = {"/v1/embeddings": self.openai, "/api/embed": self.ollama, "/api/embeddings": self.ollama_single}
        return [Route(path, handler, methods=["POST"]) for path, handler in handlers.items()]

    async def openai(self, http: Request) -> Response:
        given = Parameters(await read_object(http))
        as_base64 = given.take("encoding_format", one_of("float", "base64")) == "base64"
        embedded = await self.answer(http, given, given.take("input", INPUT, required=True), truncate=False)
        return Response(await asyncio.to_thread(body, embedded, as_base64), media_type="application/json")

    async def ollama(self, http: Request) -> Response:
        given = parameters_of(await read_object(http))
        embedded = await self.answer(http, given, given.take("input", INPUT, required=True), truncate=True)
        rows = await asyncio.to_thread(",".join, as_json(embedded.vectors))
        text = f'{{"model":{json.dumps(embedded.model)},"prompt_eval_count":{embedded.tokens},"embeddings":[{rows}]}}'
        return Response(text, media_type="application/json")

    async def ollama_single(self, http: Request) -> Response:
        given = parameters_of(await read_object(http))
        embedded = await self.answer(http, given, given.take("prompt", TEXT, required=True), truncate=True)
        return Response(f'{{"embedding":{next(as_json(embedded.vectors))}}}', media_type="application/json")

    async def answer(self, http: Request, given: Parameters, texts: str | list[Any], truncate: bool) -> Embedded:
        """`truncate` is the protocol's default."""
        options = {
            "kind": KINDS.get(given.take("input_type", one_of(*KINDS))),
            "truncate": truncate if (asked := given.take("truncate", SWITCH)) is None else asked,
            "max_context": (context := read_context(given)),
        }
        read_sampling(given)  # Ollama's clients send these here too, where they change nothing
        slot = await self.models.find(given.take("model", TEXT), embedder=True)
        embedder = await self.models.acquire(slot, read_keep_alive(given))
        try:
            dimensions = given.take("dimensions", Rule(f"from 1 to {embedder.width}", whole(1, embedder.width)))
            given.finish()
            if embedder.context < min(context or 0, slot.trained_context):  # no text is cut shorter than was asked
                options["truncate"] = False
            await check_device(embedder.governor)
            return await self.embed(http, embedder, as_texts(texts), dimensions=dimensions, **options)
        finally:
            self.models.release(slot)

    async def embed(self, http: Request, embedder: Embedder, texts: list[Any], **options: Any) -> Embedded:
        """Off the event loop, while the client waits. `options` are `dimensions` and those of Embedder.tokenize."""
        cancel = threading.Event()

        def work() -> Embedded:
            dimensions = options.pop("dimensions", None)
            try:
                ids = embedder.tokenize(texts, **options)
            except TextTooLongError as error:
                raise ParameterError("input", str(error), "context_length_exceeded") from None
            return Embedded(
                embedder.name, embedder.embed(ids, dimensions=dimensions, cancel=cancel), sum(map(len, ids))
            )

        if self.running > MAX_WAITING:
            raise Failure(429, f"{MAX_WAITING} requests are already waiting. Try again shortly.", "queue_full", None, 5)
        self.running += 1
        task = asyncio.ensure_future(asyncio.to_thread(work))
        try:
            while not (await asyncio.wait([task], timeout=LOOK_SECONDS))[0]:
                if await http.is_disconnected():
                    cancel.set()
            return task.result()
        finally:
            cancel.set()
            self.running -= 1


def as_texts(value: str | list[Any]) -> list[Any]:
    return [value] if isinstance(value, str) or (value and isinstance(value[0], int)) else value


def as_json(vectors: Floats) -> Iterator[str]:
    """Written by hand, since the json module gives a float32 twice the digits that it has, in three times the time."""
    row = f"[{','.join(['%.9g'] * vectors.shape[1])}]"
    return (row % tuple(vector.tolist()) for vector in vectors)


def body(embedded: Embedded, as_base64: bool) -> str:
    rows = as_json(embedded.vectors)
    if as_base64:
        rows = (f'"{base64.b64encode(vector.astype("<f4").tobytes()).decode()}"' for vector in embedded.vectors)
    data = ",".join(f'{{"object":"embedding","index":{index},"embedding":{row}}}' for index, row in enumerate(rows))
    usage = f'{{"prompt_tokens":{embedded.tokens},"total_tokens":{embedded.tokens}}}'
    return f'{{"object":"list","model":{json.dumps(embedded.model)},"usage":{usage},"data":[{data}]}}'
