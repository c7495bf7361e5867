"""For the protocols in which a reply is a list of blocks, and a stream opens, fills and closes each in turn."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from mobile_llm.engine.llm import LLM
from mobile_llm.server.jobs import Job
from mobile_llm.server.protocol import CompletionRequest, Format, Json
from mobile_llm.text.tool_calls import ToolCall


class Kind(Enum):
    THINKING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None
    parts: list[str] = field(default_factory=list)  # of its text, or of the call's arguments

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockFormat(Format):
    """Each of the abstract methods gives events."""

    def __init__(self, llm: LLM, request: CompletionRequest, jobs: Sequence[Job]) -> None:
        super().__init__(llm, request, jobs)
        self.job, self.blocks = jobs[0], list[Block]()
        self.thinking_tokens = 0

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    def chunks(self) -> str:
        return self.events(self.advance())

    def advance(self) -> list[Json]:
        events = []
        for piece in self.job.take():
            self.thinking_tokens += bool(piece.thinking)
            calls = ((Kind.CALL, call.arguments, call) for call in piece.tool_calls)
            for kind, text, call in ((Kind.THINKING, piece.thinking, None), (Kind.TEXT, piece.text, None), *calls):
                if not text:
                    continue
                if call or not self.blocks or self.blocks[-1].kind is not kind:
                    events += self.last_closed()
                    self.blocks.append(Block(len(self.blocks), kind, call))
                    events += self.opened(self.blocks[-1])
                self.blocks[-1].parts.append(text)
                events += self.added(self.blocks[-1], text)
        return events

    def last_closed(self) -> list[Json]:
        return self.closed(self.blocks[-1]) if self.blocks else []

    def events(self, values: Iterable[Json]) -> str:
        return "".join(f"event: {value['type']}\ndata: {json.dumps(value)}\n\n" for value in values)
