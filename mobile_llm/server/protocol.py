"""What every protocol shares: the request that it reads a body into, and the shape of its writer of replies."""

import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from mobile_llm.apps.parameters import NOT_WITH_SCHEMA, TEXT, Parameters, read_sampling, with_system
from mobile_llm.engine.llm import LLM
from mobile_llm.engine.options import RULES, SWITCH, Rule, number, whole
from mobile_llm.engine.reply import Piece, Reply
from mobile_llm.errors import MobileLLMError
from mobile_llm.server.failures import Failure, invalid
from mobile_llm.server.jobs import Job
from mobile_llm.server.tools import Tools, enforceable
from mobile_llm.text.messages import clean_messages

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity
TEXT_OR_LIST = Rule("a string or a list", lambda value: isinstance(value, str | list))
UNIT_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
AMOUNT = r"(\d{1,12}(?:\.\d{1,9})?)"
DURATION = re.compile(rf"-?(?:{AMOUNT}|(?:{AMOUNT}(?:ms|s|m|h)){{1,4}})", re.ASCII)
KEEP_ALIVE = Rule(
    'seconds, or a duration such as "5m"',
    lambda value: bool(DURATION.fullmatch(value)) if isinstance(value, str) else number(-1e18, 1e18)(value),
)


@dataclass
class CompletionRequest:
    options: dict[str, Any]  # for LLM.chat or LLM.generate: only those that the client gave
    stream: bool = False
    model_name: str | None = None
    keep_alive: float | None = None  # seconds for which the model is to stay loaded afterwards
    context: int | None = None  # the most tokens to hold, if the client says
    arrived: float = field(default_factory=time.monotonic)
    echoed: Json = field(default_factory=dict)  # what the protocol repeats in its response
    include_usage: bool = False
    choices: int = 1  # with none, the model is only loaded
    prompt: str | list[int] = ""
    messages: list[Json] | None = None  # None for a plain completion
    schema: Json | None = None
    tools: Tools = field(default_factory=Tools)
    fallbacks: dict[str, Any] = field(default_factory=dict)  # the protocol's defaults, which the server's go before

    def set_messages(self, messages: Any, param: str = "messages") -> None:
        try:
            clean_messages(messages)
        except MobileLLMError as error:
            raise invalid(param, str(error)) from None
        self.messages = messages
        self.options.setdefault("drop_old_turns", False)

    def set_schema(self, schema: Json | None, param: str) -> None:
        self.schema = None if schema is None else enforceable(schema, param)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """`defaults` are sampling options, `system` and `think`. Those that cannot apply to this request give way."""
        unusable = {"system"} if self.messages else {"system", "think"}
        if self.schema is not None or self.tools.required:
            unusable.update(NOT_WITH_SCHEMA)
        usable = {name: value for name, value in defaults.items() if name not in unusable}
        messages = self.messages and with_system(self.messages, defaults.get("system"))
        return replace(self, options=self.fallbacks | usable | self.options, messages=messages)

    def within(self, loaded: int, trained: int) -> Self:
        """Where memory has kept the context below the client's, no turn is dropped for that: the prompt is refused."""
        if not self.context:
            return self
        is_short = loaded < min(self.context, trained) and "drop_old_turns" in self.options
        whole_chat = {"drop_old_turns": False} if is_short else {}
        return replace(self, options=self.options | whole_chat | {"max_context": self.context})

    def choice(self, index: int) -> Self:
        """Under a seed the choices still differ. Their seeds count away from -1, which means a random one."""
        seed = self.options.get("seed", -1)
        seed += index if seed >= 0 else -index if seed < -1 else 0
        return replace(self, options=self.options | {"seed": seed}, choices=1)


def read_common(given: Parameters) -> CompletionRequest:
    stream, name = bool(given.take("stream", SWITCH)), given.take("model", TEXT)
    return CompletionRequest(read_sampling(given), stream, name, read_keep_alive(given), read_context(given))


def read_context(given: Parameters) -> int | None:
    """Ollama's num_ctx, where 0 and -1 leave it to the server."""
    return max(0, int(given.take("num_ctx", Rule("a whole number of tokens", whole(-1))) or 0)) or None


def read_keep_alive(given: Parameters) -> float | None:
    """A negative one is for ever."""
    value = given.take("keep_alive", KEEP_ALIVE)
    if isinstance(value, str):
        parts = re.findall(rf"{AMOUNT}([a-z]*)", value)
        value = sum(float(amount) * UNIT_SECONDS[unit] for amount, unit in parts) * (-1 if value[0] == "-" else 1)
    return math.inf if value and value < 0 else value


def read_logprobs(given: Parameters) -> Json:
    alternatives = given.take("top_logprobs", RULES["logprobs"])
    if given.take("logprobs", SWITCH):
        return {"logprobs": alternatives or 0}
    if alternatives:
        raise invalid("top_logprobs", "top_logprobs needs logprobs. Set logprobs to true.")
    return {}


def image_part(url: str, detail: Any = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class Format(ABC):
    """Writes the response to one request, which has a job for each choice. A stream is opening, chunks and closing."""

    media_type = "text/event-stream"

    def __init__(self, llm: LLM, request: CompletionRequest, jobs: Sequence[Job]) -> None:
        self.llm, self.request, self.jobs = llm, request, jobs
        self.began = time.monotonic()

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def chunks(self) -> str:
        """For the pieces that have come since the last call."""

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, failure: Failure) -> str:
        """In place of the closing."""

    @property
    def first_reply(self) -> Reply:
        return self.jobs[0].replies[0]

    @property
    def generated_tokens(self) -> int:
        return sum(reply.generated_tokens for job in self.jobs for reply in job.replies)

    def dropped(self) -> Json:
        count = self.first_reply.dropped_messages
        return {"dropped_messages": count} if count else {}

    def shows(self, piece: Piece) -> bool:
        return bool(piece.text or piece.thinking or piece.tool_calls) or self.is_scored(piece)

    def is_scored(self, piece: Piece) -> bool:
        return piece.logprob is not None and piece.token not in self.llm.tokenizer.end_tokens

    def scored(self, token: int, logprob: float | None) -> Json:
        assert logprob is not None
        tokenizer = self.llm.tokenizer
        data = (tokenizer.piece(token) or tokenizer.decode([token]).encode()) if token < len(tokenizer) else b""
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(data)}

    def alternatives(self, piece: Piece) -> list[Json]:
        return [self.scored(*alternative) for alternative in piece.top_logprobs or ()]

    def token_logprobs(self, pieces: Sequence[Piece]) -> list[Json]:
        return [
            self.scored(piece.token, piece.logprob) | {"top_logprobs": self.alternatives(piece)}
            for piece in filter(self.is_scored, pieces)
        ]


class Endpoint(NamedTuple):
    """A path that takes POST."""

    path: str
    read: Callable[[Json], CompletionRequest]
    format: type[Format]
