"""The text of a file of any supported kind, in blocks that each know their place. Files are untrusted."""

import io
import logging
import posixpath
import zipfile
from collections.abc import Callable, Iterable, Iterator
from html.parser import HTMLParser
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from mobile_llm.apps.plain_text import MAX_CORPUS_BYTES, decode
from mobile_llm.errors import MobileLLMError

MAX_FILE_BYTES = 512_000_000  # of a PDF, DOCX or EPUB, most of which may be pictures
MAX_DOCX_XML_BYTES = 20_000_000  # its parser holds a tree of some forty times the size
LISTED_PAGES = 10
UNSEEN_TAGS = {"script", "style", "template", "svg"}
BLOCK_TAGS = {
    *("address", "article", "aside", "blockquote", "br", "caption", "dd", "div", "dl", "dt", "figcaption", "footer"),
    *("h1", "h2", "h3", "h4", "h5", "h6", "header", "hr", "li", "main", "nav", "ol", "option", "p", "pre", "section"),
    *("summary", "table", "title", "tr", "ul"),
}

Warn = Callable[[str], None]


class Block(NamedTuple):
    place: int  # the number of its line, page, paragraph or chapter, from 1
    text: str  # with its last newline


class Format(NamedTuple):
    name: str
    unit: str  # what a place counts
    read: Callable[[BinaryIO, str, Warn], Iterable[Block]]  # the file, and its name for messages


class UnreadableError(MobileLLMError):
    """Of one file. The others can still be read."""


def format_of(path: Path) -> Format:
    return FORMATS.get(path.suffix.lower(), PLAIN)


def blocks(path: Path, warn: Warn) -> Iterator[Block]:
    """They are read as they are asked for. `warn` is told of any part that has to be left out."""
    kind, size = format_of(path), 0
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise MobileLLMError(f"{path} is larger than {MAX_FILE_BYTES // 10**6} MB. Split it.")
            for block in kind.read(file, str(path), warn):
                if (size := size + len(block.text)) > MAX_CORPUS_BYTES:
                    raise _too_much(str(path), MAX_CORPUS_BYTES)
                yield block
    except MobileLLMError as error:
        raise UnreadableError(str(error)) from None
    except MemoryError:
        raise
    except Exception as error:  # the parsers raise all kinds
        if isinstance(error, OSError) and error.strerror:
            raise UnreadableError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:100].rstrip(".")
        raise UnreadableError(f"{path} cannot be read as {kind.name}: {cause}. Save it again, or as text.") from None


def _too_much(name: str, limit: int) -> MobileLLMError:
    return MobileLLMError(f"{name} holds more than {limit // 10**6} MB of text and markup. Split it.")


def _text(file: BinaryIO, name: str) -> str:
    """The start is looked at first, so that a folder's videos are not read to their ends."""
    start = file.read(4096)
    if b"\0" in start:
        raise MobileLLMError(f"{name} is not UTF-8 text. Save it as that, as PDF or DOCX, or a picture as JPEG or PNG.")
    return decode(start + file.read(MAX_CORPUS_BYTES), name, MAX_CORPUS_BYTES)


def _plain(file: BinaryIO, name: str, warn: Warn) -> Iterator[Block]:
    text, start, line = _text(file, name), 0, 0
    while start < len(text):
        end, line = text.find("\n", start) + 1 or len(text), line + 1
        yield Block(line, text[start:end])
        start = end


class _Paragraphs(HTMLParser):
    """The visible text of a page, by the lines of its source. It keeps no tree, so any nesting is safe."""

    def __init__(self, markup: str) -> None:
        super().__init__()
        self.found: list[Block] = []
        self._parts: list[str] = []
        self._line, self._unseen, self._preformatted = 0, "", False
        self.feed(markup)
        self.close()
        self._end_block()

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in BLOCK_TAGS:
            self._end_block()
        elif tag in ("td", "th") and self._line:
            self._parts.append(" | ")
        self._preformatted |= tag == "pre"
        self._unseen = self._unseen or (tag if tag in UNSEEN_TAGS else "")

    def handle_endtag(self, tag: str) -> None:
        if tag in BLOCK_TAGS:
            self._end_block()
        self._preformatted &= tag != "pre"
        self._unseen = "" if tag == self._unseen else self._unseen

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            self._parts.append(data)
            if not self._line and data.strip():
                self._line = self.getpos()[0] + data.count("\n", 0, len(data) - len(data.lstrip()))

    def _end_block(self) -> None:
        text = "".join(self._parts)
        if self._line:
            self.found.append(
                Block(self._line, (text.strip("\n") if self._preformatted else " ".join(text.split())) + "\n")
            )
        self._parts, self._line = [], 0


def _html(file: BinaryIO, name: str, warn: Warn) -> list[Block]:
    return _Paragraphs(_text(file, name)).found


def _pdf(file: BinaryIO, name: str, warn: Warn) -> Iterator[Block]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it reports every flaw that it can work around
    try:
        pages, blank = list(pypdf.PdfReader(file).pages), []
        for number, page in enumerate(pages, 1):
            if text := page.extract_text().strip():
                yield Block(number, text.replace("\0", "").encode(errors="replace").decode() + "\n\n")
            elif "/XObject" in page.get("/Resources", {}):
                blank.append(number)
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        raise MobileLLMError(f"{name} is encrypted. Save a copy without protection.") from None
    if len(blank) == len(pages):
        raise MobileLLMError(f"{name} has no text, only pictures: it may be scanned. Run it through OCR first.")
    if blank:
        listed = ", ".join(map(str, blank[:LISTED_PAGES])) + ", …" * (len(blank) > LISTED_PAGES)
        warn(f"{name} has pages with pictures and no text, which are not read: {listed}.")


def _docx(file: BinaryIO, name: str, warn: Warn) -> Iterator[Block]:
    import mammoth  # type: ignore[import-untyped]

    with zipfile.ZipFile(file) as archive:
        pictures = ("word/media/", "word/embeddings/", "word/fonts/")
        sizes = [
            each.file_size
            for each in archive.infolist()
            if each.filename.endswith((".xml", ".rels")) or not each.filename.startswith(pictures)
        ]
    if sum(sizes) > MAX_DOCX_XML_BYTES:
        raise _too_much(name, MAX_DOCX_XML_BYTES)
    markup = mammoth.convert_to_html(file, convert_image=lambda image: [], include_embedded_style_map=False).value
    cells_in_rows = markup.replace("<td><p>", "<td>").replace("</p></td>", "</td>")
    for number, block in enumerate(_Paragraphs(cells_in_rows).found, 1):
        yield Block(number, block.text)


def _epub(file: BinaryIO, name: str, warn: Warn) -> Iterator[Block]:
    """container.xml names the package, whose spine lists the chapters in reading order."""
    with zipfile.ZipFile(file) as archive:
        unpacked = 0

        def member(path: str) -> bytes:
            nonlocal unpacked
            if (unpacked := unpacked + archive.getinfo(path).file_size) > MAX_CORPUS_BYTES:
                raise _too_much(name, MAX_CORPUS_BYTES)
            with archive.open(path) as stream:
                return stream.read(archive.getinfo(path).file_size)

        def elements(path: str, tag: str) -> list[ElementTree.Element]:
            return ElementTree.fromstring(member(path)).findall(f".//{{*}}{tag}")

        package = elements("META-INF/container.xml", "rootfile")[0].attrib["full-path"]
        files = {item.attrib["id"]: unquote(item.attrib["href"]) for item in elements(package, "item")}
        listed = "META-INF/encryption.xml" in archive.namelist()
        locked = (
            {unquote(e.attrib["URI"]) for e in elements("META-INF/encryption.xml", "CipherReference")} if listed else ()
        )
        for number, item in enumerate(elements(package, "itemref"), 1):
            path = posixpath.normpath(posixpath.join(posixpath.dirname(package), files[item.attrib["idref"]]))
            if path in locked:
                raise MobileLLMError(f"{name} is encrypted (DRM). Use a copy without protection.")
            for block in _html(io.BytesIO(member(path)), f"Chapter {number} of {name}", warn):
                yield Block(number, block.text)


PLAIN = Format("text", "line", _plain)
FORMATS = dict.fromkeys([".html", ".htm", ".xhtml"], Format("HTML", "line", _html))
FORMATS[".pdf"] = Format("a PDF", "page", _pdf)
FORMATS[".docx"] = Format("a Word document", "paragraph", _docx)
FORMATS[".epub"] = Format("an EPUB", "chapter", _epub)
