"""The chat page's files, and the routes behind it. They serve our page alone, and may change with it.

A chat is sent as lines of JSON, the events of `PageTurn.events`. One at rest is a single line.
"""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import asdict
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from mobile_llm.apps import chat_pictures, chats
from mobile_llm.apps.attachments import Attachments, Problems
from mobile_llm.apps.documents import consultation
from mobile_llm.apps.documents.library import Library
from mobile_llm.apps.parameters import TEXT, Parameters
from mobile_llm.apps.turn import Turn, last_question
from mobile_llm.engine.llm import DEFAULT_CONTEXT, LLM
from mobile_llm.engine.options import RULES, SWITCH
from mobile_llm.engine.reply import Reply
from mobile_llm.errors import MobileLLMError
from mobile_llm.images import sources
from mobile_llm.images.picture import Picture
from mobile_llm.runtime.runner import no_progress
from mobile_llm.server import page_files
from mobile_llm.server.body import read_object
from mobile_llm.server.failures import Failure, check_device, invalid, json_response
from mobile_llm.server.jobs import Jobs
from mobile_llm.server.models import Models
from mobile_llm.server.page_turn import PageTurn, chat_event

SCRIPTS = ("chat.js", "api.js", "files.js", "markdown.js", "vendor/markdown-it.min.js")
PAGE = {  # these hold no secret, and need no key
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    **{f"/{name}": (name, "text/javascript") for name in SCRIPTS},
}
CHATS_LISTED = 30
THUMBNAIL_PIXELS = 640
EVENTS = "application/x-ndjson"


class ChatRoutes:
    def __init__(self, models: Models, jobs: Jobs, defaults: Mapping[str, Any], library: Library) -> None:
        self.models, self.jobs, self.library, self.system = models, jobs, library, defaults.get("system")
        self.defaults = {name: value for name, value in defaults.items() if name != "system"}
        self.turns: dict[asyncio.Task[None], PageTurn] = {}  # those that are being written, or are not on disk yet
        self.changing = asyncio.Lock()

    def routes(self) -> list[Route]:
        return [
            Route("/chats", self.list_chats),
            Route("/chats", self.take_turn, methods=["POST"]),
            Route("/chats/{id}", self.show_chat),
            Route("/chats/{id}", self.delete_chat, methods=["DELETE"]),
            Route("/chats/{id}/stop", self.stop_reply, methods=["POST"]),
            Route("/pictures/{name}", show_picture),
            *(Route(path, page_file) for path in PAGE),
        ]

    def turn_of(self, chat_id: str | None) -> PageTurn | None:
        found = (each for each in self.turns.values() if chat_id in (each.first_id, each.chat.id) and not each.released)
        return next(found, None)

    async def list_chats(self, request: Request) -> Response:
        offset = request.query_params.get("offset", "0")
        if not offset.isdecimal() or len(offset) > 9:
            raise invalid("offset", "offset is not a count of chats. Send a whole number.")
        only_in_memory = [
            chats.Summary(each.chat.id, time.time(), each.chat.title, each.chat.model)
            for each in self.turns.values()
            if each.chat.revision is None and not each.released
        ]
        on_disk = await asyncio.to_thread(chats.recent, CHATS_LISTED + 1, max(int(offset) - len(only_in_memory), 0))
        found = [asdict(each) for each in only_in_memory[int(offset) :] + on_disk]
        return json_response({"chats": found[:CHATS_LISTED], "more": len(found) > CHATS_LISTED})

    async def show_chat(self, request: Request) -> Response:
        if turn := self.turn_of(request.path_params["id"]):
            return streamed(turn, request)
        chat = await load(request.path_params["id"])
        return Response(json.dumps(chat_event(chat.id, chat.messages)) + "\n", media_type=EVENTS)

    async def take_turn(self, request: Request) -> Response:
        """Answers `question`, or with `retry` the last one again. Without an `id` it begins a chat.

        `model` is a name from /v1/models.
        """
        given = Parameters(await read_object(request, page_files.MAX_REQUEST_BYTES))
        chat_id, retry = given.take("id", TEXT), given.take("retry", SWITCH)
        question = None if retry else given.take("question", TEXT, required=True)
        files = [] if retry else given.take("files", page_files.FILES) or []
        slot = await self.models.find(given.take("model", TEXT))
        given.finish()
        llm = await self.models.acquire(slot)
        try:
            await check_device(llm.governor)
            page_turn = await self.start_turn(llm, chat_id, question, files)
        except BaseException:
            self.models.release(slot)
            raise
        task = asyncio.create_task(page_turn.run(partial(self.models.release, slot)))
        self.turns[task] = page_turn
        task.add_done_callback(self.turns.pop)
        return streamed(page_turn, request)

    async def start_turn(
        self, llm: LLM, chat_id: str | None, question: str | None, files: list[dict[str, str]]
    ) -> PageTurn:
        """With no `question`, the last one is asked again."""
        retry = question is None
        async with self.changing:
            earlier = self.turn_of(chat_id)
            if earlier and earlier.writing:
                raise Failure(409, "A reply is being written in this chat. Wait for it, or stop it.")
            chat = earlier.chat if earlier else await load(chat_id) if chat_id else self.new_chat(llm)
            question = question_to_retry(chat) if question is None else question
            # A refusal comes before anything is stored, and the page still has the question as its draft.
            page_turn = PageTurn(chat, *await asyncio.to_thread(self.begin, llm, chat, question, files, retry))
            self.jobs.submit(page_turn.job)
            if earlier:
                await asyncio.to_thread(earlier.release)
            chat.model = stored_name(llm)
            if llm.context > stored_context(chat):  # or the terminal might not fit what was said here
                chat.settings["context"] = llm.context
            await asyncio.to_thread(page_turn.save)
        return page_turn

    def begin(
        self, llm: LLM, chat: chats.Chat, question: str, files: list[dict[str, str]], retry: bool
    ) -> tuple[Turn, Reply, list[str]]:
        """The turn, its reply, and what the user should know of its documents."""
        options = self.defaults | {
            name: each for name, each in chat.settings.items() if name in RULES or name == "think"
        }
        system = next((each["content"] for each in chat.messages[:1] if each["role"] == "system"), None)
        notes, kept, limit = list[str](), list[Path](), options.get("max_tokens")
        attachments = Attachments(Problems(notes.append))
        with page_files.uploaded(files, kept) as paths:
            attachments.add_all(paths)
            text, searched = attachments.compose(llm, question, system, limit)
            names = chat_pictures.store(attachments.pictures)
            turn = Turn(chat.messages, text, replace=retry, pictures=names)
            roots = [*consultation.searched_in(chat), *searched]
            reading = consultation.consult(
                self.library,
                llm,
                turn.prompt,
                roots,
                attachments.problems,
                no_progress,
                question=question,
                max_tokens=limit,
            )
            try:
                reply = llm.chat(chat_pictures.shown(reading.messages), **options)
            except MobileLLMError:
                chat_pictures.remove_unlisted(names, chats.folder())
                raise
            kept += searched
        consultation.search_in(chat, roots)
        turn.sources = reading.sources
        return turn, reply, [page_files.by_name(note, [*paths, *roots]) for note in [*notes, reading.note] if note]

    def new_chat(self, llm: LLM) -> chats.Chat:
        settings = dict(self.defaults)
        if llm.context != DEFAULT_CONTEXT:
            settings["context"] = llm.context
        if llm.kv != "f16":
            settings["kv"] = llm.kv
        if llm.vision.mmproj:
            settings["mmproj"] = os.path.abspath(llm.vision.mmproj)
        messages = [{"role": "system", "content": self.system}] if self.system else []
        return chats.Chat(stored_name(llm), messages, settings=settings)

    async def stop_reply(self, request: Request) -> Response:
        if turn := self.turn_of(request.path_params["id"]):
            turn.job.cancel()
        return json_response({})

    async def delete_chat(self, request: Request) -> Response:
        async with self.changing:
            if turn := self.turn_of(request.path_params["id"]):
                await asyncio.to_thread(turn.release)
            await asyncio.to_thread(chats.delete, request.path_params["id"])
        await self.models.forget_prompts()
        return json_response({})


def stored_name(llm: LLM) -> str:
    """A model that was opened by its path is named after the file, and only the path finds it again."""
    return os.path.abspath(llm.path) if llm.name == llm.path.stem else llm.name


def stored_context(chat: chats.Chat) -> int:
    context = chat.settings.get("context")
    return context if isinstance(context, int) else DEFAULT_CONTEXT


def question_to_retry(chat: chats.Chat) -> str:
    if (index := last_question(chat.messages)) == len(chat.messages):
        raise invalid("retry", "This chat has no question yet. Send one.")
    return chat.messages[index]["content"]


async def load(chat_id: str) -> chats.Chat:
    try:
        return await asyncio.to_thread(chats.load, chat_id)
    except MobileLLMError as error:
        raise Failure(400, str(error), "chat_unreadable") from None


def streamed(turn: PageTurn, request: Request) -> Response:
    async def lines() -> AsyncIterator[str]:
        async for event in turn.events(request.is_disconnected):
            yield json.dumps(event) + "\n"

    return StreamingResponse(lines(), media_type=EVENTS)


def show_picture(request: Request) -> Response:
    """As a data: URL, since an <img> could not send the key."""
    if not chat_pictures.NAME.fullmatch(name := request.path_params["name"]):
        raise Failure(404, "There is no such picture. Open the chat again.")
    picture = Picture(sources.read(chat_pictures.folder() / name, name))
    return json_response({"url": sources.data_url(picture.thumbnail(THUMBNAIL_PIXELS))})


async def page_file(request: Request) -> Response:
    name, media_type = PAGE[request.scope["path"]]
    return Response((resources.files("mobile_llm.server") / "page" / name).read_bytes(), media_type=media_type)
