"""A turn of the page's chat. It belongs to the server, so a page that is reloaded finds its reply still going on."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any

from mobile_llm.apps import chats
from mobile_llm.apps.turn import CHECKPOINT_SECONDS, Turn
from mobile_llm.engine.reply import Reply
from mobile_llm.errors import MobileLLMError
from mobile_llm.server.jobs import Job
from mobile_llm.server.streaming import GATHER_SECONDS

Event = dict[str, Any]
UNWATCHED_SECONDS = 10.0  # after which a reply that no page follows is stopped, for the battery's sake
SHOWN_KEYS = ("role", "content", "reasoning_content", "finish_reason", "sources", "pictures")


def chat_event(chat: chats.Chat, writing: bool = False, unsaved: str | None = None) -> Event:
    def shown(message: chats.Message) -> chats.Message:
        versions = {"versions": len(others) + 1} if (others := message.get("alternatives")) else {}
        return {key: message[key] for key in SHOWN_KEYS if key in message} | versions

    about = {"id": chat.id, "model": chat.model, "title": chat.title, "system": chat.system, "settings": chat.settings}
    return {"chat": about | {"messages": list(map(shown, chat.messages)), "writing": writing, "unsaved": unsaved}}


class PageTurn:
    def __init__(self, chat: chats.Chat, turn: Turn, reply: Reply, notes: list[str]) -> None:
        self.chat, self.turn, self.reply, self.notes = chat, turn, reply, notes
        self.first_id = chat.id  # a chat that is changed from elsewhere goes on under another
        self.job = Job(self.read_reply)
        self.message = reply.message  # as far as pages have been told, and so as far as it is stored
        self.finish_reason: str | None = None
        self.writing = True
        self.unsaved: str | None = None  # why the last save failed
        self.released = False
        self.saving = threading.Lock()
        self.watchers = 0  # pages

    def read_reply(self, job: Job) -> str:
        with job.begin(self.reply) as reply:
            reply.read()
        return str(reply.finish_reason)

    def save(self) -> None:
        with self.saving:
            if self.released:
                return
            self.chat.messages = self.turn.transcript(self.message, self.finish_reason)
            try:
                chats.save(self.chat)
                self.unsaved = None
            except chats.DeletedError as error:
                self.job.cancel()
                self.released, self.unsaved = True, None
                self.notes.append(str(error))
            except MobileLLMError as error:
                self.unsaved = str(error)

    def release(self) -> None:
        """Stop, and save no more: the chat is being deleted, or a later turn has taken it over."""
        self.job.cancel()
        with self.saving:
            self.released = True

    async def run(self, release_model: Callable[[], None]) -> None:
        """Follow the reply to its end, and go on until the chat is on disk."""
        try:
            try:
                await self.follow_reply()
            finally:
                release_model()
            await asyncio.to_thread(self.save)
            self.writing = False
            while self.unsaved and not self.released:
                await asyncio.sleep(CHECKPOINT_SECONDS)
                await asyncio.to_thread(self.save)
        except asyncio.CancelledError:  # the server is exiting
            self.save()
            raise

    async def follow_reply(self) -> None:
        job, saved = self.job, self.message
        saved_at = watched_at = time.monotonic()
        while not (job.done or job.cancelled):
            await asyncio.sleep(GATHER_SECONDS)
            self.message, now = self.reply.message, time.monotonic()
            if self.watchers:
                watched_at = now
            if now - watched_at > UNWATCHED_SECONDS:
                job.cancel()
            elif now - saved_at > CHECKPOINT_SECONDS and (self.message != saved or self.unsaved):
                saved, saved_at = self.message, now
                await asyncio.to_thread(self.save)
        self.finish_reason = self.reply.finish_reason or "cancelled"  # read first: a finished reply's text is whole
        self.message = self.reply.message

    async def events(self, has_left: Callable[[], Awaitable[bool]]) -> AsyncIterator[Event]:
        """The chat, what the reply adds as it comes, and last the chat as it was stored."""
        self.watchers += 1
        try:
            text = thinking = ""
            told: Event = {}
            tiles = 0.0, 0
            while self.writing:
                if await has_left():
                    return
                if not told or told["chat"]["unsaved"] != self.unsaved:
                    told = chat_event(
                        replace(self.chat, id=self.first_id, messages=self.turn.prompt), True, self.unsaved
                    )
                    yield told
                if tiles != self.reply.tiles:
                    yield {"tiles": (tiles := self.reply.tiles)}
                sent = len(text), len(thinking)
                text, thinking = self.message["content"], self.message.get("reasoning_content", "")
                if sent != (len(text), len(thinking)):
                    yield {"text": text[sent[0] :], "thinking": thinking[sent[1] :]}
                await asyncio.sleep(GATHER_SECONDS)
        finally:
            self.watchers -= 1
        yield chat_event(self.chat, False, self.unsaved) | {"notice": " ".join(self.notices())}

    def notices(self) -> list[str]:
        found = [*self.notes, str(self.job.failure)] if self.job.failure and not self.job.cancelled else [*self.notes]
        if dropped := self.reply.dropped_messages:
            found.append(f"The oldest {dropped} messages no longer fit, so the model did not read them.")
        if self.turn.keeps_earlier(self.message, self.finish_reason):
            found.append("The new reply was not finished, so the earlier one stays.")
        if self.chat.id != self.first_id:
            found.append("This chat was changed elsewhere, so it goes on as a copy.")
        return found
