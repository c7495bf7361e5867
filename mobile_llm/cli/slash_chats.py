"""The slash commands that list, search, open, rename and delete saved chats."""

import time

from mobile_llm.apps import chats
from mobile_llm.cli import terminal
from mobile_llm.cli.conversation import Conversation
from mobile_llm.cli.rows import screen_width
from mobile_llm.errors import MobileLLMError

LISTED_CHATS = 10
LONGEST_NUMBER = 6  # digits; more are words to search for


def list_or_open(talk: Conversation, argument: str) -> None:
    """With no argument the newest few; asked again at once, the few before those."""
    if argument.isdecimal() and len(argument) <= LONGEST_NUMBER:
        open_chat(talk, numbered(talk, argument))
    elif chats.ID.fullmatch(argument) and chats.path_of(argument).exists():
        open_chat(talk, argument)
    else:
        search(talk, argument)


def search(talk: Conversation, words: str) -> None:
    if words != talk.searched_for:
        talk.listed, talk.searched_for = [], words
    found = chats.recent(LISTED_CHATS, len(talk.listed), words)
    for number, each in enumerate(found, len(talk.listed) + 1):
        start = f"{number:>2} {time.strftime('%b %d', time.localtime(each.updated))} "
        title = f"(damaged) {each.id}" if each.error else each.title
        terminal.notify(start + terminal.shortened(title, screen_width() - len(start)))
    talk.listed += [each.id for each in found]
    if found:
        talk.view.note("/chats N opens one." + " The same again lists more." * (len(found) == LISTED_CHATS))
    elif words and not talk.listed:
        raise MobileLLMError(f"No saved chat has {words[:60]!r}. /chats lists them all.")
    else:
        talk.view.note("No more chats." if talk.listed else "No saved chats.")


def numbered(talk: Conversation, number: str) -> str:
    """The numbers are those that were shown, though a save has changed the order since."""
    ids = talk.listed or [each.id for each in chats.recent(LISTED_CHATS)]
    if not (number.isdecimal() and len(number) <= LONGEST_NUMBER and 1 <= int(number) <= len(ids)):
        raise MobileLLMError(f"There is no chat {number[:20]}. /chats lists them by number.")
    return ids[int(number) - 1]


def open_chat(talk: Conversation, chat_id: str) -> None:
    talk.put_away()
    talk.open(chats.load(chat_id))


def rename(talk: Conversation, argument: str) -> None:
    if not argument:
        raise MobileLLMError("Give the new name too: /rename TEXT, or - for the first question.")
    talk.chat.rename("" if argument == "-" else argument)
    talk.save()
    talk.view.note(f"Title: {talk.chat.title}")


def delete(talk: Conversation, argument: str) -> None:
    """At a terminal it must be asked for twice in a row."""
    chat_id = numbered(talk, argument) if argument else talk.chat.id
    if not chats.path_of(chat_id).exists():
        raise MobileLLMError("That chat is not saved, so there is nothing to delete.")
    title = chats.summarise(chat_id, 0).title or chat_id
    if terminal.is_interactive() and talk.to_delete != chat_id:
        talk.to_delete = chat_id
        return talk.view.note(f"Type it again to delete “{title}”.", style="")
    chats.delete(chat_id)
    if chat_id == talk.chat.id:
        talk.forget()
    talk.view.note(f"Deleted “{title}”.")
