import contextlib
import errno
import fcntl
import json
import re
from pathlib import Path

import pytest

from mobile_llm.apps import batch
from mobile_llm.power.readings import Readings

pytest_plugins = ["support.commands"]
BATCH = ("run", "model.gguf", "--batch", "in.jsonl", "--output", "out.jsonl")
OUTPUT = Path("out.jsonl")


@pytest.fixture(autouse=True)
def shouting(command):
    command.replies = [lambda prompt: re.findall(r"user\n(.*?)<\|im_end", prompt, re.DOTALL)[-1].upper()]


def write(*rows):
    Path("in.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def texts():
    return [json.loads(line)["text"] for line in OUTPUT.read_bytes().splitlines()]


def test_each_form_of_row(command):
    write(
        "a\u2028b",
        {"id": 7, "prompt": "bcd", "max_tokens": 2.0, "seed": float("nan"), "note": "mine"},
        {"messages": [{"role": "user", "content": "e"}], "system": "own"},
    )
    assert command(*BATCH, "--system", "shared")[:2] == (0, "")
    assert texts() == ["A\u2028B", "BC", "E"]
    row = json.loads(OUTPUT.read_bytes().splitlines()[1])
    assert (row["id"], row["line"], row["finish_reason"], row["input"]["note"]) == (7, 2, "length", "mine")
    assert ["shared" in prompt for prompt in command.llm.prompts] == [True, True, False]


def test_a_kill_at_any_byte_loses_and_repeats_nothing(command):
    write("é", "é", "b")
    command(*BATCH)
    whole = OUTPUT.read_bytes()
    ends = [found.end() for found in re.finditer(b"\n", whole)]
    for length in [0, 1, 30, whole.index("É".encode()) + 1, ends[0] - 1, ends[0], ends[0] + 5, ends[2] - 2]:
        OUTPUT.write_bytes(whole[:length])
        assert command(*BATCH).status == 0
        assert texts() == ["É", "É", "B"]
        assert len(command.llm.prompts) == sum(end - 1 > length for end in ends)
    OUTPUT.write_bytes(whole[: ends[1]] + bytes(100))
    command(*BATCH)
    assert texts() == ["É", "É", "B"]


def test_only_new_and_changed_prompts_are_answered(command):
    write("a", "b", "c")
    command(*BATCH)
    Path("in.jsonl").write_bytes('"new"\r\n\r\n{ "prompt":"c" }\r\n"a"\r\n"b2"'.encode("utf-8-sig"))
    assert "1 of the replies" in command(*BATCH).err
    assert texts() == ["A", "B", "C", "NEW", "B2"]
    assert command(*BATCH).status == 0
    assert len(command.opened) == 2


def test_a_refused_row_stops_no_other_and_is_tried_again(command):
    write("a", "x" * 200, {"prompt": "b", "temperature": "hot"}, "c")
    status, _, err = command(*BATCH, "-c", 100)
    assert status == 1 and "Line 2" in err and "Line 3" in err and "2 of 4" in err
    command(*BATCH)
    assert texts() == ["A", "C", "X" * 200]


def battery(command, monkeypatch, reading):
    def install(llm):
        for name in ("latest", "settled"):
            monkeypatch.setattr(llm.governor.sensors, name, lambda **_: reading(llm))
        monkeypatch.setattr(llm.governor.sensors, "has_given", lambda name: True)

    command.on_open = install


@pytest.mark.parametrize("second, kept", [("one. two. three", ["A"]), ("b", ["A", "B"])])
def test_a_low_battery_stops_the_run_and_a_cut_reply_is_not_kept(command, monkeypatch, second, kept):
    write("a", second, "c")
    battery(
        command, monkeypatch, lambda llm: Readings(battery_percent=3 if len(llm.prompts) > 1 else 50, plugged=False)
    )
    status, _, err = command(*BATCH, "--min-battery", 10)
    assert (status, texts()) == (1, kept) and "Plug in" in err
    command.on_open = lambda llm: None
    assert command(*BATCH).status == 0
    assert texts() == ["A", second.upper(), "C"]


@pytest.mark.parametrize("unplugged_at", [0, 3])
def test_while_charging_waits_for_the_charger_in_mid_reply_too(command, monkeypatch, unplugged_at):
    waited_at = []

    def reading(llm):
        llm.notify = lambda text: waited_at.append(len(llm.backend.submissions))
        return Readings(plugged=bool(waited_at) or len(llm.backend.submissions) < unplugged_at)

    write("abcdefgh")
    battery(command, monkeypatch, reading)
    command(*BATCH, "--while-charging", "--no-speculate")
    assert (texts(), waited_at) == (["ABCDEFGH"], [unplugged_at])


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_second_run_is_refused(command, monkeypatch, has_locks):
    def flock(file, operation, real=fcntl.flock):
        if not has_locks and Path(file.name) == OUTPUT:
            raise OSError(errno.ENOSYS, "Function not implemented")
        real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    write("a")
    with contextlib.closing(batch.ReplyFile(OUTPUT, {})):
        assert "Another run" in command(*BATCH).err
    assert OUTPUT.read_bytes() == b""
    assert command(*BATCH).status == 0


def test_other_settings_are_refused(command):
    write("a")
    command(*BATCH)
    status, _, err = command(*BATCH, "--system", "other")
    assert status == 1 and "another --output" in err


@pytest.mark.parametrize("content", ["my notes", "my\nnotes\n", '{"prompt": "a"}\n', '{"prompt": "a'])
def test_a_file_that_is_not_ours_is_left_alone(command, content):
    write("a")
    OUTPUT.write_text(content)
    assert "line 1, is not a reply" in command(*BATCH).err
    assert OUTPUT.read_text() == content


def test_the_input_cannot_be_the_output(command):
    write("a")
    OUTPUT.symlink_to("in.jsonl")
    assert "is the file of prompts" in command(*BATCH).err
    assert OUTPUT.read_text() == '"a"\n'


@pytest.mark.parametrize(
    "line", ["hello", "[]", '{"text": "a"}', '{"prompt": 1}', '{"messages": [1]}', "[" * 9999], ids=range(6)
)
def test_a_bad_line_is_named_before_any_work(command, line):
    Path("in.jsonl").write_text(f'"a"\n\n{line}\n')
    status, _, err = command(*BATCH)
    assert status == 1 and "in.jsonl, line 3" in err
    assert not command.opened and not OUTPUT.exists()
