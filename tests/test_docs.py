"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import TEST_CACHE

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)\)|\b(?:src|href)=\"([^\"]+)\"")
SKIPPED = {"--sustained": "takes minutes", "--compare": "needs llama.cpp"}  # by a part of the command
SECONDS = 300  # the first use of a model downloads it and builds its kernels


def examples(page):
    text = page.read_text()
    for block in BLOCK.finditer(text):
        first, code = text.count("\n", 0, block.start(3)) + 1, re.sub(f"(?m)^{block[1]}", "", block[3])
        if block[2] == "python":
            yield pytest.param(shlex.join([sys.executable, "-c", code]), id=f"{page.name}:{first}")
        elif block[2] == "sh":
            for number, line in enumerate(code.replace("\\\n", " ").splitlines(), first):
                if line.startswith("mobile-llm "):
                    marks = [pytest.mark.skip(why) for part, why in SKIPPED.items() if part in line]
                    yield pytest.param(line, id=f"{page.name}:{number}", marks=marks)


def anchors(text):
    headings = re.findall(r"(?m)^#+ +(.*)", BLOCK.sub("", text))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for found in LINK.finditer(BLOCK.sub("", page.read_text())):
        link = found[1] or found[2]
        if not re.match(r"\w+:", link):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `run` command\n[a](#the-run-command) [b](a.md#gone) [c](b.md) [d](https://example.org)")
    assert list(broken_links(page)) == ["a.md#gone", "b.md"]


@pytest.fixture(scope="module")
def data_home(tmp_path_factory):
    """The examples' chats are their own, and their models are the tests' cached ones."""
    home, models = tmp_path_factory.mktemp("data"), TEST_CACHE / "data/mobile-llm/models"
    models.mkdir(parents=True, exist_ok=True)
    (home / "mobile-llm").mkdir()
    (home / "mobile-llm/models").symlink_to(models)
    return home


@pytest.mark.slow
@pytest.mark.parametrize("command", [example for page in PAGES for example in examples(page)])
def test_example_runs(command, data_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(data_home))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    verb = command.split()[1]
    if verb == "serve":
        with subprocess.Popen(
            [*shlex.split(command, comments=True), "--port", "0"], stdout=subprocess.PIPE, text=True
        ) as server:
            ready = any(line.startswith("Key:") for line in server.stdout)
            server.send_signal(signal.SIGINT)
            assert (ready, server.wait(SECONDS)) == (True, 0)
    else:
        typed = "Say hello in three words.\n" if verb == "chat" else ""
        done = subprocess.run(command, shell=True, input=typed, capture_output=True, text=True, timeout=SECONDS)
        assert done.returncode == 0, done.stderr
        assert done.stdout.strip() or verb in ("-c", "pull", "rm")
