"""One chat in the terminal: its model, its transcript, and the taking of a turn."""

import contextlib
import os
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mobile_llm.apps import chats
from mobile_llm.cli import options, terminal
from mobile_llm.cli.reply_view import ENDINGS, ReplyView, ctrl_c_cancels

if TYPE_CHECKING:
    from mobile_llm.engine.reply import Reply

Message = dict[str, Any]
RECAP_CHARACTERS = 600
# The KV state is large. It is written when this much would have to be read again after a kill, and on leaving.
STATE_TOKENS, STATE_SHARE = 256, 1 / 8


def lasting_name(model: str) -> str:
    """A name that finds the model from any folder."""
    path = os.path.expanduser(model)
    return os.path.abspath(path) if os.path.isfile(path) or path.startswith(".") else path


class Conversation:
    def __init__(self, model: str, flags: Mapping[str, Any]) -> None:
        self.flags = flags
        self.view = ReplyView(markdown=True)
        self.llm = options.open_llm(model, flags, self.view.note)
        self.chat = chats.Chat(lasting_name(model))
        self.unsaved = False
        self.begin(flags.get("system"))

    @property
    def system(self) -> str | None:
        first = self.chat.messages[:1]
        return first[0]["content"] if first and first[0]["role"] == "system" else None

    def begin(self, system: str | None) -> None:
        self.enter(chats.Chat(self.chat.model, [{"role": "system", "content": system}] if system else []))

    def enter(self, chat: chats.Chat) -> None:
        self.chat = chat
        self.attachments: list[str] = []
        self.unanswered: str | None = None  # a question that was refused or stopped, for /retry and /edit
        self.draft = ""  # what the next prompt starts with
        self.editing = False
        self.listed: list[str] = []  # the ids behind the numbers that /chats has just shown
        self.last: Reply | None = None
        self.tokens_since_state = 0

    def resume(self, chat: chats.Chat) -> None:
        """Go on from a saved chat, with the model that is loaded."""
        chat.model = self.chat.model
        self.enter(chat)
        self.llm.load_state(chat.id)
        self.view.note(f"Resumed: {textwrap.shorten(chat.title, 30, placeholder='…')}")
        if terminal.is_interactive():
            for message in chat.messages[self.last_question() :]:
                text = message["content"]
                text = text if len(text) <= RECAP_CHARACTERS else text[:RECAP_CHARACTERS] + "…"
                self.view.feed(f"> {text}" if message["role"] == "user" else text)
                self.view.end()

    def last_question(self) -> int:
        """The index of the user's last message, or past the end."""
        messages = self.chat.messages
        return next((i for i in reversed(range(len(messages))) if messages[i]["role"] == "user"), len(messages))

    def set_system(self, system: str | None) -> None:
        rest = self.chat.messages[self.system is not None :]
        self.chat.messages = [{"role": "system", "content": system}, *rest] if system else rest
        if rest:
            self.save()

    def switch_model(self, model: str) -> None:
        """Two models seldom fit together, so the old one is closed first, and opened again if the new one fails."""
        from mobile_llm.engine import supported

        supported.fetch(model, terminal.progress)
        self.save_state()
        self.llm.close()
        try:
            self.llm = options.open_llm(model, self.flags, self.view.note)
        except BaseException:
            self.llm = options.open_llm(self.chat.model, self.flags, self.view.note)
            raise
        self.chat.model, self.last = lasting_name(model), None

    def ask(self, question: str, *, replace: bool = False) -> None:
        """Take a turn, or take the last one again. The transcript changes only once there is a reply."""
        history = self.chat.messages
        if replace and self.unanswered is None:
            history = history[: self.last_question()]
        self.unanswered = "\n\n".join([*self.attachments, question])
        self.attachments = []
        messages = [*history, {"role": "user", "content": self.unanswered}]
        think = options.given(self.flags, ["think"])
        reply = self.llm.chat(messages, drop_old_turns=True, **options.sampling(self.flags), **think)
        with ctrl_c_cancels(reply):
            try:
                self.view.stream(reply)
            finally:
                # What has been shown is kept, whatever ended it. The status line comes once it is on disk.
                if reply.text or reply.thinking or reply.finish_reason in ("stop", "length"):
                    self.chat.messages = [*messages, reply.message]
                    self.unanswered, self.last = None, reply
                    self.tokens_since_state += reply.prompt_tokens - reply.cached_tokens + reply.generated_tokens
                    self.save()
        if ending := (ENDINGS | {"cancelled": "Stopped."}).get(reply.finish_reason or ""):
            self.view.note(ending)
        self.view.note(self.status(reply))
        if self.tokens_since_state >= max(STATE_TOKENS, self.llm.context_used * STATE_SHARE):
            self.save_state()

    def status(self, reply: "Reply") -> str:
        parts = [f"{rate:.{rate < 100:d}f} tok/s"] if (rate := decode_rate(reply)) else []
        parts += [f"{self.llm.context_used}/{self.llm.context}", self.llm.governor.readings().summary()]
        return " · ".join(filter(None, parts))

    def save(self) -> None:
        """Write the transcript. If that fails the turns stay in memory, and the next call writes them all."""
        self.unsaved, chat_id = True, self.chat.id
        chats.save(self.chat)
        self.unsaved = False
        if self.chat.id != chat_id:
            self.view.note(f"This chat was changed elsewhere. Both are kept; this one is now {self.chat.id}.")

    def save_state(self) -> None:
        if self.tokens_since_state and not self.unsaved:
            self.llm.save_state(self.chat.id)
            self.tokens_since_state = 0

    def put_away(self) -> None:
        """Before leaving this chat. Raises if it is not on disk."""
        if self.unsaved:
            self.save()
        self.save_state()

    def close(self) -> None:
        with contextlib.closing(self.llm):
            self.put_away()


def decode_rate(reply: "Reply") -> float | None:
    """The first token comes out of reading the prompt."""
    return (reply.generated_tokens - 1) / reply.decode_seconds if reply.decode_seconds else None
