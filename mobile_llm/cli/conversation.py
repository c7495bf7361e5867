"""One chat in the terminal: its model, its transcript, and the taking of a turn."""

import contextlib
import os
import textwrap
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from mobile_llm.apps import chat_pictures, chats
from mobile_llm.apps.attachments import Attachments, Problems
from mobile_llm.apps.documents import consultation
from mobile_llm.apps.documents.library import Library
from mobile_llm.apps.turn import CHECKPOINT_SECONDS, UNFINISHED, Continuation, Turn, last_question
from mobile_llm.cli import chat_settings, options, terminal
from mobile_llm.cli.reply_view import ReplyView, ctrl_c_cancels
from mobile_llm.cli.signals import Termination
from mobile_llm.errors import MobileLLMError

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM
    from mobile_llm.engine.reply import Reply

RECAP_CHARACTERS = 600
CHAT_ENDINGS = {  # the governor tells of a low battery itself
    "length": "The reply was cut at its token limit. /continue goes on.",
    "context": "The reply was cut: the context is full. Raise it with /set context N.",
    "cancelled": "Stopped.",
}
# The KV state is large. It is written when this much would have to be read again after a kill, and on leaving.
STATE_TOKENS, STATE_SHARE = 256, 1 / 8


def lasting_name(model: str) -> str:
    """A name that finds the model from any folder."""
    path = os.path.expanduser(model)
    return os.path.abspath(path) if os.path.isfile(path) or path.startswith(".") else path


def is_companion(setting: str, value: object) -> bool:
    """Whether it names a file that belongs to one model, and must not go on to the next."""
    return setting in ("mmproj", "lora", "draft") and value not in (None, "none")


class Conversation:
    def __init__(self, model: str, flags: Mapping[str, Any], settings: dict[str, Any], ending: Termination) -> None:
        companions = {name: path for name, path in {**flags, **settings}.items() if is_companion(name, path)}
        settings |= {name: lasting_name(path) for name, path in companions.items()}
        self.flags, self.ending = {**flags, **dict.fromkeys(companions)}, ending
        self.view = ReplyView(markdown=True)
        self.llm = self.open_llm(model, settings)
        self.chat = chats.Chat(lasting_name(model), settings=settings)
        self.library = Library(
            options.lazy_embedder(flags, self.view.note), lambda: bool(self.llm.scheduler.generations)
        )
        self.unsaved = False
        self.between_tokens: Callable[[], None] = lambda: None
        self.begin(flags.get("system"))

    def open_llm(self, model: str, settings: Mapping[str, Any]) -> "LLM":
        return options.open_llm(model, {**self.flags, **settings}, self.view.note)

    @property
    def system(self) -> str | None:
        return self.chat.system

    @property
    def sampling(self) -> dict[str, Any]:
        return options.sampling({**self.flags, **self.chat.settings})

    def begin(self, system: str | None) -> None:
        messages = [{"role": "system", "content": system}] if system else []
        self.enter(chats.Chat(self.chat.model, messages, settings=self.chat.settings))

    def enter(self, chat: chats.Chat) -> None:
        self.chat = chat
        self.attachments = Attachments(Problems(self.view.note))
        self.refused: Turn | None = None  # for /retry and /edit
        self.prefill = chat.draft  # what the next prompt starts with
        self.editing = False
        self.listed: list[str] = []  # the ids behind the numbers that /chats has just shown
        self.searched_for = ""  # in that list
        self.to_delete: str | None = None  # the chat that /delete has just asked about
        self.last: Reply | None = None
        self.tokens_since_state = 0

    def leave_if_deleted(self) -> None:
        """What comes next starts a new chat, with whatever has been attached for it."""
        if self.chat.is_deleted:
            attachments = self.attachments
            self.forget()
            self.attachments = attachments
            self.view.note("This chat was deleted elsewhere, so a new one begins.", style="")

    def forget(self) -> None:
        """Go on from a chat that has been deleted."""
        self.unsaved = False
        self.llm.reset()
        self.begin(self.system)

    def open(self, chat: chats.Chat) -> None:
        """Go on from a saved chat, with its own model and settings if they load."""
        settings = chat_settings.from_flags(self.flags) | chat_settings.stored_in(chat)
        engines = [options.given({**self.flags, **each}, options.ENGINE) for each in (settings, self.chat.settings)]
        if chat.model == self.chat.model and engines[0] == engines[1]:
            return self.resume(chat, settings)
        try:
            self.switch_model(chat.model, settings)
        except MobileLLMError as error:
            self.view.note(f"{error}\nGoing on with {self.llm.name}.")
            if engines[0] != engines[1]:
                self.switch_model(self.chat.model, settings)
        self.resume(chat, settings)

    def resume(self, chat: chats.Chat, settings: dict[str, Any]) -> None:
        """Go on from a saved chat, with the model that is loaded."""
        chat.model, chat.settings = self.chat.model, settings
        self.enter(chat)
        self.llm.load_state(chat.id)
        self.view.note(f"Resumed: {textwrap.shorten(chat.title, 30, placeholder='…')}")
        last_turn = chat.messages[last_question(chat.messages) :]
        if terminal.is_interactive():
            for message in last_turn:
                text = message["content"]
                text = text if len(text) <= RECAP_CHARACTERS else text[:RECAP_CHARACTERS] + "…"
                text = "[picture] " * len(message.get(chat_pictures.KEY, [])) + text
                self.view.feed(f"> {text}" if message["role"] == "user" else text)
                self.view.end()
        if len(last_turn) == 1:
            self.view.note("The last message has no reply yet. /retry answers it.")
        elif last_turn and last_turn[-1].get("finish_reason") in UNFINISHED:
            self.view.note("The last reply was not finished. /continue goes on, and /retry answers again.")

    def set_system(self, system: str | None) -> None:
        self.chat.set_system(system)
        if self.chat.revision:
            self.save()

    def switch_model(self, model: str, settings: dict[str, Any], old_flags: Mapping[str, Any] | None = None) -> None:
        """Two models seldom fit together, so the old one is closed first, and opened again if the new one fails."""
        from mobile_llm.engine import supported

        supported.fetch(model, terminal.progress)
        self.save_state()
        self.llm.close()
        try:
            self.llm = self.open_llm(model, settings)
        except BaseException:
            self.llm = self.open_llm(self.chat.model, {**(old_flags or {}), **self.chat.settings})
            raise
        self.chat.model, self.chat.settings, self.last = lasting_name(model), settings, None

    def ask(self, question: str, *, replace: bool = False, search: bool = True) -> None:
        """Take a turn, or take the last one again. The question is on disk before the model sees it."""
        if replace and self.refused:
            replace = self.refused.start < len(self.chat.messages)
        text, searched = self.attachments.compose(self.llm, question, self.system, self.sampling.get("max_tokens"))
        consultation.search_in(self.chat, [*consultation.searched_in(self.chat), *searched])
        pictures = self.attachments.pictures
        at = last_question(self.chat.messages) if replace else None
        turn = Turn(self.chat.messages, text, at=at, pictures=chat_pictures.store(pictures))
        self.attachments = Attachments(self.attachments.problems)
        self.refused, self.chat.messages = None, turn.transcript()
        if terminal.is_interactive():
            self.chat.draft = ""
        self.save_if_possible()
        try:
            reply = self.start_reply(turn, question if search else None)
        except MobileLLMError as refusal:
            if not pictures:
                raise
            self.attachments.pictures = pictures
            chat_pictures.remove_unlisted(map(chat_pictures.name_of, pictures), chats.folder())
            raise MobileLLMError(f"{refusal}\nThe picture stays attached; `/file -` drops it.") from None
        self.show(turn, reply)

    def continue_reply(self) -> None:
        turn = Continuation(self.chat.messages)
        question = turn.prompt[last_question(turn.prompt)]["content"]
        self.show(turn, self.reply_to([*self.with_passages(turn, turn.prompt[:-1], question), turn.prompt[-1]]))

    def undo(self) -> str:
        """Remove the last turn, and give its question back."""
        if self.refused and self.refused.asked:
            question, self.refused = self.refused.question, None
            return question
        if (index := last_question(self.chat.messages)) == len(self.chat.messages):
            raise MobileLLMError("There is no turn to undo.")
        removed, self.chat.messages, self.last = self.chat.messages[index:], self.chat.messages[:index], None
        self.save()
        pictures = (name for each in chats.all_messages(removed) for name in each.get(chat_pictures.KEY, []))
        chat_pictures.remove_unlisted(pictures, chats.folder())
        return removed[0]["content"]

    def change_setting(self, name: str, value: Any) -> None:
        """None is the default. One of the engine's loads the model again."""
        flags, self.flags = self.flags, {**self.flags, name: None}
        settings = options.given({**self.chat.settings, name: value}, [*self.chat.settings, name])
        if name in options.ENGINE:
            try:
                self.switch_model(self.chat.model, settings, flags)
            except BaseException:
                self.flags = flags
                raise
            self.llm.load_state(self.chat.id)
        self.chat.settings = settings
        self.save()

    def show(self, turn: Turn, reply: "Reply") -> None:
        with ctrl_c_cancels(reply), self.ending.deferred(reply.cancel):
            try:
                self.stream(turn, reply)
            finally:
                # What has been shown is kept, whatever ended it. The status line comes once it is on disk.
                self.chat.messages, self.last = turn.transcript(reply.message, reply.finish_reason), reply
                if reply.generated_tokens:
                    self.tokens_since_state += reply.prompt_tokens - reply.cached_tokens + reply.generated_tokens
                self.save()
        self.view.list_sources(turn.sources)
        if ending := CHAT_ENDINGS.get(reply.finish_reason or ""):
            self.view.note(ending)
        if turn.keeps_earlier(reply.message, reply.finish_reason):
            self.view.note("The earlier answer stays.")
        self.view.note(self.status(reply))
        if self.tokens_since_state >= max(STATE_TOKENS, self.llm.context_used * STATE_SHARE):
            self.save_state()

    def start_reply(self, turn: Turn, search_for: str | None) -> "Reply":
        """A question that is refused leaves the transcript, where it would crowd out the turns before it."""
        try:
            return self.reply_to(
                turn.prompt if search_for is None else self.with_passages(turn, turn.prompt, search_for)
            )
        except MobileLLMError:
            self.chat.messages, self.refused = turn.before, turn
            if terminal.is_interactive():
                self.keep_draft("")
            self.save_if_possible()
            raise

    def reply_to(self, messages: list[chats.Message]) -> "Reply":
        think = options.given({**self.flags, **self.chat.settings}, ["think"])
        return self.llm.chat(chat_pictures.shown(messages), drop_old_turns=True, **self.sampling, **think)

    def with_passages(self, turn: Turn, messages: list[chats.Message], question: str) -> list[chats.Message]:
        reading = consultation.consult(
            self.library,
            self.llm,
            messages,
            consultation.searched_in(self.chat),
            self.attachments.problems,
            terminal.progress,
            question=question,
            max_tokens=self.sampling.get("max_tokens"),
        )
        if reading.note:
            self.view.note(reading.note)
        turn.sources = reading.sources
        return reading.messages

    def stream(self, turn: Turn, reply: "Reply") -> None:
        due = time.monotonic() + CHECKPOINT_SECONDS

        def after_piece() -> None:
            nonlocal due
            self.between_tokens()
            if time.monotonic() >= due:
                self.chat.messages = turn.transcript(reply.message)
                self.save_if_possible()
                due = time.monotonic() + CHECKPOINT_SECONDS

        self.view.stream(reply, after_piece)

    def keep_draft(self, text: str) -> None:
        """Store what stands at the prompt, or else a new question that was refused."""
        if not text and self.refused and self.refused.asked:
            text = self.refused.question
        if text != self.chat.draft and not self.chat.is_deleted:
            self.chat.draft = text
            self.save_if_possible()

    def status(self, reply: "Reply") -> str:
        parts = [f"{rate:.{rate < 100:d}f} tok/s"] if (rate := decode_rate(reply)) else []
        parts += [f"{self.llm.context_used}/{self.llm.context}", self.llm.governor.readings().summary()]
        return " · ".join(filter(None, parts))

    def save(self) -> None:
        """Write the transcript. If that fails the turns stay in memory, and the next call writes them all."""
        self.unsaved, chat_id = True, self.chat.id
        with self.ending.deferred():
            if self.chat.draft or len(self.chat.messages) > (self.system is not None):
                with contextlib.suppress(chats.DeletedError):  # the next line that is typed tells of it
                    chats.save(self.chat)
            else:
                chats.unsave(self.chat)
            self.unsaved = False
        if self.chat.id != chat_id:
            self.view.note(f"This chat was changed elsewhere. Both are kept; this one is now {self.chat.id}.")

    def save_if_possible(self) -> None:
        """A failure is reported by the save that ends the turn, or the chat."""
        with contextlib.suppress(MobileLLMError, OSError):
            self.save()

    def save_state(self) -> None:
        if self.tokens_since_state and not self.unsaved and not self.chat.is_deleted:
            self.llm.save_state(self.chat.id)
            self.tokens_since_state = 0

    def put_away(self) -> None:
        """Before leaving this chat. Raises if it is not on disk."""
        if self.unsaved:
            self.save()
        self.save_state()

    def close(self) -> None:
        with self.ending.deferred(), contextlib.closing(self.llm), contextlib.closing(self.library):
            self.put_away()


def decode_rate(reply: "Reply") -> float | None:
    """The first token comes out of reading the prompt."""
    return (reply.generated_tokens - 1) / reply.decode_seconds if reply.decode_seconds else None
