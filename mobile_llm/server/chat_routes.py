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
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from mobile_llm.apps import chat_pictures, chats
from mobile_llm.apps.attachments import Attachments, Problems
from mobile_llm.apps.documents import consultation
from mobile_llm.apps.documents.library import Library
from mobile_llm.apps.parameters import OBJECT, TEXT, Parameters
from mobile_llm.apps.turn import Turn, last_question, with_alternative
from mobile_llm.engine.llm import DEFAULT_CONTEXT, LLM
from mobile_llm.engine.options import COUNT, RULES, SWITCH, Rule
from mobile_llm.engine.reply import Reply
from mobile_llm.errors import MobileLLMError
from mobile_llm.images import sources
from mobile_llm.images.picture import Picture
from mobile_llm.runtime.runner import no_progress
from mobile_llm.server import chat_changes, page_files
from mobile_llm.server.body import read_object
from mobile_llm.server.failures import Failure, check_device, invalid, json_response
from mobile_llm.server.jobs import Jobs
from mobile_llm.server.models import Models
from mobile_llm.server.page_turn import PageTurn, chat_event

SCRIPTS = ("chat.js", "api.js", "dom.js", "drawer.js", "files.js", "markdown.js", "messages.js", "settings.js")
PAGE = {  # these hold no secret, and need no key
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    "/manifest.json": ("manifest.json", "application/manifest+json"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/{name}": (name, "text/javascript") for name in (*SCRIPTS, "vendor/markdown-it.min.js")},
}
CHATS_LISTED = 30
THUMBNAIL_PIXELS = 640
EVENTS = "application/x-ndjson"
STEP = Rule("1 or -1", lambda value: value in (1, -1))
CHANGED_ELSEWHERE = "This chat has been changed elsewhere. Open it again from the list of chats."


class Asked(NamedTuple):
    question: str | None  # None asks the last one again
    files: list[dict[str, str]]
    changes: Mapping[str, Any]
    at: int | None
    was: str | None

    def place_in(self, chat: chats.Chat) -> tuple[str, int | None]:
        """The question, and the index of the one that it replaces."""
        if self.question is None:
            if (index := last_question(chat.messages)) == len(chat.messages):
                raise invalid("retry", "This chat has no question yet. Send one.")
            return chat.messages[index]["content"], index
        replaced = [(each["role"], each["content"]) for each in chat.messages[self.at :][:1]]
        if self.at is not None and replaced != [("user", self.was)]:
            raise Failure(409, CHANGED_ELSEWHERE)
        return self.question, self.at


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
            Route("/chats/{id}", self.change_chat, methods=["PATCH"]),
            Route("/chats/{id}", self.delete_chat, methods=["DELETE"]),
            Route("/chats/{id}/stop", self.stop_reply, methods=["POST"]),
            Route("/pictures/{name}", show_picture),
            *(Route(path, page_file) for path in PAGE),
        ]

    def turn_of(self, chat_id: str | None) -> PageTurn | None:
        found = (each for each in self.turns.values() if chat_id in (each.first_id, each.chat.id) and not each.released)
        return next(found, None)

    async def list_chats(self, request: Request) -> Response:
        offset, words = request.query_params.get("offset", "0"), request.query_params.get("words", "")
        if not offset.isdecimal() or len(offset) > 9:
            raise invalid("offset", "offset is not a count of chats. Send a whole number.")
        only_in_memory = [
            chats.Summary(each.chat.id, time.time(), each.chat.title, each.chat.model)
            for each in self.turns.values()
            if each.chat.revision is None and not each.released and each.chat.has_words(words)
        ]
        skipped = max(int(offset) - len(only_in_memory), 0)
        on_disk = await asyncio.to_thread(chats.recent, CHATS_LISTED + 1, skipped, words)
        found = [asdict(each) for each in only_in_memory[int(offset) :] + on_disk]
        return json_response({"chats": found[:CHATS_LISTED], "more": len(found) > CHATS_LISTED})

    async def show_chat(self, request: Request) -> Response:
        if turn := self.turn_of(request.path_params["id"]):
            return streamed(turn, request)
        return at_rest(await load(request.path_params["id"]))

    async def change_chat(self, request: Request) -> Response:
        """Makes the `changes`, or shows the version of the message `at` that is a `step` further on."""
        given = Parameters(await read_object(request))
        changes, at, step = given.take("changes", OBJECT) or {}, given.take("at", COUNT), given.take("step", STEP)
        given.finish()
        async with self.changing:
            earlier, chat = await self.idle_chat(request.path_params["id"])
            if at is not None:
                if not (at < len(chat.messages) and chat.messages[at].get("alternatives")):
                    raise Failure(409, CHANGED_ELSEWHERE)
                chat.messages = with_alternative(chat.messages, at, step or 1)
            chat_changes.apply(chat, changes)
            await asyncio.to_thread(chats.save, chat)
            if earlier:
                await asyncio.to_thread(earlier.release)
        return at_rest(chat)

    async def idle_chat(self, chat_id: str) -> tuple[PageTurn | None, chats.Chat]:
        """The turn that still holds it because a save has failed, if any, and the chat."""
        if not (earlier := self.turn_of(chat_id)):
            return None, await load(chat_id)
        if earlier.writing:
            raise Failure(409, "A reply is being written in this chat. Wait for it, or stop it.")
        return earlier, earlier.chat

    async def take_turn(self, request: Request) -> Response:
        """Answers `question`, or with `retry` the last one again. Without an `id` it begins a chat.

        `model` is a name from /v1/models; by default the chat's own, if that is on offer. An edited question has the
        index `at` of the one that it replaces, and the text that this one `was`. `changes` are made first.
        """
        given = Parameters(await read_object(request, page_files.MAX_REQUEST_BYTES))
        chat_id, retry = given.take("id", TEXT), given.take("retry", SWITCH)
        question = None if retry else given.take("question", TEXT, required=True)
        files = [] if retry else given.take("files", page_files.FILES) or []
        asked = Asked(
            question, files, given.take("changes", OBJECT) or {}, given.take("at", COUNT), given.take("was", TEXT)
        )
        name = given.take("model", TEXT)
        given.finish()
        if name or not chat_id:
            slot = await self.models.find(name)
        else:
            slot = await self.models.find_or_default((await self.idle_chat(chat_id))[1].model)
        llm = await self.models.acquire(slot)
        try:
            await check_device(llm.governor)
            page_turn = await self.start_turn(llm, chat_id, asked)
        except BaseException:
            self.models.release(slot)
            raise
        task = asyncio.create_task(page_turn.run(partial(self.models.release, slot)))
        self.turns[task] = page_turn
        task.add_done_callback(self.turns.pop)
        return streamed(page_turn, request)

    async def start_turn(self, llm: LLM, chat_id: str | None, asked: Asked) -> PageTurn:
        async with self.changing:
            earlier, chat = await self.idle_chat(chat_id) if chat_id else (None, self.new_chat(llm))
            chat_changes.apply(chat, asked.changes)
            question, at = asked.place_in(chat)
            # A refusal comes before anything is stored, and the page still has the question as its draft.
            page_turn = PageTurn(chat, *await asyncio.to_thread(self.begin, llm, chat, question, asked.files, at))
            self.jobs.submit(page_turn.job)
            if earlier:
                await asyncio.to_thread(earlier.release)
            chat.model = stored_name(llm)
            if llm.context > stored_context(chat):  # or the terminal might not fit what was said here
                chat.settings["context"] = llm.context
            await asyncio.to_thread(page_turn.save)
        return page_turn

    def begin(
        self, llm: LLM, chat: chats.Chat, question: str, files: list[dict[str, str]], at: int | None
    ) -> tuple[Turn, Reply, list[str]]:
        """The turn, its reply, and what the user should know of its documents."""
        options = self.defaults | {
            name: each for name, each in chat.settings.items() if name in RULES or name == "think"
        }
        notes, kept, limit = list[str](), list[Path](), options.get("max_tokens")
        attachments = Attachments(Problems(notes.append))
        with page_files.uploaded(files, kept) as paths:
            attachments.add_all(paths)
            text, searched = attachments.compose(llm, question, chat.system, limit)
            names = chat_pictures.store(attachments.pictures)
            turn = Turn(chat.messages, text, at=at, pictures=names)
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


async def load(chat_id: str) -> chats.Chat:
    try:
        return await asyncio.to_thread(chats.load, chat_id)
    except MobileLLMError as error:
        if chats.ID.fullmatch(chat_id) and not chats.path_of(chat_id).exists():
            raise Failure(
                400, "This chat has been deleted. What you send now starts a new one.", "chat_deleted"
            ) from None
        raise Failure(400, str(error), "chat_unreadable") from None


def at_rest(chat: chats.Chat) -> Response:
    return Response(json.dumps(chat_event(chat)) + "\n", media_type=EVENTS)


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
