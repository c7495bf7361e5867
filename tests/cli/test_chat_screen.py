"""The chat on a pseudo-terminal of 40 columns, read through a terminal emulator."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pyte
import pytest
from support.stand_in_sensors import eventually

from mobile_llm.apps import chats
from mobile_llm.storage import data_dir

PROGRAM = """
import fcntl, json, os, termios
from mobile_llm.cli import main, options
from support.scripted import scripted_llm

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
replies = json.loads(os.environ["REPLIES"])
options.open_llm = lambda model, flags, notify: scripted_llm(*replies, notify=notify, delay=0.002, speculate=False)
main.main()
"""
BRACKETED_PASTE = 2004 << 5  # as pyte numbers private modes
ENDLESS = "".join(f"w{number} " for number in range(700))


class Terminal:
    def __init__(self, descriptor):
        self.descriptor = descriptor
        self.screen = pyte.Screen(40, 200)
        self.screen.write_process_input = self.type  # it answers queries for the cursor's place
        self.stream = pyte.ByteStream(self.screen)

    @property
    def text(self):
        return "\n".join(row.rstrip() for row in self.screen.display).rstrip()

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def wait_for(self, text, ending=""):
        while not (text in (shown := self.text) and shown.endswith(ending)):
            assert select.select([self.descriptor], [], [], 30)[0], shown
            self.stream.feed(os.read(self.descriptor, 65536))


@pytest.fixture
def start(tmp_path):
    def start(*replies, arguments=("tiny",)):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(ours, (200, 40))
        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        environment |= {"TERM": "xterm", "PYTHONPATH": str(Path(__file__).parents[1]), "XDG_CACHE_HOME": str(tmp_path)}
        environment["REPLIES"] = json.dumps(replies)
        line = [sys.executable, "-c", PROGRAM, "chat", *arguments]
        terminal = Terminal(ours)
        terminal.process = subprocess.Popen(
            line, stdin=theirs, stdout=theirs, stderr=theirs, env=environment, start_new_session=True
        )
        os.close(theirs)
        terminal.file = started.enter_context(os.fdopen(ours, "rb"))
        started.callback(terminal.process.wait)
        started.callback(terminal.process.kill)
        terminal.wait_for("/help")
        terminal.wait_for("\n>")
        return terminal

    with contextlib.ExitStack() as started:
        yield start


def latest():
    return chats.load(chats.recent()[0].id)


def test_paste_edit_ctrl_c_and_history(start):
    terminal = start("<think>hm</think>**First**\x1b[2J", "Second", "on and " * 500, "Last")
    terminal.type("\x1b[200~one\rtwo\x1b[201~\\\rthree\r")
    terminal.wait_for("> one\n  two\n  three\nhm\nFirst[2J\n", ">")
    terminal.type("/edit\r")
    terminal.wait_for("/edit\n\n> one", "three")
    terminal.type("!\r")
    terminal.wait_for("Second", ">")
    terminal.type("go\r")
    terminal.wait_for("on and on")
    terminal.type("\x03")
    terminal.wait_for("\nStopped.\n", ">")
    terminal.type("\x1b[A")
    terminal.wait_for("", "> go")
    terminal.type("\r")
    terminal.wait_for("Last", ">")
    terminal.type("\x04")
    assert terminal.process.wait(30) == 0
    assert "^C" not in terminal.text

    contents = [message["content"] for message in chats.load(chats.recent()[0].id).messages]
    assert contents[3].startswith("on and on") and len(contents[3]) < 3500
    assert contents[:3] + contents[4:] == ["one\ntwo\nthree!", "Second", "go", "go", "Last"]
    assert (data_dir() / "history").stat().st_mode & 0o777 == 0o600

    chats.delete(latest().id)  # "three" was edited, and "/edit" is in no message
    assert (data_dir() / "history").read_text() == ""


@pytest.mark.parametrize(
    "how", ["close", *(pytest.param(name, marks=pytest.mark.slow) for name in ("SIGHUP", "SIGTERM", "SIGKILL"))]
)
def test_a_chat_that_is_ended_during_a_reply_keeps_the_question_and_what_was_shown(start, how):
    terminal = start(ENDLESS)
    terminal.type("go\r")
    terminal.wait_for("w9 ")
    if how == "close":
        terminal.file.close()
    else:
        if how == "SIGKILL":
            assert eventually(lambda: len(latest().messages) == 2)
        else:
            terminal.type("next")
        terminal.process.send_signal(getattr(signal, how))
        with contextlib.suppress(OSError):  # the end of its output
            terminal.wait_for("never")
    assert terminal.process.wait(30) == {"SIGTERM": 143, "SIGKILL": -9}.get(how, 129)
    question, reply = latest().messages
    assert (question["content"], reply["finish_reason"]) == ("go", "cancelled")
    assert ENDLESS.startswith(reply["content"]) and "w9 " in reply["content"]
    if how in ("SIGHUP", "SIGTERM"):
        assert terminal.text.partition("> go")[2].split() == reply["content"].split()
        assert latest().draft == "next"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["close", "SIGTERM", "SIGKILL"])
def test_a_draft_comes_back(start, how):
    terminal = start("ok")
    terminal.type("half a thought")
    terminal.wait_for("thought")
    if how == "SIGKILL":
        assert eventually(chats.recent)
    terminal.file.close() if how == "close" else terminal.process.send_signal(getattr(signal, how))
    terminal.process.wait(30)
    terminal = start("ok", arguments=["-r"])
    terminal.wait_for("", "> half a thought")
    terminal.type("!\r")
    terminal.wait_for("ok\n", ">")
    assert ([each["content"] for each in latest().messages], latest().draft) == (["half a thought!", "ok"], "")


@pytest.mark.parametrize(
    "paste, draft",
    [
        ("one\rtwo\rthree\r", "one\ntwo\nthree\n"),
        pytest.param("one\r\n\ttwo\r\nthree", "one\n\ttwo\nthree", marks=pytest.mark.slow),
        pytest.param("\x1b[200~one\rtwo\rthree\r\x1b[201~", "one\ntwo\nthree\n", marks=pytest.mark.slow),
        pytest.param("\x1b[200~" + "x" * 5000 + "\rthree\x1b[201~", "x" * 5000 + "\nthree", marks=pytest.mark.slow),
    ],
    ids=["unmarked", "crlf", "marked", "long"],
)
def test_a_paste_during_a_reply_is_one_draft(start, paste, draft):
    terminal = start(ENDLESS, "Fine")
    terminal.type("go\r")
    terminal.wait_for("w3 ")
    assert BRACKETED_PASTE in terminal.screen.mode
    terminal.type(paste + "\x03")
    terminal.wait_for("three")
    assert len(latest().messages) == 2
    terminal.type("!")
    terminal.wait_for("", "!")
    assert eventually(lambda: latest().draft == draft + "!")


@pytest.mark.slow
def test_one_line_typed_during_a_reply_is_sent_and_the_terminal_is_left_as_it_was(start):
    terminal = start(ENDLESS, "Fine")
    terminal.type("go\r")
    terminal.wait_for("w3 ")
    terminal.type("more\r\x03")
    terminal.wait_for("Fine", ">")
    terminal.type("\x04")
    with contextlib.suppress(OSError):
        terminal.wait_for("never")
    assert latest().messages[2]["content"] == "more"
    assert BRACKETED_PASTE not in terminal.screen.mode
    modes = termios.tcgetattr(terminal.descriptor)[3]
    assert modes & (termios.ECHO | termios.ICANON | termios.NOFLSH) == termios.ECHO | termios.ICANON


def test_each_row_of_a_long_draft_starts_with_a_whole_word(start):
    terminal = start("ok")
    rows = ["a" * 18 + " " + "b" * 19, "c" * 30, "d" * 10 + " " + "e" * 27, "end"]
    terminal.type(" ".join(rows))
    terminal.wait_for("end")
    assert terminal.text.split("\n")[-4:] == ["> " + rows[0], *("  " + row for row in rows[1:])]
    terminal.type("\r")
    terminal.wait_for("tok/s", ">")
    assert latest().messages[0]["content"] == " ".join(rows)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["event loop", "before the prompt", "save of the draft"])
def test_sigterm_ends_a_prompt_wherever_it_strikes(start, monkeypatch, place):
    """In the first, the loop has taken a callback from its queue, and not yet run it."""
    owner, name, call = {
        "event loop": ("asyncio.Handle", "_run", 2),
        "before the prompt": ("line_editor.LineEditor", "waiting_keys", 1),
        "save of the draft": ("chats", "save", 1),
    }[place]
    strike = f"""
import asyncio, itertools, signal
from mobile_llm.apps import chats
from mobile_llm.cli import line_editor
def striking(*arguments, real={owner}.{name}, calls=itertools.count(1)):
    if next(calls) == {call}:
        signal.raise_signal(signal.SIGTERM)
    return real(*arguments)
def read(*arguments, real=line_editor.LineEditor.read):
    if chats.recent():  # the first turn is over
        {owner}.{name} = striking
    return real(*arguments)
line_editor.LineEditor.read = read
"""
    monkeypatch.setitem(globals(), "PROGRAM", strike + PROGRAM)
    terminal = start("ok")
    terminal.type("go\r")
    terminal.wait_for("tok/s")
    if place == "save of the draft":
        terminal.type("draft")
    assert terminal.process.wait(30) == 143 and latest().draft == "draft" * (place == "save of the draft")
