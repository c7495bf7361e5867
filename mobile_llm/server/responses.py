"""OpenAI's Responses protocol. No response is stored, so a request carries its whole conversation."""

import secrets
import time
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from mobile_llm.apps.parameters import LIST, TEXT, Parameters, read_response_format, read_thinking
from mobile_llm.engine.llm import LLM
from mobile_llm.engine.options import SWITCH, one_of
from mobile_llm.server.blocks import Block, BlockFormat, Kind
from mobile_llm.server.failures import Failure, invalid
from mobile_llm.server.jobs import Job
from mobile_llm.server.protocol import TEXT_OR_LIST, CompletionRequest, Endpoint, Json, image_part, read_common
from mobile_llm.server.tools import Tools

ECHOED = ["instructions", "max_output_tokens", "metadata", "temperature", "top_p", "tools", "tool_choice"]
ECHOED += ["parallel_tool_calls"]
STREAMS = {Kind.THINKING: "reasoning_text", Kind.TEXT: "output_text", Kind.CALL: "function_call_arguments"}
PREFIXES = {Kind.THINKING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}


def read(body: Json) -> CompletionRequest:
    given = Parameters(body)
    for name in ("previous_response_id", "conversation"):
        if given.take(name):
            raise invalid(
                name, f"{name} needs stored responses, and none is kept. Send all the earlier items in input."
            )
    request = read_common(given)
    request.echoed = {name: body[name] for name in ECHOED if body.get(name) is not None}
    system, items = given.take("instructions", TEXT), given.take("input", TEXT_OR_LIST, required=True)
    messages = [{"role": "system", "content": system}] if system else []
    for index, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        add_item(messages, item, f"input[{index}]")
    request.set_messages(messages, "input")
    request.options |= read_thinking(given)
    request.options["drop_old_turns"] = given.take("truncation", one_of("auto", "disabled")) == "auto"
    if "message.output_text.logprobs" in (given.take("include", LIST) or ()):  # the rest are of hosted tools and models
        raise invalid("include", "There are no logprobs here. Ask /v1/chat/completions for them.")
    text = given.within("text")
    request.set_schema(read_response_format(text, "format", nested=False), "text.format")
    text.finish()
    choice = given.take("tool_choice")
    match choice:
        case {"type": "function", "name": name}:
            choice = {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools"}:
            choice = {"type": "allowed_tools", "allowed_tools": choice}
    tools = [nested(tool) for tool in given.take("tools", LIST) or ()]
    request.tools = Tools(tools, choice, given.take("parallel_tool_calls", SWITCH))
    given.within("stream_options").finish()
    given.finish()
    return request


def nested(tool: Any) -> Any:
    """A declaration in the shape of chat completions, which templates expect."""
    match tool:
        case {"type": "function", **function} if "function" not in function:
            return {"type": "function", "function": {key: each for key, each in function.items() if each is not None}}
    return tool


def add_item(messages: list[Json], item: Any, where: str) -> None:
    """The reasoning, text and calls of one response become one message."""

    def assistant(*absent: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, absent)):
            messages.append({"role": "assistant"})
        return messages[-1]

    match item:
        case {"role": "assistant", "content": content}:
            assistant("content", "tool_calls")["content"] = parts(content, where)
        case {"role": role, "content": content}:
            messages.append({"role": role, "content": parts(content, where)})
        case {"type": "reasoning"}:
            thinking = parts(item.get("content") or item.get("summary") or "", where)
            assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = thinking
        case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
            call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            assistant().setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": id, "output": output}:
            messages.append({"role": "tool", "tool_call_id": id, "content": parts(output, where)})
        case _:
            kinds = "a whole message, reasoning, function_call or function_call_output"
            raise invalid("input", f"{where} is not {kinds}. Send those, and with store false in place of references.")


def parts(content: Any, where: str) -> Any:
    def part(given: Any) -> Json:
        match given:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": text}:
                return {"type": "text", "text": text}
            case {"type": "input_image", "image_url": str(url)}:
                return image_part(url, given.get("detail"))
        raise invalid(
            "input", f"{where} has a part that is not input_text, or input_image with a data: URL. Send those."
        )

    return list(map(part, content)) if isinstance(content, list) else content


class ResponseFormat(BlockFormat):
    def __init__(self, llm: LLM, request: CompletionRequest, jobs: Sequence[Job]) -> None:
        super().__init__(llm, request, jobs)
        self.id, self.created, self.numbers = secrets.token_hex(12), int(time.time()), count()

    def response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.llm.name,
            "status": status,
            "output": [self.item(block) for block in self.blocks],
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "store": False,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        } | self.request.echoed

    def whole(self) -> Json:
        self.advance()
        first, generated = self.first_reply, self.generated_tokens
        usage = {
            "input_tokens": first.prompt_tokens,
            "input_tokens_details": {"cached_tokens": first.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self.thinking_tokens},
            "total_tokens": first.prompt_tokens + generated,
        }
        status = "incomplete" if self.job.finish_reason == "length" else "completed"
        return self.response(status) | {"usage": usage} | self.dropped()

    def opening(self) -> str:
        response = self.response("in_progress")
        return self.events({"type": f"response.{name}", "response": response} for name in ("created", "in_progress"))

    def closing(self) -> str:
        response = self.whole()
        return self.events([*self.last_closed(), {"type": f"response.{response['status']}", "response": response}])

    def failure(self, failure: Failure) -> str:
        error = {"code": "server_error", "message": str(failure)}
        return self.events([{"type": "response.failed", "response": self.response("failed") | {"error": error}}])

    def events(self, values: Iterable[Json]) -> str:
        return super().events(value | {"sequence_number": next(self.numbers)} for value in values)

    def item(self, block: Block) -> Json:
        head = {"id": self.place(block)["item_id"], "status": "completed" if block.parts else "in_progress"}
        if call := block.call:
            return head | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        content = [self.part(block)] if block.parts else []
        if block.kind is Kind.THINKING:
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}

    def part(self, block: Block) -> Json:
        part = {"type": STREAMS[block.kind], "text": block.text}
        return part | {"annotations": []} if block.kind is Kind.TEXT else part

    def place(self, block: Block) -> Json:
        place = {"item_id": f"{PREFIXES[block.kind]}_{self.id}{block.index}", "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def streamed(self, block: Block, stage: str, **fields: str) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind is Kind.TEXT else {}
        return {"type": f"response.{STREAMS[block.kind]}.{stage}", **self.place(block), **fields, **logprobs}

    def frame(self, block: Block, stage: str) -> list[Json]:
        """The item's event, then its part's."""
        item = {"type": f"response.output_item.{stage}", "output_index": block.index, "item": self.item(block)}
        part = {"type": f"response.content_part.{stage}", **self.place(block), "part": self.part(block)}
        return [item] if block.call else [item, part]

    def opened(self, block: Block) -> list[Json]:
        return self.frame(block, "added")

    def added(self, block: Block, text: str) -> list[Json]:
        return [self.streamed(block, "delta", delta=text)]

    def closed(self, block: Block) -> list[Json]:
        whole = {"name": block.call.name, "arguments": block.text} if block.call else {"text": block.text}
        return [self.streamed(block, "done", **whole), *reversed(self.frame(block, "done"))]


ENDPOINTS = [Endpoint("/v1/responses", read, ResponseFormat)]
