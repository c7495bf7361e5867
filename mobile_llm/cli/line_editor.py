"""The prompt on a terminal: editing, history, completion of slash commands and multi-line paste."""

import asyncio
import bisect
import contextlib
import itertools
import select
import sys
import termios
from collections.abc import Callable, Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.formatted_text import StyleAndTextTuples, fragment_list_width
from prompt_toolkit.history import History
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPress, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import Processor, Transformation, TransformationInput
from prompt_toolkit.layout.utils import explode_text_fragments
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.utils import get_cwidth

from mobile_llm.apps import chats
from mobile_llm.apps.turn import CHECKPOINT_SECONDS
from mobile_llm.cli import terminal
from mobile_llm.cli.completion import SlashCompleter

PROMPT = "> "
NEWLINES = (Keys.ControlM, Keys.ControlJ)
PASTE_GAP_SECONDS = 0.05  # the longest pause within a paste


class ChatHistory(History):
    chat_id = ""

    def load_history_strings(self) -> Iterable[str]:
        with contextlib.suppress(OSError):
            yield from reversed(chats.remembered_lines())

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):  # a full disk must not eat the message
            chats.remember_line(string, self.chat_id)


def is_text(press: KeyPress) -> bool:
    return press.key == Keys.BracketedPaste or not isinstance(press.key, Keys)


def as_one_draft(presses: list[KeyPress]) -> list[KeyPress]:
    """Several lines that came while no prompt was shown are a paste, marked or not: their Enters send nothing."""
    first_break = next((index for index, press in enumerate(presses) if press.key in NEWLINES), len(presses))
    if not any(map(is_text, presses[first_break:])):
        return presses
    return [
        KeyPress(Keys.BracketedPaste, press.data) if press.key in (*NEWLINES, Keys.Tab) else press
        for before, press in zip([None, *presses], presses, strict=False)
        if not (before and (before.key, press.key) == NEWLINES)  # CRLF
    ]


class WholeWords(Processor):
    """Shows spaces before a word that would be broken at the edge, so that it starts the next row.

    The space after a word that fills its row is not shown.
    """

    def apply_transformation(self, line: TransformationInput) -> Transformation:
        width, fragments = line.width - len(PROMPT), explode_text_fragments(line.fragments)
        shown: StyleAndTextTuples = []
        places, column = [], 0  # where each character is shown
        for _, run in itertools.groupby(fragments, lambda fragment: fragment[1].isspace()):
            word = list(run)
            if not word[0][1].isspace() and width - column < fragment_list_width(word) <= width:
                shown += [("", " ")] * (width - column)
                column = 0
            for fragment in word:
                places.append(len(shown))
                if column == width and fragment[1] == " ":
                    column = 0
                    continue
                shown.append(fragment)
                size = get_cwidth(fragment[1])
                column = size if column + size > width else column + size
        places.append(len(shown))
        return Transformation(
            shown,
            source_to_display=lambda index: places[min(index, len(places) - 1)],
            display_to_source=lambda index: bisect.bisect_left(places, index),
        )


class LineEditor:
    def __init__(self, commands: Iterable[str]) -> None:
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @keys.add("enter", filter=~is_searching)
        def send(event: KeyPressEvent) -> None:
            buffer = event.current_buffer
            if buffer.document.text_before_cursor.endswith("\\"):  # soft keyboards have no Alt
                buffer.delete_before_cursor()
                buffer.insert_text("\n")
            else:
                buffer.validate_and_handle()

        self.history = ChatHistory()
        self.session: PromptSession[str] = PromptSession(
            [("bold", PROMPT)],
            history=self.history,
            key_bindings=keys,
            multiline=True,
            prompt_continuation=" " * len(PROMPT),
            input_processors=[WholeWords()],
            completer=SlashCompleter(commands),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
        )
        self.input, self.ended = self.session.input, False

    @contextlib.contextmanager
    def holding_keys(self) -> Iterator[None]:
        """Between prompts, keys wait unseen and as they came: no line is cut at 4 KiB, and Ctrl-C discards none."""
        if not terminal.in_foreground():
            yield
            return
        before = termios.tcgetattr(sys.stdin)
        input_modes, output_modes, control_modes, local_modes, *rest = before
        local_modes = local_modes & ~(termios.ECHO | termios.ICANON) | termios.NOFLSH
        held = [input_modes & ~termios.ICRNL, output_modes, control_modes, local_modes, *rest]
        termios.tcsetattr(sys.stdin, termios.TCSANOW, held)
        try:
            self.mark_pastes(True)
            yield
        finally:
            with contextlib.suppress(termios.error):  # the terminal has been closed
                termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
            self.mark_pastes(False)

    def mark_pastes(self, marked: bool) -> None:
        """Bracketed paste, which prompt_toolkit turns off after each prompt."""
        output = self.session.output
        with contextlib.suppress(OSError):
            (output.enable_bracketed_paste if marked else output.disable_bracketed_paste)()
            output.flush()

    def collect_keys(self, gap: float = 0) -> None:
        """Take waiting keys for the next prompt. Left in the terminal's small buffer, they would hold up a Ctrl-C."""
        wait = 0.0
        while not self.input.closed and select.select([sys.stdin], [], [], wait)[0] and terminal.in_foreground():
            store_typeahead(self.input, self.input.read_keys())
            wait = gap

    def waiting_keys(self) -> list[KeyPress]:
        self.collect_keys(PASTE_GAP_SECONDS)
        return as_one_draft(get_typeahead(self.input))

    def unread_text(self) -> str:
        """What has been typed for a prompt that will not come."""
        text = "".join(press.data for press in self.waiting_keys() if is_text(press))
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def end(self) -> None:
        """From any thread: the prompt that is shown, or is about to be, returns as at Ctrl-D."""
        self.ended = True
        if loop := self.session.app.loop:
            with contextlib.suppress(RuntimeError):  # it has just closed
                loop.call_soon_threadsafe(self.leave_if_ended)

    def leave_if_ended(self) -> None:
        app = self.session.app
        if self.ended and app.future and not app.future.done():
            app.exit(exception=EOFError)

    def read(self, draft: str, chat_id: str, keep: Callable[[str], None]) -> str | None:
        """The next message; None at Ctrl-D. `keep` is given the unsent text now and then, and when the prompt ends."""
        buffer, app = self.session.default_buffer, self.session.app

        async def keep_often() -> None:
            while True:
                await asyncio.sleep(CHECKPOINT_SECONDS)
                keep(buffer.text)

        def begin() -> None:
            app.create_background_task(keep_often())
            asyncio.get_running_loop().call_soon(self.leave_if_ended)

        self.history.chat_id = chat_id
        store_typeahead(self.input, self.waiting_keys())
        try:
            return self.session.prompt(default=draft, pre_run=begin)
        except EOFError:
            return None
        except KeyboardInterrupt:
            buffer.reset()
            raise
        finally:
            keep(buffer.text)
            self.mark_pastes(True)
