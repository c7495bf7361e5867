"""The chat on a pseudo-terminal of 40 columns, read through a terminal emulator."""

import os
import pty
import select
import subprocess
import sys
import termios
from pathlib import Path

import pyte
import pytest

from mobile_llm.apps import chats
from mobile_llm.storage import data_dir

PROGRAM = """
import fcntl, termios
from mobile_llm.cli import main, options
from support.scripted import scripted_llm

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
replies = ["<think>hm</think>**First**\\x1b[2J", "Second", "on and " * 500, "Last"]
options.open_llm = lambda model, flags, notify: scripted_llm(*replies, notify=notify, delay=0.002, speculate=False)
main.main()
"""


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
def terminal(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (200, 40))
    environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
    environment |= {"TERM": "xterm", "PYTHONPATH": str(Path(__file__).parents[1]), "XDG_CACHE_HOME": str(tmp_path)}
    line = [sys.executable, "-c", PROGRAM, "chat", "tiny"]
    terminal = Terminal(ours)
    terminal.process = subprocess.Popen(
        line, stdin=theirs, stdout=theirs, stderr=theirs, env=environment, start_new_session=True
    )
    os.close(theirs)
    yield terminal
    terminal.process.kill()
    terminal.process.wait()
    os.close(ours)


def test_paste_edit_ctrl_c_and_history(terminal):
    terminal.wait_for("/help", ">")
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
