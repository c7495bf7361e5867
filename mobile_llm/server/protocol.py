"""What every protocol shares: the request that it reads a body into, and the shape of its writer of replies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from mobile_llm.apps.parameters import NOT_WITH_SCHEMA, with_system
from mobile_llm.engine.llm import LLM
from mobile_llm.server.failures import Failure
from mobile_llm.server.jobs import Job
from mobile_llm.server.tools import Tools

Json = dict[str, Any]


@dataclass
class CompletionRequest:
    options: dict[str, Any]  # for LLM.chat or LLM.generate: only those that the client gave
    stream: bool = False
    include_usage: bool = False
    choices: int = 1
    prompt: str | list[int] = ""
    messages: list[Json] | None = None  # None for a plain completion
    schema: Json | None = None
    tools: Tools = field(default_factory=Tools)
    fallbacks: dict[str, Any] = field(default_factory=dict)  # the protocol's defaults, which the server's go before

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """`defaults` are sampling options, `system` and `think`. Those that cannot apply to this request give way."""
        unusable = {"system"} if self.messages else {"system", "think"}
        if self.schema is not None or self.tools.required:
            unusable.update(NOT_WITH_SCHEMA)
        usable = {name: value for name, value in defaults.items() if name not in unusable}
        messages = self.messages and with_system(self.messages, defaults.get("system"))
        return replace(self, options=self.fallbacks | usable | self.options, messages=messages)

    def choice(self, index: int) -> Self:
        """Under a seed the choices still differ. Their seeds count away from -1, which means a random one."""
        seed = self.options.get("seed", -1)
        seed += index if seed >= 0 else -index if seed < -1 else 0
        return replace(self, options=self.options | {"seed": seed}, choices=1)


class Format(ABC):
    """Writes the response to one request, which has a job for each choice. A stream is opening, chunks and closing."""

    media_type = "text/event-stream"

    def __init__(self, llm: LLM, request: CompletionRequest, jobs: Sequence[Job]) -> None:
        self.llm, self.request, self.jobs = llm, request, jobs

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


class Endpoint(NamedTuple):
    """A path that takes POST. `read` gets the body and the model's names."""

    path: str
    read: Callable[[Json, Collection[str]], CompletionRequest]
    format: type[Format]
