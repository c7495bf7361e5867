"""Ollama's protocol: chat and generate, and its descriptions of models. A stream is lines of JSON."""

import json
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from mobile_llm.apps.parameters import LIST, OBJECT, TEXT, Parameters, read_thinking
from mobile_llm.engine.options import SWITCH, Rule
from mobile_llm.engine.reply import Piece
from mobile_llm.images.sources import with_pictures
from mobile_llm.server.failures import Failure, invalid
from mobile_llm.server.models import Slot
from mobile_llm.server.protocol import CompletionRequest, Endpoint, Format, Json, read_common, read_logprobs, timestamp
from mobile_llm.server.tools import Tools

PREFIX = "/api/"
VERSION = "0.12.11"  # of Ollama, whose protocol this is: apps decide by it what they may send
FORMAT = Rule('"json" or a JSON schema', lambda value: value in ("", "json") or isinstance(value, dict))
IMAGES = Rule("a list of base64 strings", lambda value: isinstance(value, list) and all(map(TEXT.holds, value)))
LONGEST_STAY = 100 * 365 * 86400  # seconds that stand for "for ever" in a date


def parameters_of(body: Json) -> Parameters:
    """`options` and the top level are read as one."""
    given = Parameters(body)
    given.left |= Parameters(given.take("options", OBJECT) or {}).left
    return given


def read_either(given: Parameters) -> CompletionRequest:
    given.left.setdefault("stream", True)
    if given.left.get("num_predict") == -2:  # until the context is full
        given.left["num_predict"] = -1
    request = read_common(given)
    request.options |= read_thinking(given) | read_logprobs(given)
    request.options["drop_old_turns"] = given.take("truncate", SWITCH) is not False
    form = given.take("format", FORMAT)
    request.set_schema({"type": "object"} if form == "json" else form or None, "format")
    return request


def read_chat(body: Json) -> CompletionRequest:
    given = parameters_of(body)
    request, system = read_either(given), given.take("system", TEXT)
    if messages := given.take("messages", LIST):
        request.set_messages([{"role": "system", "content": system}] * bool(system) + list(map(read_message, messages)))
    else:
        request.choices, request.stream = 0, False
    request.tools = Tools(given.take("tools"), given.take("tool_choice"))
    given.finish()
    return request


def read_generate(body: Json) -> CompletionRequest:
    given = parameters_of(body)
    request, prompt = read_either(given), given.take("prompt", TEXT) or ""
    system, images, raw = given.take("system", TEXT), given.take("images", IMAGES), given.take("raw", SWITCH)
    if not (prompt or images):
        request.choices, request.stream = 0, False
    elif not raw:
        question = read_message({"role": "user", "content": prompt, "images": images})
        request.set_messages([{"role": "system", "content": system}] * bool(system) + [question], "prompt")
    elif system or images or request.options.pop("think", False):
        raise invalid("raw", "raw uses no chat template, so it takes no system, images or think. Leave those out.")
    else:
        request.prompt = prompt
        del request.options["drop_old_turns"]
    given.finish()
    return request


def read_message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    given = Parameters(message, "messages.")
    images = [
        each if each.startswith("data:") else f"data:;base64,{each}" for each in given.take("images", IMAGES) or ()
    ]
    content = with_pictures(given.take("content", TEXT) or "", images)
    return given.left | {"content": content, "name": message.get("tool_name") or message.get("name")}


def error_body(failure: Failure) -> Json:
    return {"error": str(failure)}


class OllamaFormat(Format):
    media_type = "application/x-ndjson"

    @abstractmethod
    def content(self, text: str, thinking: Json, calls: list[Json]) -> Json: ...

    def line(self, pieces: Sequence[Piece]) -> Json:
        calls = [
            {
                "id": call.id,
                "function": {"index": call.index, "name": call.name, "arguments": json.loads(call.arguments)},
            }
            for piece in pieces
            for call in piece.tool_calls
        ]
        text, thinking = "".join(each.text for each in pieces), "".join(each.thinking for each in pieces)
        line = {"model": self.request.model_name, "created_at": timestamp(time.time()), "done": False}
        logprobs = {"logprobs": entries} if (entries := self.token_logprobs(pieces)) else {}
        return line | self.content(text, {"thinking": thinking} if thinking else {}, calls) | logprobs

    def whole(self) -> Json:
        if not self.jobs:  # a request with no prompt only loads or frees the model
            return self.line([]) | {"done": True, "done_reason": "unload" if self.request.keep_alive == 0 else "load"}
        job, first = self.jobs[0], self.first_reply
        seconds = {
            "total_duration": time.monotonic() - self.request.arrived,
            "load_duration": self.began - self.request.arrived,
            "prompt_eval_duration": first.prefill_seconds,
            "eval_duration": sum(reply.decode_seconds for reply in job.replies),
        }
        return {
            **self.line(job.take()),
            "done": True,
            "done_reason": "length" if job.finish_reason == "length" else "stop",
            "prompt_eval_count": first.prompt_tokens,
            "eval_count": self.generated_tokens,
            **{name: max(1, round(value * 1e9)) for name, value in seconds.items()},  # apps divide by these
            **self.dropped(),
        }

    def opening(self) -> str:
        return ""

    def chunks(self) -> str:
        return "".join(json.dumps(self.line([piece])) + "\n" for piece in self.jobs[0].take() if self.shows(piece))

    def closing(self) -> str:
        return json.dumps(self.whole()) + "\n"

    def failure(self, failure: Failure) -> str:
        return json.dumps(error_body(failure)) + "\n"


class ChatFormat(OllamaFormat):
    def content(self, text: str, thinking: Json, calls: list[Json]) -> Json:
        return {"message": {"role": "assistant", "content": text} | thinking | ({"tool_calls": calls} if calls else {})}


class GenerateFormat(OllamaFormat):
    def content(self, text: str, thinking: Json, calls: list[Json]) -> Json:
        return {"response": text} | thinking


def tag(slot: Slot) -> Json:
    """An entry of /api/tags."""
    entry: Json = {"name": slot.name, "model": slot.name, "modified_at": timestamp(slot.modified)}
    if card := slot.card:
        family = {"family": card.architecture, "families": [card.architecture]}
        sizes = {"parameter_size": card.parameters_text, "quantization_level": card.type}
        details = {"parent_model": "", "format": "gguf", **family, **sizes}
        entry |= {"size": card.size, "digest": card.identity, "details": details}
    return entry


def running(slot: Slot) -> Json:
    """An entry of /api/ps."""
    entry, gpu = tag(slot), slot.model.info.gpu
    return entry | {
        "expires_at": timestamp(time.time() + slot.seconds_left(LONGEST_STAY)),
        "size_vram": entry.get("size", 0) if gpu else 0,
        "context_length": slot.model.context,
        "device": gpu or "CPU",
        "requests": slot.users,
    }


def shown(slot: Slot) -> Json:
    """The answer of /api/show."""
    facts = tag(slot) | {"modelfile": "", "parameters": "", "model_info": {}}
    if card := slot.card:
        name = card.architecture
        info = {"general.architecture": name, "general.parameter_count": card.parameters}
        info |= {f"{name}.context_length": card.context, f"{name}.embedding_length": card.width}
        facts |= {"model_info": info, "capabilities": card.capabilities, "template": card.template}
        facts |= {"license": card.license}
    return facts


ENDPOINTS = [Endpoint("/api/chat", read_chat, ChatFormat), Endpoint("/api/generate", read_generate, GenerateFormat)]
