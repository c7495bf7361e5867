"""What goes with a user's next message: the files, folders and pictures of `-f`, `/file` and the page."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mobile_llm.apps.chats import Message
from mobile_llm.apps.documents import folders, formats, summary
from mobile_llm.apps.documents.excerpts import label
from mobile_llm.apps.documents.formats import UnreadableError
from mobile_llm.apps.plain_text import read_text
from mobile_llm.errors import MobileLLMError
from mobile_llm.images import sources
from mobile_llm.images.picture import Picture

if TYPE_CHECKING:
    from mobile_llm.engine.llm import LLM

CHARACTERS_A_TOKEN = 16  # a text with more than these for each free token is not even tokenized
LISTED_PROBLEMS = 8


class Problems:
    """Tells the user of each file that is left out, once. Past the first few of a batch they are only counted."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify, self._told, self._count = notify, set[str](), 0

    def __call__(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._count += 1
            if self._count <= LISTED_PROBLEMS:
                self._notify(f"Left out: {' '.join(text.splitlines())}")

    def end_batch(self) -> None:
        if self._count > LISTED_PROBLEMS:
            self._notify(f"{self._count - LISTED_PROBLEMS} more files are left out. `mobile-llm index PATH` names all.")
        self._count = 0


class Document:
    """A file or a folder. Its text is read only as far as it is asked for."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self.path = folders.absolute(path)
        self.searchable = path.is_dir() or path.is_file()  # a pipe can be read only once
        self._parts, self._size = list[str](), 0
        self._rest = self._read(warn) if self.searchable else iter([f"{path.name}:\n{read_text(path)}"])
        if self.text(0) is not None:
            raise UnreadableError(f"{path} holds no file that can be read. Name another folder.")

    def text(self, most: float = float("inf")) -> str | None:
        """As a model is shown it, each file after its name. None if it has more than `most` characters."""
        while self._size <= most:
            if (part := next(self._rest, None)) is None:
                return "".join(self._parts).rstrip()
            self._parts.append(part)
            self._size += len(part)
        return None

    def tokens(self, llm: "LLM", most: int) -> int:
        """Exact unless it is more than `most`."""
        text = self.text(most * CHARACTERS_A_TOKEN if self.searchable else float("inf"))
        return most + 1 if text is None else len(llm.tokenizer.encode(text))

    def _read(self, warn: Callable[[str], None]) -> Iterator[str]:
        for path in folders.files_in(self.path, warn):
            gap = "\n" * (2 - self._parts[-1].endswith("\n")) if self._parts else ""
            name = f"{gap}{label(path, [self.path])}:\n"
            try:
                for block in formats.blocks(path, warn):
                    yield name + block.text
                    name = ""
            except UnreadableError as error:
                if path == self.path and name:
                    raise
                warn(str(error))
            else:
                yield name


class Composed(NamedTuple):
    text: str  # the documents that are read whole, then the question
    searched: list[Path]  # those that do not fit


class Attachments:
    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.documents: list[Document] = []
        self.pictures: list[Picture] = []

    def add_picture(self, data: bytes, name: str) -> Picture:
        picture = Picture(data, name)
        picture.check()
        self.pictures.append(picture)
        return picture

    def add(self, path: Path) -> Document | Picture:
        """Each kind of attachment is told apart here."""
        if sources.is_picture(path):
            return self.add_picture(sources.read(path, path.name), path.name)
        self.documents.append(Document(path, self.problems))
        return self.documents[-1]

    def add_all(self, paths: Sequence[Path]) -> None:
        """One that cannot be read is named, and the rest go on. A wrong path is refused, as is having nothing left."""
        refused: list[MobileLLMError] = []
        for path in paths:
            try:
                self.add(path)
            except UnreadableError as error:
                refused.append(error)
        for refusal in refused[: len(paths) - 1]:
            self.problems(str(refusal))
        if refused and len(refused) == len(paths):
            raise refused[-1]

    def compose(self, llm: "LLM", question: str, system: str | None = None, max_tokens: int | None = None) -> Composed:
        """If not all fit, the shortest are still read whole, in up to a quarter of the room."""
        if not self.documents:
            return Composed(question, [])
        room = free_tokens(llm, question, system, max_tokens, self.pictures)
        sizes = {document: document.tokens(llm, room) + 2 for document in self.documents}
        whole = set(sizes)
        if sum(sizes.values()) > room:
            whole, room = set(), room // 4
            for document in sorted(sizes, key=sizes.__getitem__):
                if (room := room - sizes[document]) >= 0 or not document.searchable:
                    whole.add(document)
        texts = [document.text() for document in self.documents if document in whole]
        self.problems.end_batch()
        searched = [document.path for document in self.documents if document not in whole]
        return Composed("\n\n".join(filter(None, [*texts, question])), searched)

    def summary_prompt(
        self,
        llm: "LLM",
        wish: str,
        system: str | None,
        options: Mapping[str, Any],
        progress: Callable[[str, int, int], None],
        more: str = "",
    ) -> str:
        """Reads all the documents, and `more` text after them. `options` are those of the reply."""
        text = "\n\n".join(filter(None, [*(document.text() for document in self.documents), more]))
        self.problems.end_batch()
        room = free_tokens(llm, wish, system, options.get("max_tokens"))
        return summary.summary_prompt(llm, text, room, wish, progress, options)


def reply_room(llm: "LLM", max_tokens: int | None) -> int:
    """The tokens that attachments leave for the reply."""
    return min(max_tokens or llm.context, llm.context // 8)


def free_tokens(
    llm: "LLM", question: str, system: str | None, max_tokens: int | None, pictures: Sequence[Picture] = ()
) -> int:
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    content = sources.with_pictures(question[: llm.context * CHARACTERS_A_TOKEN], [each.data for each in pictures])
    messages.append({"role": "user", "content": content})
    return max(0, llm.context - reply_room(llm, max_tokens) - len(llm.prompt_tokens(messages)))
