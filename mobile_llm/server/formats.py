"""Replies in OpenAI's shapes, whole and as chunks."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from mobile_llm.engine.llm import LLM
from mobile_llm.engine.reply import Piece
from mobile_llm.server.worker import Job

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Format:
    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, llm: LLM, job: Job, with_logprobs: bool) -> None:
        self.llm, self.job, self.with_logprobs = llm, job, with_logprobs
        self.head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": llm.name}

    def content(self, pieces: Sequence[Piece], streamed: bool) -> Json:
        raise NotImplementedError

    def logprobs(self, pieces: Sequence[Piece]) -> Json:
        raise NotImplementedError

    def opening(self) -> list[Json]:
        return []

    def whole(self) -> Json:
        choice = self.choice(self.job.take(), False, self.job.finish_reason)
        return {**self.head, "object": self.whole_kind, "choices": [choice], **self.usage()}

    def chunks(self) -> list[Json]:
        """One for each token since the last call, if it has anything to show."""
        shown = (p for p in self.job.take() if p.text or p.thinking or p.tool_calls or self.is_scored(p))
        return [self.chunk([self.choice([piece], True)]) for piece in shown]

    def closing(self, include_usage: bool) -> list[Json]:
        last = self.chunk([self.choice([], True, self.job.finish_reason)])
        return [last, self.chunk([]) | self.usage()] if include_usage else [last]

    def chunk(self, choices: list[Json]) -> Json:
        return {**self.head, "object": self.chunk_kind, "choices": choices}

    def choice(self, pieces: Sequence[Piece], streamed: bool, finish_reason: str | None = None) -> Json:
        logprobs = self.logprobs(pieces) if self.with_logprobs else None
        return {"index": 0, **self.content(pieces, streamed), "logprobs": logprobs, "finish_reason": finish_reason}

    def usage(self) -> Json:
        first = self.job.replies[0]
        generated = sum(reply.generated_tokens for reply in self.job.replies)
        usage = {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": first.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
        }
        return {"usage": usage} | ({"dropped_messages": first.dropped_messages} if first.dropped_messages else {})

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


class ChatFormat(Format):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        return [self.chunk([{"index": 0, "delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}])]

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

    def logprobs(self, pieces: Sequence[Piece]) -> Json:
        entries = [
            self.scored(piece.token, piece.logprob) | {"top_logprobs": self.alternatives(piece)}
            for piece in filter(self.is_scored, pieces)
        ]
        return {"content": entries, "refusal": None}


class CompletionFormat(Format):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    offset = 0  # characters of the reply so far

    def content(self, pieces: Sequence[Piece], streamed: bool) -> Json:
        return {"text": "".join(piece.text for piece in pieces)}

    def logprobs(self, pieces: Sequence[Piece]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for piece in pieces:
            if self.is_scored(piece):
                own = self.scored(piece.token, piece.logprob)
                top = {each["token"]: each["logprob"] for each in [*self.alternatives(piece), own]}
                for column, value in zip(
                    columns.values(), (own["token"], own["logprob"], top, self.offset), strict=True
                ):
                    column.append(value)
            self.offset += len(piece.text)
        return columns
