import errno
import os
import re
import signal
from pathlib import Path

import pytest

from mobile_llm.apps import chats
from mobile_llm.cli import options, slash
from mobile_llm.device import ram
from mobile_llm.errors import MobileLLMError
from mobile_llm.storage import config_dir
from mobile_llm.weights import catalogue

pytest_plugins = ["support.commands"]
CHAT = ("chat", "model.gguf")


@pytest.fixture(autouse=True)
def numbered(command):
    command.replies = [f"r{number}" for number in range(1, 20)]


def saved():
    """The contents of each transcript, newest first."""
    return [[each["content"] for each in chats.load(summary.id).messages] for summary in chats.recent()]


def test_each_line_of_a_pipe_is_a_turn(command):
    status, out, err = command(*CHAT, stdin="\ufeffone\r\n\r\n/etc/hosts?\n//new\n/exit\nunread")
    assert (status, out) == (0, "r1\nr2\nr3\n")
    assert len(re.findall(r"tok/s · \d+/4096", err)) == 3
    assert saved() == [["one", "r1", "/etc/hosts?", "r2", "/new", "r3"]]


@pytest.mark.parametrize(
    "lines, transcripts",
    [
        ("a\nb\n/retry", [["a", "r1", "b", "r3"]]),
        ("a\nb\n/edit c d", [["a", "r1", "c d", "r3"]]),
        ("/system s\na\n/system t", [["t", "a", "r1"]]),
        ("/system s\na\n/system -", [["a", "r1"]]),
        ("/system s\na\n/new\nb", [["s", "a", "r1"], ["s", "b", "r2"]]),
        ("/file my note.txt\na\nb", [["my note.txt:\nmilk\n\na", "r1", "b", "r2"]]),
        ("/help\n/stats\n/chats\n/model\n/new", []),
    ],
)
def test_slash_commands(command, lines, transcripts):
    Path("my note.txt").write_text("milk\n")
    assert command(*CHAT, stdin=lines).status == 0
    assert sorted(saved()) == transcripts


@pytest.mark.parametrize(
    "line",
    [
        "/nope",
        "/file absent",
        "/file",
        "/chats 9",
        "/chats ../x",
        "/new x",
        "/edit",
        "/model absent.gguf",
        "/save model.gguf",
    ],
)
def test_a_bad_command_does_not_end_the_chat(command, line):
    status, out, err = command(*CHAT, stdin=f"a\n{line}\nb")
    assert (status, out, err.count("Error: ")) == (1, "r1\nr2\n", 1)
    assert saved() == [["a", "r1", "b", "r2"]]


def test_save_writes_copies(command):
    command(*CHAT, stdin="a\n/save c.md\n/save c.JSON")
    assert Path("c.md").read_text() == "## User\n\na\n\n## Assistant\n\nr1\n"
    assert Path("c.JSON").read_bytes() == chats.path_of(chats.recent()[0].id).read_bytes()


def test_chats_lists_and_opens(command):
    command(*CHAT, stdin="first")
    chats.path_of("bad").write_text("{")
    os.utime(chats.path_of("bad"), (0, 0))
    err = command(*CHAT, stdin="/chats\n/chats 1\nmore").err
    assert re.search(r" 1 .* first\n 2 .*damaged", err)
    assert chats.load(chats.recent()[0].id).messages[2]["content"] == "more"


def test_switching_the_model_keeps_the_chat_even_if_it_fails(command, monkeypatch):
    def open_llm(model, *rest):
        if model == "broken.gguf":
            raise MobileLLMError("It is broken.")
        return command.open_llm(model, *rest)

    monkeypatch.setattr(options, "open_llm", open_llm)
    Path("broken.gguf").touch()
    Path("other.gguf").touch()
    command(*CHAT, stdin="a\n/model broken.gguf\nb\n/model other.gguf\nc")
    assert saved() == [["a", "r1", "b", "r1", "c", "r1"]]
    assert chats.recent()[0].model == str(Path("other.gguf").absolute())


def test_resume_reads_only_the_new_turn(command, monkeypatch):
    monkeypatch.setattr("support.scripted.ScriptedLLM._state_key", lambda self: bytes(32))  # each has a new file
    command(*CHAT, "--system", "s", stdin="x" * 1000)
    chats.path_of("newer-but-damaged").write_text("{")
    status, _, err = command("chat", "--resume", stdin="b\n/stats")
    assert status == 0 and "newer-but-damaged" in err
    read, reused = map(int, re.search(r"Read: (\d+) tokens .* (\d+) reused", err).groups())
    assert read < 40 and reused > 1000
    chats.delete("newer-but-damaged")
    assert saved() == [["s", "x" * 1000, "r1", "b", "r1"]]
    assert command.opened[1][0] == str(Path("model.gguf").absolute())


def test_nothing_to_resume(command):
    assert "no saved chat" in command("chat", "--resume").err


def test_a_full_context_drops_old_turns_from_the_prompt_but_not_from_the_transcript(command):
    status, _, err = command(*CHAT, "-c", 200, "--system", "stay", stdin="\n".join(letter * 50 for letter in "abcd"))
    assert status == 0 and "left out" in err
    assert "stay" in command.llm.prompts[-1] and "aaa" not in command.llm.prompts[-1]
    assert len(saved()[0]) == 9


def test_editing_a_message_that_did_not_fit_keeps_the_turn_before_it(command):
    err = command(*CHAT, "-c", 100, stdin=f"a\n{'x' * 200}\n/edit b").err
    assert re.search(r"Error: .*2\d\d.*100", err)
    assert saved() == [["a", "r1", "b", "r2"]]


def test_ctrl_c_stops_the_reply_and_keeps_the_chat(command):
    command.replies, command.on_open = ["long " * 100, "fine"], stopping(1)
    status, out, err = command(*CHAT, stdin="a\nb")
    [[_, partial, *rest]] = saved()
    assert status == 0 and "Stopped." in err
    assert 0 < len(partial) < 100 and out == f"{partial}\nfine\n" and rest == ["b", "fine"]


@pytest.mark.parametrize("full_turns, transcript", [({2}, "a r1 b r2 c r3"), ({2, 3}, "a r1 b")])
def test_a_full_disk_is_reported_and_made_up_for(command, monkeypatch, full_turns, transcript):
    def fsync(_):
        if len(command.llm.prompts) in full_turns:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    status, out, err = command(*CHAT, stdin="a\nb\nc")
    assert (status, out) == (1, "r1\nr2\nr3\n") and "not saved: No space left" in err
    assert saved() == [transcript.split()]


def test_a_transcript_changed_elsewhere_is_not_overwritten(command):
    def meddle(_):
        other = chats.load(chats.recent()[0].id)
        other.messages.append({"role": "user", "content": "elsewhere"})
        chats.save(other)
        return "r2"

    command.replies = ["r1", meddle]
    assert "Both are kept" in command(*CHAT, stdin="a\nb").err
    assert sorted(saved()) == [["a", "r1", "b", "elsewhere"], ["a", "r1", "b", "r2"]]


def stopping(*turns):
    """Presses Ctrl-C a few tokens into the replies of these turns."""

    def install(llm):
        pace, paced = llm.governor.pace, []

        def pace_and_signal(tokens, seconds, cancel):
            paced.append(len(llm.prompts))
            if paced[-1] in turns and paced.count(paced[-1]) == 8:
                signal.raise_signal(signal.SIGINT)
                assert cancel.wait(5)
            pace(tokens, seconds, cancel)

        llm.governor.pace = pace_and_signal

    return install


def latest():
    return chats.load(chats.recent()[0].id)


def test_a_stopped_retry_leaves_the_finished_answer_and_is_kept_beside_it(command):
    command.replies, command.on_open = ["Done.", "long " * 100], stopping(2)
    _, out, err = command(*CHAT, stdin="a\n/retry")
    stopped = {"role": "assistant", "content": out.split("\n")[1], "finish_reason": "cancelled"}
    assert latest().messages[1:] == [{"role": "assistant", "content": "Done.", "alternatives": [[stopped]]}]
    assert "The earlier answer stays" in err


def test_a_stopped_edit_follows_the_finished_turn(command):
    command.replies, command.on_open = ["Done.", "long " * 100], stopping(2)
    out = command(*CHAT, stdin="a\n/edit b").out
    assert saved() == [["a", "Done.", "b", out.split("\n")[1]]]
    assert "not finished" in command("chat", "-r").err


def test_replaced_answers_and_questions_stay_in_the_file(command):
    command(*CHAT, stdin="a\n/retry\n/retry\n/edit b")
    assert saved() == [["b", "r4"]]
    assert sorted(each["content"] for each in chats.all_messages(latest().messages)) == [
        "a",
        "b",
        "r1",
        "r2",
        "r3",
        "r4",
    ]


def test_the_question_is_on_disk_before_the_model_reads_it(command):
    command.replies = [lambda _: repr(saved())]
    assert command(*CHAT, stdin="a").out == "[['a']]\n"


def test_a_question_without_a_reply_is_answered_by_retry(command):
    chats.save(chats.Chat("model.gguf", [{"role": "user", "content": "a"}]))
    assert "no reply yet" in command("chat", "-r", stdin="/retry").err
    assert saved() == [["a", "r1"]]


def test_a_refused_first_question_leaves_no_empty_chat(command):
    assert command(*CHAT, "-c", 100, "--system", "s", stdin="x" * 200).status == 1
    assert saved() == []


@pytest.mark.parametrize("arguments, lines", [(("chat", "-r"), ""), (CHAT, "/chats 1\n")])
def test_a_chat_keeps_its_settings(command, arguments, lines):
    Path("long.txt").write_text("7" * 4500)
    command(*CHAT, "-c", 8192, "--kv", "q8_0", "--power", "fast", "--stop", "!", stdin="/file long.txt\na")
    settings_file("context = 1024\nkv = 'q4_0'")
    command.replies = ["yes!no"]
    assert command(*arguments, stdin=lines + "b").out == "yes\n"
    assert command.opened[-1][1] == {"context": 8192, "kv": "q8_0", "power": "fast"}
    assert "7" * 4500 in command.llm.prompts[0]


def settings_file(text):
    config_dir().mkdir(parents=True, exist_ok=True)
    (config_dir() / "config.toml").write_text(text)


def test_the_command_line_changes_a_setting_and_the_phones_limits_follow_the_file(command):
    settings_file("context = 1024\nmax_temp = 50\ntemperature = 0.5")
    command(*CHAT, stdin="a")
    settings_file("max_temp = 40")
    command("chat", "-r", "-c", 2048, stdin="b")
    assert command.opened[-1][1] == {"context": 2048, "max_temp": 40}
    assert latest().settings == {"context": 2048, "temperature": 0.5}


def test_a_chat_whose_model_has_gone_says_how_to_go_on(command):
    def missing(llm):
        llm.close()
        raise MobileLLMError("It does not exist.")

    command(*CHAT, stdin="a")
    command.on_open = missing
    assert f"mobile-llm chat MODEL --id {latest().id}" in command("chat", "-r").err


def test_a_bad_stored_setting_is_named(command):
    chats.save(chats.Chat("model.gguf", [{"role": "user", "content": "a"}], settings={"context": "big"}))
    status, _, err = command("chat", "-r")
    assert status == 1 and "context must be a whole number" in err and latest().id in err


def test_no_state_is_written_for_a_chat_that_was_deleted_while_open(command, monkeypatch, tmp_path):
    monkeypatch.setitem(slash.COMMANDS, "gone", ("", "", lambda talk, _: chats.delete(talk.chat.id)))
    command(*CHAT, stdin="a\n/gone")
    assert not list(tmp_path.rglob("*.state")) and saved() == []
    command(*CHAT, stdin="a")
    assert list(tmp_path.rglob("*.state"))


def test_with_no_model_those_that_fit_are_offered(command, monkeypatch):
    monkeypatch.setattr(ram, "obtainable_bytes", lambda: 1_000_000_000)
    status, _, err = command("chat")
    assert status == 1 and "smollm2-135m" in err and catalogue.entries()[-1].name not in err


@pytest.mark.parametrize("line", ["b", "/retry", "/rename x", "/system x", "/set seed 1", "/undo", "/new"])
@pytest.mark.parametrize("in_mid_reply", [False, True])
def test_a_chat_deleted_elsewhere_stays_deleted(command, monkeypatch, line, in_mid_reply):
    def delete(*_):
        chats.delete(latest().id)
        return "ok"

    monkeypatch.setitem(slash.COMMANDS, "gone", ("", "", (lambda *_: None) if in_mid_reply else delete))
    command.replies = [delete if in_mid_reply else "ok", "new"]
    assert command(*CHAT, stdin=f"secret\n/gone\n{line}").err.count("deleted elsewhere") == 1
    left = [[each["content"] for each in chats.load(found.id).messages] for found in chats.recent()]
    assert left == [["b", "new"]] * (line == "b") and "secret" not in "".join(command.llm.prompts[1:])
