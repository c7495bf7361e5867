"""What a turn does to a chat's messages, from its question to the end of its reply, however that comes."""

from collections.abc import Sequence

from mobile_llm.apps import chat_pictures
from mobile_llm.apps.chats import Message
from mobile_llm.errors import MobileLLMError

CHECKPOINT_SECONDS = 2.0  # between saves of a reply under way: what a kill can take of it
UNFINISHED = ("cancelled", "error", "battery")  # the finish reasons of a reply that was not let run to its end


def last_question(messages: Sequence[Message]) -> int:
    """The index of the user's last message, or past the end."""
    return next((i for i in reversed(range(len(messages))) if messages[i]["role"] == "user"), len(messages))


class Turn:
    """A new question after `messages`, or one that replaces those from `at` on. The same text again is a retry.

    `pictures` are stored ones. A question that replaces another has that one's too.
    """

    def __init__(
        self, messages: list[Message], question: str, *, at: int | None = None, pictures: Sequence[str] = ()
    ) -> None:
        at = len(messages) if at is None else at
        self.before, self.question = messages, question
        earlier = messages[at].get(chat_pictures.KEY, []) if at < len(messages) else []
        names = [*earlier, *(name for name in pictures if name not in earlier)]
        self.is_retry = at < len(messages) and messages[at]["content"] == question and names == earlier
        self.start = at + self.is_retry  # of the messages that this turn replaces
        message: Message = {"role": "user", "content": question, **({chat_pictures.KEY: names} if names else {})}
        self.asked = [] if self.is_retry else [message]
        self.prompt = [*messages[: self.start], *self.asked]
        self.sources: list[str] = []  # of the passages that the reply is given

    def transcript(self, reply: Message | None = None, finish_reason: str | None = None) -> list[Message]:
        """The chat's messages, given the reply so far.

        Where the earlier answer stays, a retry becomes its alternative, and an edited question follows it.
        """
        kept, old, new = self.before[: self.start], self.before[self.start :], self.added(reply, finish_reason)
        if not old or not new:
            return self.before + new
        if self.keeps_earlier(reply, finish_reason):
            return kept + (preferring(old, new) if self.is_retry else old + new)
        return kept + preferring(new, old)

    def keeps_earlier(self, reply: Message | None, finish_reason: str | None) -> bool:
        """An unfinished reply never displaces a finished or a longer one."""
        old, new = self.before[self.start :], self.added(reply, finish_reason)
        return bool(old) and not is_finished(new) and (is_finished(old) or length(old) > length(new))

    def added(self, reply: Message | None, finish_reason: str | None) -> list[Message]:
        """A reply with no finish reason yet is stored as cancelled, which a kill would make it."""
        finish_reason = finish_reason or "cancelled"
        if not reply or (finish_reason in UNFINISHED and not length([reply])):
            return self.asked
        if self.sources:
            reply = reply | {"sources": self.sources}
        return [*self.asked, reply if finish_reason == "stop" else reply | {"finish_reason": finish_reason}]


class Continuation(Turn):
    """More of the last reply, which was cut short."""

    def __init__(self, messages: list[Message]) -> None:
        if not (messages and messages[-1]["role"] == "assistant" and last_question(messages) < len(messages)):
            raise MobileLLMError("There is no reply to continue. Send a message first.")
        if messages[-1].get("finish_reason", "stop") in ("stop", "tool_calls"):
            raise MobileLLMError("The last reply is complete. Ask for more in a new message.")
        at = last_question(messages)
        super().__init__(messages, messages[at]["content"], at=at)
        self.prompt, self.start = messages, len(messages) - 1

    def transcript(self, reply: Message | None = None, finish_reason: str | None = None) -> list[Message]:
        begun = self.before[-1]
        for more in self.added(reply, finish_reason):
            texts = {key: begun.get(key, "") + more[key] for key in ("content", "reasoning_content") if key in more}
            begun = {key: value for key, value in begun.items() if key != "finish_reason"} | more | texts
        return [*self.before[:-1], begun]

    def keeps_earlier(self, reply: Message | None, finish_reason: str | None) -> bool:
        return False


def with_alternative(messages: list[Message], index: int, step: int) -> list[Message]:
    """The chat with the next (1) or the previous (-1) of the versions that branch off at a message."""
    head = dict(messages[index])
    versions = [*head.pop("alternatives"), [head, *messages[index + 1 :]]]  # a ring, with the one shown last
    *others, chosen = versions[1:] + versions[:1] if step > 0 else versions[-1:] + versions[:-1]
    return [*messages[:index], chosen[0] | {"alternatives": others}, *chosen[1:]]


def is_finished(branch: list[Message]) -> bool:
    return any(each["role"] == "assistant" and each.get("finish_reason") not in UNFINISHED for each in branch[-1:])


def length(branch: list[Message]) -> int:
    """The characters that the model wrote."""
    replies = (each for each in branch if each["role"] == "assistant")
    return sum(len(each["content"]) + len(each.get("reasoning_content", "")) for each in replies)


def preferring(chosen: list[Message], other: list[Message]) -> list[Message]:
    """`chosen`, whose first message lists `other` among its alternatives. The list stays flat."""
    head = dict(other[0])
    alternatives = [*chosen[0].get("alternatives", []), *head.pop("alternatives", []), [head, *other[1:]]]
    return [chosen[0] | {"alternatives": alternatives}, *chosen[1:]]
