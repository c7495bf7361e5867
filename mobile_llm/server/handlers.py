"""Runs a request on its job's thread. Each function emits pieces and returns the finish reason."""

from dataclasses import replace
from typing import Any

from mobile_llm.apps.parameters import NOT_WITH_SCHEMA, ParameterError
from mobile_llm.engine.llm import LLM
from mobile_llm.engine.reply import Piece, Reply
from mobile_llm.engine.turns import PromptTooLongError
from mobile_llm.server.jobs import Job
from mobile_llm.server.protocol import CompletionRequest
from mobile_llm.text.messages import prefill_text
from mobile_llm.text.tool_calls import ToolCall

NO_TOKEN = -1  # of a piece that only carries what was held back


def complete(llm: LLM, request: CompletionRequest, job: Job) -> str:
    try:
        return answer(llm, request, job)
    except PromptTooLongError as error:
        if not request.context:
            raise
        step = "raise num_ctx" if error.context == request.context else "free memory, if the model can hold more"
        cause = f"The prompt has {error.tokens} tokens, and num_ctx {request.context} gives room for {error.context}."
        raise ParameterError("num_ctx", f"{cause} Shorten it, or {step}.", "context_length_exceeded") from None


def answer(llm: LLM, request: CompletionRequest, job: Job) -> str:
    tools = request.tools
    if tools.required or (tools.offered and request.schema is not None):
        return under_schema(llm, request, job, tools.any_call_schema(None if tools.required else request.schema))
    if request.messages is None:
        reply = llm.generate(request.prompt, schema=request.schema, **request.options)
    else:
        reply = llm.chat(request.messages, tools=tools.offered or None, schema=request.schema, **request.options)
    held: list[ToolCall] = []  # where a tool is strict, calls wait until all have been checked
    with job.begin(reply):
        for piece in reply:
            if piece.tool_calls:
                calls = piece.tool_calls if tools.parallel else piece.tool_calls[:1]
                held += calls if tools.strict else ()
                piece = replace(piece, tool_calls=() if tools.strict else calls)
            job.emit(piece)
            if reply.tool_calls and not tools.parallel:
                break
    if not tools.keep_their_schemas(held):
        options = {name: value for name, value in request.options.items() if name not in NOT_WITH_SCHEMA}
        if "max_tokens" in options:  # it bounds both tries together
            options["max_tokens"] -= reply.generated_tokens
        again = replace(request, options=options | {"think": False})  # it has thought already
        return under_schema(llm, again, job, tools.same_calls_schema(held))
    if held:
        job.emit(Piece(NO_TOKEN, tool_calls=held))
    return "tool_calls" if reply.tool_calls and not tools.parallel else finish_reason(reply)


def under_schema(llm: LLM, request: CompletionRequest, job: Job, schema: dict[str, Any]) -> str:
    """Only the whole JSON tells calls from an answer, so its text is held back."""
    assert request.messages
    with job.begin(llm.chat(request.messages, tools=request.tools.offered, schema=schema, **request.options)) as reply:
        for piece in reply:
            job.emit(replace(piece, text=""))
    reason = finish_reason(reply)
    if reason == "stop" and (calls := request.tools.read_calls(prefill_text(request.messages) + reply.text)):
        job.emit(Piece(NO_TOKEN, tool_calls=calls))
        return "tool_calls"
    if request.schema is not None and not request.tools.required:
        job.emit(Piece(NO_TOKEN, reply.text))
    return reason


def finish_reason(reply: Reply) -> str:
    """OpenAI has one word for every reply that was cut short: by max_tokens, the context or the battery."""
    return str(reply.finish_reason) if reply.finish_reason in ("stop", "tool_calls") else "length"
