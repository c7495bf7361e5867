"""Changing a chat from inside it: settings, continuing, undoing, copying, and the saved chats."""

import base64
import os
import random
import sys

import pytest
from support.scripted import scripted_llm

from mobile_llm.apps import chats
from mobile_llm.apps.turn import Turn, with_alternative
from mobile_llm.cli import clipboard, model_menu, options, terminal
from mobile_llm.device import ram
from mobile_llm.power.readings import Readings

pytest_plugins = ["support.commands"]
CHAT = ("chat", "model.gguf")


def latest():
    return chats.load(chats.recent()[0].id)


def contents():
    return [each["content"] for each in latest().messages]


def test_a_setting_holds_from_the_next_reply_is_saved_and_can_be_reset(command):
    command.replies = ["abcdefg"]
    status, out, _ = command(*CHAT, "-n", 2, stdin="a\n/set max-tokens 4\nb\n/set max_tokens -\n/set stop=f\nc")
    assert (status, out) == (0, "ab\nabcd\nabcde\n")
    assert latest().settings == {"stop": ["f"]}
    assert "stop: 'f'" in command("chat", "-r", stdin="/set").err


def test_a_setting_of_the_engine_loads_the_model_again_and_keeps_the_chat(command):
    assert command(*CHAT, stdin="a\n/set context 8192\nb").status == 0
    assert [chosen.get("context") for _, chosen in command.opened] == [None, 8192]
    assert (contents(), latest().settings) == (["a", "ok", "b", "ok"], {"context": 8192})


def test_a_model_s_own_files_do_not_go_on_to_the_next_model(command, monkeypatch):
    opened = []
    monkeypatch.setattr(options, "open_llm", lambda model, flags, notify: opened.append(flags) or scripted_llm())
    command(*CHAT, "--lora", "a.gguf", "--draft", "b.gguf", "--kv", "q8_0", stdin="/model model.gguf")
    assert [options.given(each, ["lora", "draft", "kv"]) for each in opened] == [
        {"lora": "a.gguf", "draft": "b.gguf", "kv": "q8_0"},
        {"kv": "q8_0"},
    ]


def test_think_switches_thinking(command):
    asked = []

    def spy(llm):
        chat = llm.chat
        llm.chat = lambda messages, **options: asked.append(options.get("think")) or chat(messages, **options)

    command.on_open = spy
    command(*CHAT, stdin="a\n/think off\nb\n/think on\nc\n/think -\nd")
    assert asked == [None, False, True, None]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/set temprature 1", "Try temperature"),
        ("/set temperature hot", "not a valid number"),
        ("/set top_p 2", "not in the range"),
        ("/think perhaps", "not a valid boolean"),
        ("/continue", "complete"),
        ("/copy code", "no block of code"),
        ("/chats nowhere", "No saved chat has"),
        ("/delete 7", "no chat 7"),
        (f"/rename {'x' * 81}", "at most 80"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(command, line, cause):
    status, _, err = command(*CHAT, stdin=f"a\n{line}")
    assert status == 1 and cause in err
    assert (contents(), latest().settings, latest().title) == (["a", "ok"], {}, "a")


def test_continue_goes_on_from_the_cut_in_the_same_message(command):
    command.replies = ["abcdef", "def", "f"]
    command(*CHAT, "-n", 3, stdin="q\n/set max_tokens 2\n/set max_tokens 3\n/continue")
    assert command.llm.prompts[-1].endswith("assistant\nabc")
    assert latest().messages[1:] == [{"role": "assistant", "content": "abcdef", "finish_reason": "length"}]
    command.replies = ["!"]
    command("chat", "-r", stdin="/continue")
    assert latest().messages[1:] == [{"role": "assistant", "content": "abcdef!"}]


def test_undo_removes_turns_one_by_one(command):
    assert command(*CHAT, stdin="/system s\na\nb\nc\n/undo\n/undo\nd").status == 0
    assert contents() == ["s", "a", "ok", "d", "ok"]
    assert "no turn to undo" in command("chat", "-r", stdin="/undo\n/undo\n/undo").err
    assert chats.recent() == []


def test_copy_takes_the_reply_or_its_last_code_alone(command, monkeypatch):
    command.replies, copied = ["Try:\n```sh\nls\n```\nor\n````python\nif a:\n    print('```')\n````\nDone."], []
    monkeypatch.setattr(clipboard, "copy", copied.append)
    command(*CHAT, stdin="a\n/copy\n/copy code")
    assert copied == [command.replies[0], "if a:\n    print('```')"]


def test_the_clipboard_gets_text_and_no_control_characters(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(terminal, "is_screen", lambda stream: True)
    clipboard.copy("é\x1b[2Jx")
    assert capsys.readouterr().out == f"\x1b]52;c;{base64.b64encode('é[2Jx'.encode()).decode()}\x07"
    program = tmp_path / "termux-clipboard-set"
    program.write_text(f"#!/bin/sh\ncat > {tmp_path}/got\n")
    program.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    clipboard.copy("long " * 5000)
    assert (tmp_path / "got").read_text() == "long " * 5000


def test_chats_are_searched_renamed_and_deleted(command):
    command(*CHAT, stdin="Straße nach Bonn\n/new\nrivers\n/rename Water notes\n/new\nhills and rivers")
    assert sorted(each.title for each in chats.recent(words="RIVERS")) == ["Water notes", "hills and rivers"]
    assert [each.title for each in chats.recent(words="bonn strasse")] == ["Straße nach Bonn"]
    err = command(*CHAT, stdin="/chats water\n/delete 1\n/chats bonn\n/chats 1\n/delete\nnew one").err
    assert "Deleted “Water notes”" in err
    assert sorted(each.title for each in chats.recent()) == ["hills and rivers", "new one"]


def test_going_round_the_versions_of_a_message_loses_none():
    chance, messages = random.Random(0), []
    for number in range(4):
        messages = Turn(messages, "q", at=0).transcript({"role": "assistant", "content": str(number)}, "stop")
    shown = 3
    for step in chance.choices([-1, 1], k=30):
        messages, shown = with_alternative(messages, 1, step), (shown + step) % 4
        assert messages[1]["content"] == str(shown)
        assert sorted(each["content"] for each in chats.all_messages(messages[1:])) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(("free", "name"), [(1.0e9, "lfm2.5-350m"), (2.0e9, "qwen3-1.7b"), (4.2e9, "gemma4-e2b")])
def test_the_menu_offers_the_best_model_that_fits(command, monkeypatch, free, name):
    monkeypatch.setattr(ram, "obtainable_bytes", lambda: free)
    err = command("chat").err
    assert f"mobile-llm chat {name}" in err and "for trying things out" in err
    assert model_menu.names().count(name) == 1


@pytest.mark.parametrize("arguments", [("list", "--catalogue"), ("--help",), ("chat", "--help"), ("run", "--nope")])
def test_nothing_is_wider_than_40_columns(command, monkeypatch, arguments):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    _, out, err = command(*arguments)
    assert 20 < max(map(len, (out + err).split("\n"))) <= 40


@pytest.mark.parametrize("arguments", [CHAT, ("run", "model.gguf")])
def test_a_low_battery_is_told_once(command, arguments):
    command.replies = ["One. Two."]
    command.on_open = lambda llm: setattr(
        llm.governor.sensors, "settled", lambda: Readings(battery_percent=1, plugged=False)
    )
    _, out, err = command(*arguments, "--min-battery", 10, stdin="Count")
    assert (out.strip(), err.lower().count("battery is")) == ("One.", 1)
