"""Shows a reply as it comes: as Markdown on a terminal, and as it was written in a pipe."""

import contextlib
import signal
import sys
import termios
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TextIO

from mobile_llm.cli import terminal
from mobile_llm.cli.markdown import MarkdownStream
from mobile_llm.cli.rows import DIM, cells, painted, screen_width, wrap

if TYPE_CHECKING:
    from mobile_llm.engine.reply import Reply

ENDINGS = {
    "length": "The reply was cut at its token limit. Raise it with -n.",
    "context": "The reply was cut: the context is full. Raise it with --context.",
    "battery": "The reply was cut: the battery is low.",
}


def draw(stream: TextIO, text: str) -> None:
    """Write our own escape sequences, around text that is clean already."""
    terminal.progress.clear()
    stream.write(text)
    stream.flush()


class PlainStream:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.in_line = False

    def feed(self, text: str) -> None:
        if text := terminal.clean(text):
            terminal.write(text, self.stream)
            self.in_line = not text.endswith("\n")

    def end_line(self) -> None:
        if self.in_line:
            self.feed("\n")


def text_stream(stream: TextIO, markdown: bool, style: str = "") -> MarkdownStream | PlainStream:
    if markdown and terminal.is_screen(stream):
        return MarkdownStream(lambda text: draw(stream, text), style)
    return PlainStream(stream)


class ReplyView:
    """The reply goes to stdout; thinking and notices go to stderr, dimmed."""

    def __init__(self, markdown: bool) -> None:
        self.markdown = markdown
        self.begin()

    def begin(self) -> None:
        self.text = text_stream(sys.stdout, self.markdown)
        self.thinking = text_stream(sys.stderr, markdown=True, style=DIM)

    def feed(self, text: str, thinking: str = "") -> None:
        if thinking:
            self.thinking.feed(thinking)
        if text:
            self.thinking.end_line()
            self.text.feed(text)

    def end(self) -> None:
        self.thinking.end_line()
        self.text.end_line()
        self.begin()

    def stream(self, reply: "Reply", after_piece: Callable[[], None] = lambda: None) -> None:
        try:
            with contextlib.closing(reply), keys_hidden():
                for piece in reply:
                    self.feed(piece.text, piece.thinking)
                    after_piece()
        finally:
            self.end()

    def list_sources(self, sources: list[str]) -> None:
        for source in sources:
            self.note(f"From {source}")

    def note(self, text: str, style: str = DIM) -> None:
        """A notice on rows of its own, even in the middle of a reply."""
        self.thinking.end_line()
        if sys.stdout.isatty():
            self.text.end_line()
        if not terminal.is_screen(sys.stderr):
            return terminal.notify(text)
        for line in terminal.clean(text).split("\n"):
            draw(sys.stderr, "".join(painted(row) + "\n" for row in wrap(cells(line, style), screen_width())))


@contextlib.contextmanager
def keys_hidden() -> Iterator[None]:
    """Keys pressed during a reply would move the cursor under a redraw. They wait for the next prompt instead."""
    if not (terminal.is_interactive() and terminal.in_foreground()):
        yield
        return
    before = termios.tcgetattr(sys.stdin)
    termios.tcsetattr(sys.stdin, termios.TCSANOW, [*before[:3], before[3] & ~termios.ECHO, *before[4:]])
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal has been closed
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


@contextlib.contextmanager
def ctrl_c_cancels(reply: "Reply") -> Iterator[None]:
    """The first Ctrl-C ends the reply between two tokens; a second one interrupts as usual."""

    def cancel(*_: object) -> None:
        signal.signal(signal.SIGINT, before)
        threading.Thread(target=reply.cancel).start()  # the interrupted code may hold a lock that this needs

    before = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
