"""OpenAI's protocol: chat completions and plain completions."""

import json
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence

from mobile_llm.apps.parameters import Parameters, read_response_format, read_thinking
from mobile_llm.engine.batching import MOST_SEQUENCES
from mobile_llm.engine.llm import LLM
from mobile_llm.engine.options import RULES, SWITCH, Rule, whole
from mobile_llm.engine.reply import Piece
from mobile_llm.server.failures import Failure, invalid
from mobile_llm.server.jobs import Job
from mobile_llm.server.protocol import CompletionRequest, Endpoint, Format, Json, read_common, read_logprobs
from mobile_llm.server.tools import Tools

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions


def read_chat(body: Json) -> CompletionRequest:
    given = Parameters(body)
    request = read_either(given)
    request.set_messages(messages := given.take("messages", required=True))
    for message in messages:
        for key in ("audio", "function_call"):
            if message.get(key) is not None:
                raise invalid("messages", f"A message's {key} is not supported. Send text and tool_calls.")
    request.options |= read_logprobs(given) | read_thinking(given)
    request.options["drop_old_turns"] = bool(given.take("drop_old_turns", SWITCH))
    request.set_schema(read_response_format(given), "response_format")
    request.tools = Tools(given.take("tools"), given.take("tool_choice"), given.take("parallel_tool_calls", SWITCH))
    given.finish()
    return request


def read_completion(body: Json) -> CompletionRequest:
    given = Parameters(body)
    request = read_either(given)
    prompt = given.take("prompt", Rule("text or ids", lambda value: isinstance(value, str | list)), required=True)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise invalid("prompt", f"prompt is a batch of {len(prompt)}. Send one prompt in each request.")
        prompt = prompt[0]
    request.prompt = prompt
    request.options["logprobs"] = given.take("logprobs", RULES["logprobs"])
    request.fallbacks = {"max_tokens": COMPLETION_TOKENS}
    given.finish()
    return request


def read_either(given: Parameters) -> CompletionRequest:
    request = read_common(given)
    request.choices = given.take("n", Rule(f"a whole number from 1 to {MOST_SEQUENCES}", whole(1, MOST_SEQUENCES))) or 1
    streaming = given.within("stream_options")
    request.include_usage = bool(streaming.take("include_usage", SWITCH))
    streaming.finish()
    return request


def events(values: Iterable[Json]) -> str:
    return "".join(f"data: {json.dumps(value)}\n\n" for value in values)


class OpenAIFormat(Format):
    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, llm: LLM, request: CompletionRequest, jobs: Sequence[Job]) -> None:
        super().__init__(llm, request, jobs)
        self.head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": llm.name}
        self.unfinished = dict(enumerate(jobs))  # the choices whose last chunk is still to be written
        self.offsets = [0] * len(jobs)  # characters of each choice so far

    @abstractmethod
    def content(self, pieces: Sequence[Piece], streamed: bool) -> Json: ...

    @abstractmethod
    def logprobs(self, index: int, pieces: Sequence[Piece]) -> Json: ...

    def whole(self) -> Json:
        choices = [self.choice(index, job.take(), False, job.finish_reason) for index, job in enumerate(self.jobs)]
        return {**self.head, "object": self.whole_kind, "choices": choices, **self.usage()}

    def opening(self) -> str:
        return ""

    def chunks(self) -> str:
        """One for each token that has anything to show, and one for the end of each choice."""
        choices = []
        for index, job in list(self.unfinished.items()):
            finished = job.done and not job.failure  # read before the pieces, since its thread may still add some
            choices += [self.choice(index, [piece], True) for piece in job.take() if self.shows(piece)]
            if finished:
                choices.append(self.choice(index, [], True, self.unfinished.pop(index).finish_reason))
        return events(self.chunk([choice]) for choice in choices)

    def closing(self) -> str:
        return events([self.chunk([]) | self.usage()] if self.request.include_usage else []) + "data: [DONE]\n\n"

    def failure(self, failure: Failure) -> str:
        return events([failure.body()])

    def chunk(self, choices: list[Json]) -> Json:
        return {**self.head, "object": self.chunk_kind, "choices": choices}

    def choice(self, index: int, pieces: Sequence[Piece], streamed: bool, finish_reason: str | None = None) -> Json:
        logprobs = None if self.request.options.get("logprobs") is None else self.logprobs(index, pieces)
        return {"index": index, **self.content(pieces, streamed), "logprobs": logprobs, "finish_reason": finish_reason}

    def usage(self) -> Json:
        first, generated = self.first_reply, self.generated_tokens
        usage = {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": first.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
        }
        return {"usage": usage} | self.dropped()


class ChatFormat(OpenAIFormat):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> str:
        role = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        return events(self.chunk([{"index": index, **role}]) for index in range(len(self.jobs)))

    def content(self, pieces: Sequence[Piece], streamed: bool) -> Json:
        calls = [call for piece in pieces for call in piece.tool_calls]
        parts = {
            "content": "".join(piece.text for piece in pieces),
            "reasoning_content": "".join(piece.thinking for piece in pieces),
            "tool_calls": [call.to_openai() | ({"index": call.index} if streamed else {}) for call in calls],
        }
        present = {name: part for name, part in parts.items() if part}
        if streamed:
            return {"delta": present}
        return {"message": {"role": "assistant", "content": None if calls else "", "refusal": None} | present}

    def logprobs(self, index: int, pieces: Sequence[Piece]) -> Json:
        return {"content": self.token_logprobs(pieces), "refusal": None}


class CompletionFormat(OpenAIFormat):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def content(self, pieces: Sequence[Piece], streamed: bool) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def logprobs(self, index: int, pieces: Sequence[Piece]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for piece in pieces:
            if self.is_scored(piece):
                own = self.scored(piece.token, piece.logprob)
                top = {each["token"]: each["logprob"] for each in [*self.alternatives(piece), own]}
                for column, value in zip(
                    columns.values(), (own["token"], own["logprob"], top, self.offsets[index]), strict=True
                ):
                    column.append(value)
            self.offsets[index] += len(piece.text)
        return columns


ENDPOINTS = [
    Endpoint("/v1/chat/completions", read_chat, ChatFormat),
    Endpoint("/v1/completions", read_completion, CompletionFormat),
]
