"""OpenAI's /v1/embeddings."""

import asyncio
import base64
import json
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mobile_llm.apps.lazy_embedder import OFFER
from mobile_llm.apps.parameters import TEXT, ParameterError, Parameters, check_model, model_names
from mobile_llm.engine.embedder import Embedder, Kind, TextTooLongError
from mobile_llm.engine.options import SWITCH, Rule, one_of, whole
from mobile_llm.graph import Floats
from mobile_llm.server.body import read_object
from mobile_llm.server.failures import Failure

MAX_INPUTS = 2048  # as OpenAI's
MAX_WAITING = 8
LOOK_SECONDS = 0.5  # between looks at whether the client is still there
OPENAI_MODEL = re.compile("text-embedding-.*")  # apps send these when they cannot be told another name
KINDS: dict[str, Kind] = {"query": "query", "document": "document", "passage": "document"}
INPUT = Rule(
    f"a string, a list of token ids, or a list of 1 to {MAX_INPUTS} of those",
    lambda value: isinstance(value, str | list) and 0 < len(as_texts(value)) <= MAX_INPUTS,
)


class Embedded(NamedTuple):
    vectors: Floats
    tokens: int


class EmbeddingRoutes:
    """`open_embedder` gives the loaded model, if there is one. It may take a while, so it is called on a thread."""

    def __init__(self, open_embedder: Callable[[], Embedder | None]) -> None:
        self.open_embedder = open_embedder
        self.running = 0

    def routes(self) -> list[Route]:
        return [Route("/v1/embeddings", self.accept, methods=["POST"])]

    async def accept(self, http: Request) -> Response:
        given = Parameters(await read_object(http))
        texts, model = as_texts(given.take("input", INPUT, required=True)), given.take("model", TEXT)
        as_base64 = given.take("encoding_format", one_of("float", "base64")) == "base64"
        options = {
            "kind": KINDS.get(given.take("input_type", one_of(*KINDS))),
            "truncate": bool(given.take("truncate", SWITCH)),
        }
        given.take("user", TEXT)
        embedder = await asyncio.to_thread(self.open_embedder)
        if embedder is None:
            step = f"Run {OFFER}, or start the server with --embedder."
            raise Failure(404, f"There is no embedding model. {step}", "model_not_found", "model")
        if not OPENAI_MODEL.fullmatch(model or ""):
            check_model(model, model_names(embedder))
        dimensions = given.take("dimensions", Rule(f"from 1 to {embedder.width}", whole(1, embedder.width)))
        given.finish()
        embedded = await self.embed(http, embedder, texts, dimensions=dimensions, **options)
        return Response(
            await asyncio.to_thread(body, embedder.name, embedded, as_base64), media_type="application/json"
        )

    async def embed(self, http: Request, embedder: Embedder, texts: list[Any], **options: Any) -> Embedded:
        """Off the event loop, and only while the client waits. `options` are those of Embedder.embed."""
        cancel = threading.Event()

        def work() -> Embedded:
            if refusal := embedder.governor.refusal():
                raise Failure(503, refusal.reason, "device_unavailable", retry_after=refusal.retry_after)
            dimensions = options.pop("dimensions", None)
            try:
                ids = embedder.tokenize(texts, **options)
            except TextTooLongError as error:
                raise ParameterError("input", str(error), "context_length_exceeded") from None
            return Embedded(embedder.embed(ids, dimensions=dimensions, cancel=cancel), sum(map(len, ids)))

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


def body(model: str, embedded: Embedded, as_base64: bool) -> str:
    """Written by hand, since the json module gives a float32 twice the digits that it has, in three times the time."""
    if as_base64:
        rows = (f'"{base64.b64encode(vector.astype("<f4").tobytes()).decode()}"' for vector in embedded.vectors)
    else:
        row = f"[{','.join(['%.9g'] * embedded.vectors.shape[1])}]"
        rows = (row % tuple(vector.tolist()) for vector in embedded.vectors)
    data = ",".join(f'{{"object":"embedding","index":{index},"embedding":{row}}}' for index, row in enumerate(rows))
    usage = f'{{"prompt_tokens":{embedded.tokens},"total_tokens":{embedded.tokens}}}'
    return f'{{"object":"list","model":{json.dumps(model)},"usage":{usage},"data":[{data}]}}'
