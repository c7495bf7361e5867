"""The documents of one chat or command, from attaching them to reading their passages for each question."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mobile_llm.apps.attachments import Problems, reply_room
from mobile_llm.apps.chats import Chat, Message
from mobile_llm.apps.documents import index
from mobile_llm.apps.documents.excerpts import Reading, reading
from mobile_llm.apps.documents.library import Library
from mobile_llm.apps.turn import last_question
from mobile_llm.storage import data_dir

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM

KEY = "documents"  # of a saved chat: the absolute paths that are searched for each question
CHAT_PATIENCE = 3.0  # seconds of embedding before a question, where the background can do the rest


def searched_in(chat: Chat) -> list[Path]:
    paths = chat.other_keys.get(KEY)
    return (
        [Path(each) for each in paths if isinstance(each, str) and each.startswith("/")]
        if isinstance(paths, list)
        else []
    )


def search_in(chat: Chat, paths: Iterable[Path]) -> None:
    chat.other_keys.pop(KEY, None)
    if names := list(dict.fromkeys(map(str, paths))):
        chat.other_keys[KEY] = names


def consult(
    library: Library,
    llm: "LLM",
    messages: list[Message],
    roots: Sequence[Path],
    problems: Problems,
    progress: Callable[[str, int, int], None],
    *,
    question: str = "",
    max_tokens: int | None = None,
    patience: float | None = None,
) -> Reading:
    """The messages with passages for their last one, or for the `question` that it ends in.

    Without `patience`, embedding goes on in the background.
    """
    if not roots:
        return Reading(messages, [], "")
    before = messages[:-1]
    earlier = "".join(each["content"] for each in before[last_question(before) :][:1])
    search = library.search(
        roots,
        question or messages[-1]["content"],
        earlier,
        patience=patience or CHAT_PATIENCE,
        warn=problems,
        progress=progress,
    )
    problems.end_batch()
    if not (patience or search.by_meaning):
        library.embed_in_background(roots)
    return reading(llm, messages, search, roots, reply_room(llm, max_tokens))


def uploads() -> Path:
    """Each file from the page has a folder here, for as long as a chat searches it."""
    return data_dir() / "uploads"


def store_upload(name: str, data: bytes) -> Path:
    uploads().mkdir(parents=True, exist_ok=True, mode=0o700)
    path = Path(tempfile.mkdtemp(dir=uploads())).resolve() / name
    try:
        path.write_bytes(data)
    except BaseException:
        shutil.rmtree(path.parent)
        raise
    return path


def remove_uploads(paths: Iterable[Path]) -> None:
    """With their passages. Any other path is the user's own file, and stays."""
    for folder in (path.resolve().parent for path in paths):
        if folder.parent == uploads().resolve():
            shutil.rmtree(folder, ignore_errors=True)
            if index.index_path().exists():
                with index.opened() as opened:
                    opened.remove(folder)
