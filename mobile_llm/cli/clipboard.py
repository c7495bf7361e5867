"""Puts text on the phone's clipboard."""

import base64
import contextlib
import shutil
import subprocess
import sys

from mobile_llm.cli import terminal
from mobile_llm.errors import MobileLLMError

API_SECONDS = 4  # without the Termux:API app, its commands never answer
LONGEST_ESCAPE = 6000  # bytes; Termux drops an escape sequence of over 8 KiB


def copy(text: str) -> None:
    """By the terminal's own escape sequence (OSC 52), which needs no app, or else through Termux:API."""
    data = terminal.clean(text).encode()
    if terminal.is_screen(sys.stdout) and len(data) <= LONGEST_ESCAPE:
        sys.stdout.write(f"\x1b]52;c;{base64.b64encode(data).decode()}\x07")
        sys.stdout.flush()
        return
    if program := shutil.which("termux-clipboard-set"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            quiet = subprocess.DEVNULL
            subprocess.run([program], input=data, stdout=quiet, stderr=quiet, timeout=API_SECONDS, check=True)
            return
    raise MobileLLMError("This text needs Termux:API to reach the clipboard. Install it, or use /save PATH.")
