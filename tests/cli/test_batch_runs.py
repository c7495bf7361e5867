import contextlib
import errno
import fcntl
import json
import re
from pathlib import Path

import pytest

from mobile_llm.apps import batch
from mobile_llm.apps.batch_output import ReplyFile
from mobile_llm.cli import options
from mobile_llm.power.readings import Readings
from mobile_llm.storage import config_dir

pytest_plugins = ["support.commands"]
BATCH = ("run", "model.gguf", "--batch", "in.jsonl", "--output", "out.jsonl")
OUTPUT = Path("out.jsonl")
OLD_ROW = (  # as release 0.1.0 wrote it
    '{"format": 1, "key": "2d21c43962ec9dcdac90-1", "settings": "76785f291d7b0efff067", "line": 1, "id": 1, "t'
    'ext": "\\"A\\"", "thinking": "", "finish_reason": "stop", "prompt_tokens": 30, "cached_tokens": 0, "generat'
    'ed_tokens": 3, "prefill_seconds": 0.0004, "decode_seconds": 0.0002, "input": {"id": 1, "prompt": "a", "ma'
    'x_completion_tokens": 5}}'
)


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
    assert sorted(("user\ne" in each, "shared" in each) for each in command.llm.prompts) == [(0, 1), (0, 1), (1, 0)]


def test_an_infinite_option_is_refused_by_name_and_an_infinite_note_is_no_fault(command):
    write({"prompt": "a", "temperature": float("inf")}, {"prompt": "b", "ratio": float("inf")})
    status, _, err = command(*BATCH)
    assert (status, texts()) == (1, ["B"]) and "temperature" in err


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


def test_lines_are_decoded_together_and_end_in_order(command):
    lines = [f"{number} " + "z" * (1 + number * 7 % 23) for number in range(40)]
    write(*lines)
    Path("real").touch(0o640)
    OUTPUT.symlink_to("real")
    assert command(*BATCH, "--no-speculate").status == 0
    assert texts() == [line.upper() for line in lines]
    assert OUTPUT.is_symlink() and OUTPUT.stat().st_mode & 0o777 == 0o640
    tokens = sum(json.loads(row)["generated_tokens"] for row in OUTPUT.read_bytes().splitlines())
    assert len(command.llm.executable.submissions) < tokens / 5


@pytest.mark.parametrize("stored", [1, 7, 19])
def test_a_reply_is_stored_as_it_ends_so_an_interruption_costs_only_the_others(command, monkeypatch, stored):
    def add_then_interrupt(self, *row, add=ReplyFile.add):
        add(self, *row)
        if len(self.done) == stored:
            raise KeyboardInterrupt

    lines = ["z" * 300, *(f"{number}" + "z" * (number % 5) for number in range(24))]
    write(*lines)
    with monkeypatch.context() as patched:
        patched.setattr(ReplyFile, "add", add_then_interrupt)
        assert command(*BATCH).status == 130
    before = OUTPUT.read_bytes()
    assert len(texts()) == stored and "Z" * 300 not in texts()
    assert command(*BATCH).status == 0 and len(command.llm.prompts) == len(lines) - stored
    assert OUTPUT.read_bytes().startswith(before) and sorted(texts()) == sorted(line.upper() for line in lines)


def test_a_low_battery_keeps_no_cut_reply_of_many_and_starts_no_more(command, monkeypatch):
    lines = [f"{number}a. and more" if number else "a" for number in range(30)]
    write(*lines)
    battery(command, monkeypatch, lambda llm: Readings(battery_percent=3, plugged=False))
    status, _, err = command(*BATCH, "--min-battery", 10)
    assert (status, texts()) == (1, ["A"]) and "run the same command" in err and len(command.llm.prompts) <= 16


def test_a_line_that_fails_in_mid_reply_stops_no_other(command):
    banned = ", ".join(f'"{token}": -1e999' for token in b"1 \t\r\n")
    Path("in.jsonl").write_text(f'{{"prompt": "a", "schema": {{"const": 1}}, "logit_bias": {{{banned}}}}}\n"b"')
    status, _, err = command(*BATCH)
    assert (status, texts()) == (1, ["B"]) and "Line 1 is not answered: No token is allowed" in err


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


def test_a_line_may_use_the_fields_of_a_request(command):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 5}}}
    write(
        {"prompt": "abc", "max_completion_tokens": 2, "model": "gpt-4o", "n": 1, "speed": 3, "prompt_id": 1},
        {"prompt": "abc", "response_format": form},
        {"prompt": "abc", "logit_bias": {str(ord("z")): 100}, "max_tokens": 2, "messages": None},
        {"prompt": "a.b", "stop": "", "max_tokens": -1, "seed": -1},
        {"messages": [{"role": "developer", "content": "own"}, {"role": "user", "content": "d"}], "system": "too"},
    )
    config_dir().mkdir(parents=True)
    (config_dir() / "config.toml").write_text('stop = "."')
    assert command(*BATCH).status == 0
    assert texts() == ["AB", "5", "zz", "A.B", "D"]
    assert any("too" in prompt and "own" in prompt for prompt in command.llm.prompts)


def test_a_line_with_tools_keeps_its_calls(command):
    command.replies = ['<tool_call>{"name": "time", "arguments": {}}</tool_call>']
    write({"prompt": "When?", "tools": [{"type": "function", "function": {"name": "time"}}]})
    command(*BATCH)
    assert [call["function"]["name"] for call in json.loads(OUTPUT.read_text())["tool_calls"]] == ["time"]


def test_what_a_line_cannot_have_is_refused_by_name(command):
    fields = {"n": 2, "logprobs": True, "temprature": 0, "maxTokens": 5, "grammar": "x", "model": "other", "system": 1}
    write(*({"prompt": "a", name: value} for name, value in fields.items()), "b")
    status, _, err = command(*BATCH)
    assert (status, texts()) == (1, ["B"])
    for number, (name, notice) in enumerate(zip(fields, err.splitlines(), strict=False), 1):
        assert notice.startswith(f"Line {number} is not answered") and re.search(rf"\b{name}\b", notice)


def test_json_that_is_cut_off_is_not_an_answer(command):
    long = {"const": "x" * 100}
    write({"prompt": "a", "schema": long}, {"prompt": "b", "schema": long, "max_tokens": 3}, "c")
    status, _, err = command(*BATCH, "-c", 80)
    assert (status, texts()) == (1, ["C"]) and "--context" in err and "max_tokens" in err
    assert "2 of 3" in command(*BATCH).err
    assert texts() == ["C", json.dumps("x" * 100)]


def test_other_weights_of_the_same_name_and_size_are_refused(command):
    Path("model.gguf").write_bytes(bytes(100_000))
    write("a")
    command(*BATCH)
    write("a", "b")
    Path("model.gguf").write_bytes(bytes(54_321) + b"\1" + bytes(45_678))
    assert "another model" in command(*BATCH).err and texts() == ["A"]
    Path("model.gguf").write_bytes(bytes(100_000))
    assert command(*BATCH).status == 0 and texts() == ["A", "B"]


@pytest.mark.parametrize(("think", "flags"), [("", ()), ("think = false", ()), ("think = true", ["--no-think"])])
def test_an_output_of_the_first_release_resumes(command, think, flags):
    OUTPUT.write_text(old := OLD_ROW + "\n")
    write({"id": 1, "prompt": "a", "max_completion_tokens": 5}, "b")
    Path("s.json").write_text("{}")
    command.replies = ['"B"']
    config_dir().mkdir(parents=True)
    (config_dir() / "config.toml").write_text(f'stop = "."\ntemperature = 0\nseed = 3\n{think}')
    assert command(*BATCH, "--system", "s", "--schema", "s.json", "-n", 9, *flags).status == 0
    assert OUTPUT.read_text().startswith(old) and texts() == ['"A"', '"B"']


def test_an_output_of_another_adapter_is_refused(command, monkeypatch):
    monkeypatch.setattr(options, "open_llm", lambda model, flags: command.open_llm(model, flags | {"lora": None}))
    write("a")
    Path("one.gguf").write_text("1")
    Path("two.gguf").write_text("2")
    results = [command(*BATCH, *flags) for flags in (["--lora", "one.gguf"], ["--lora", "two.gguf"], [])]
    assert [each.status for each in results] == [0, 1, 1] and "adapter" in results[1].err
    assert command(*BATCH, "--lora", "one.gguf").status == 0


def battery(command, monkeypatch, reading):
    def install(llm):
        for name in ("latest", "settled"):
            monkeypatch.setattr(llm.governor.sensors, name, lambda **_: reading(llm))
        monkeypatch.setattr(llm.governor.sensors, "has_given", lambda name: True)

    command.on_open = install


@pytest.mark.parametrize("second, kept", [("one. two. three", ["A"]), ("b", ["A", "B"])])
def test_a_low_battery_stops_the_run_and_a_cut_reply_is_not_kept(command, monkeypatch, second, kept):
    monkeypatch.setattr(batch, "MOST_SEQUENCES", 1)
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
        llm.notify = lambda text: waited_at.append(len(llm.executable.submissions))
        return Readings(plugged=bool(waited_at) or len(llm.executable.submissions) < unplugged_at)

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
    with contextlib.closing(ReplyFile(OUTPUT, Path("model.gguf"), {})):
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


def test_plain_lines_each_follow_the_instruction(command):
    Path("IN.TXT").write_bytes("\ufeffgood day\r\n\r\n12\r\n".encode())
    assert command("run", "model.gguf", "Say:", "--batch", "IN.TXT", *BATCH[4:]).status == 0
    assert [text.split() for text in texts()] == [["SAY:", "GOOD", "DAY"], ["SAY:", "12"]]
    assert command("run", "model.gguf", "Shout:", "--batch", "IN.TXT", *BATCH[4:]).status == 1
    assert len(texts()) == 2
