"""Runs `mobile-llm` in this process, with a scripted model."""

import io
import sys
from typing import NamedTuple

import pytest
from support.scripted import scripted_llm

from mobile_llm.cli import options
from mobile_llm.cli.main import execute


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    """`command("run", "model.gguf", "Hi")`. Set `.replies` first; `.llm` is the last model opened."""

    def __init__(self, monkeypatch, capsys):
        self.monkeypatch, self.capsys = monkeypatch, capsys
        self.replies = ["ok"]
        self.llm = None
        self.opened = []  # (model, the engine's options)
        self.on_open = lambda llm: None

    def open_llm(self, model, flags, notify=options.terminal.notify):
        chosen = options.given(flags, options.ENGINE)
        self.opened.append((model, chosen))
        self.llm = scripted_llm(*self.replies, notify=notify, **chosen)
        self.on_open(self.llm)
        return self.llm

    def __call__(self, *arguments, stdin=""):
        data = stdin if isinstance(stdin, bytes) else stdin.encode()
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        status = execute([str(argument) for argument in arguments])
        return Result(status, *self.capsys.readouterr())


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "model.gguf").touch()
    command = Command(monkeypatch, capsys)
    monkeypatch.setattr(options, "open_llm", command.open_llm)
    return command
