"""Anthropic's Messages protocol."""

import json
import secrets
from typing import Any

from mobile_llm.apps.parameters import LIST, TEXT, Parameters, read_response_format, read_thinking
from mobile_llm.engine.options import SWITCH, one_of
from mobile_llm.server.blocks import Block, BlockFormat, Kind
from mobile_llm.server.failures import Failure, invalid
from mobile_llm.server.protocol import TEXT_OR_LIST, CompletionRequest, Endpoint, Json, image_part, read_common
from mobile_llm.server.tools import Tools

PATH = "/v1/messages"
CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
ERROR_TYPES |= {429: "rate_limit_error", 500: "api_error", 503: "overloaded_error"}
DELTAS = {
    Kind.THINKING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"  # clients drop a thinking block that has none


def read(body: Json) -> CompletionRequest:
    given = Parameters(body)
    request = read_common(given)
    system = given.take("system", TEXT_OR_LIST)
    messages = [{"role": "system", "content": system}] if system else []
    for index, message in enumerate(given.take("messages", LIST, required=True)):
        messages += read_message(message, f"messages[{index}]")
    request.set_messages(messages)
    request.options |= read_thinking(given)
    output = given.within("output_config")
    output.take("effort", one_of("low", "medium", "high", "xhigh", "max"))  # a template has no levels
    schema = read_response_format(output, "format", nested=False)
    request.set_schema(schema or read_response_format(given, "output_format", nested=False), "output_config.format")
    output.finish()

    choosing = given.within("tool_choice")
    kind = choosing.take("type", one_of(*CHOICES), required=bool(choosing.left)) or "auto"
    choice = CHOICES[kind] or {"type": "function", "function": {"name": choosing.take("name", TEXT, required=True)}}
    parallel = not choosing.take("disable_parallel_tool_use", SWITCH)
    choosing.finish()
    request.tools = Tools(list(map(read_tool, given.take("tools", LIST) or ())), choice, parallel)
    given.finish()
    return request


def read_tool(tool: Any) -> Json:
    match tool:
        case {"name": name, "input_schema": schema}:
            others = {key: tool[key] for key in ("description", "strict") if tool.get(key) is not None}
            return {"type": "function", "function": {"name": name, **others, "parameters": schema}}
    raise invalid("tools", "A tool has no name or no input_schema. Send only tools that your program runs itself.")


def read_message(message: Any, where: str) -> list[Json]:
    """The results of tools become messages of their own, before what else the user says."""
    match message:
        case {"role": role, "content": list(blocks)}:
            results, content, thinking, calls = [], [], [], []
        case _:
            return [message]
    for block in blocks:
        match role, block:
            case "user", {"type": "tool_result", "tool_use_id": id}:
                output = block.get("content") or ""
                output = output if isinstance(output, list) else [{"type": "text", "text": output}]
                failed = [{"type": "text", "text": "Error:"}] if block.get("is_error") else []
                parts = [read_part(each, where) for each in failed + output]
                results.append({"role": "tool", "tool_call_id": id, "content": parts})
            case "assistant", {"type": "tool_use", "id": id, "name": name, "input": arguments}:
                calls.append({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
            case "assistant", {"type": "thinking", "thinking": text}:
                thinking.append({"type": "text", "text": text})
            case _:
                content.append(read_part(block, where))
    own = {"role": role, "content": content, "reasoning_content": thinking, "tool_calls": calls}
    return results if results and not content else [*results, own]


def read_part(block: Any, where: str) -> Json:
    match block:
        case {"type": "text", "text": text} | {"type": "document", "source": {"type": "text", "data": text}}:
            return {"type": "text", "text": text}
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return image_part(f"data:;base64,{data}")
    raise invalid("messages", f"{where} has a block that cannot be read there. Send text, base64 images and tool use.")


def error_body(failure: Failure) -> Json:
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(failure)}}


class MessageFormat(BlockFormat):
    def message(self) -> Json:
        head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": self.llm.name}
        return head | {"content": list(map(self.content, self.blocks)), "usage": self.usage()}

    def usage(self) -> Json:
        first = self.first_reply
        return {
            "input_tokens": first.prompt_tokens - first.cached_tokens,
            "cache_read_input_tokens": first.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated_tokens,
        }

    def ending(self) -> Json:
        reason, last = STOP_REASONS[self.job.finish_reason], self.job.replies[-1]
        if self.job.finish_reason == "stop" and last.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        return {"stop_reason": reason, "stop_sequence": None}

    def content(self, block: Block) -> Json:
        if call := block.call:
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(block.text or "{}")}
        if block.kind is Kind.THINKING:
            return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.parts else ""}
        return {"type": "text", "text": block.text}

    def whole(self) -> Json:
        self.advance()
        return self.message() | self.ending()

    def opening(self) -> str:
        message = self.message() | {"stop_reason": None, "stop_sequence": None}
        return self.events([{"type": "message_start", "message": message}])

    def closing(self) -> str:
        delta = {"type": "message_delta", "delta": self.ending(), "usage": self.usage()}
        return self.events([*self.last_closed(), delta, {"type": "message_stop"}])

    def failure(self, failure: Failure) -> str:
        return self.events([error_body(failure)])

    def opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self.content(block)}]

    def added(self, block: Block, text: str) -> list[Json]:
        return [delta(block, *DELTAS[block.kind], text)]

    def closed(self, block: Block) -> list[Json]:
        signed = [delta(block, "signature_delta", "signature", SIGNATURE)] if block.kind is Kind.THINKING else []
        return [*signed, {"type": "content_block_stop", "index": block.index}]


def delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


ENDPOINTS = [Endpoint(PATH, read, MessageFormat)]
