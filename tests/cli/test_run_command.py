import json
import subprocess
import sys
from pathlib import Path

import pytest

from mobile_llm.cli import options, terminal
from mobile_llm.storage import config_dir

pytest_plugins = ["support.commands"]
RUN = ("run", "model.gguf")


def configure(text, encoding="utf-8"):
    config_dir().mkdir(parents=True)
    (config_dir() / "config.toml").write_text(text, encoding)


def test_only_the_reply_is_on_stdout(command):
    command.replies = ["<think>hm</think>**Hi** there"]
    assert command(*RUN, "Say", "hi", "--system", "Be brief") == (0, "**Hi** there\n", "hm\n")
    assert "system\nBe brief<|im_end|>\n<|im_start|>user\nSay hi<|im_end|>" in command.llm.prompts[0]


def test_files_and_stdin_go_before_the_prompt(command):
    Path("a.TXT").write_bytes("one\r\ntwö\r\n".encode("utf-8-sig"))
    command(*RUN, "Why?", "-f", "a.TXT", stdin="piped\n")
    assert "user\na.TXT:\none\ntwö\n\npiped\n\nWhy?<|im_end|>" in command.llm.prompts[0]


@pytest.mark.parametrize(
    "line",
    [
        "model.gguf -f a.md b.md c.md Why so",
        "model.gguf Why so -f a.md b.md c.md",
        "-f a.md b.md c.md model.gguf Why so",
    ],
)
def test_every_file_of_a_pattern_is_read(command, line):
    for name in "abc":
        Path(f"{name}.md").write_text(name.upper())
    command("run", *line.split())
    assert "user\na.md:\nA\n\nb.md:\nB\n\nc.md:\nC\n\nWhy so<|im_end|>" in command.llm.prompts[0]
    assert "takes one file" in command(*RUN, "--schema", "a.md", "b.md", "Why?").err


@pytest.mark.parametrize(
    "words, model, prompt",
    [
        (["Why is 1:2 and/or model.gguf"], "mine", "Why is 1:2 and/or model.gguf"),
        (["Say", "hi"], "mine", "Say hi"),
        (["Hi"], "mine", "Hi"),
        ([], "mine", ""),
        (["model.gguf", "Hi"], "model.gguf", "Hi"),
        (["me/repo:Q4_0", "Hi"], "me/repo:Q4_0", "Hi"),
        (["my models/typo.gguf", "Hi"], "my models/typo.gguf", "Hi"),
        (["smolm2-360", "Hi"], "smolm2-360", "Hi"),
        (["mistral", "Say hi"], "mistral", "Say hi"),
    ],
)
def test_the_configured_model_answers_unless_one_is_named(command, words, model, prompt):
    configure('model = "mine"')
    command("run", *words, stdin="piped")
    assert command.opened[0][0] == model
    assert f"piped\n\n{prompt}".strip() + "<|im_end|>" in command.llm.prompts[0]


def test_a_prompt_with_no_model_is_told_so(command):
    assert "set `model` in config.toml" in command("run", "Say hi").err


def test_a_seed_of_minus_one_is_random(command):
    configure("seed = 1\ntemperature = 1000\nmax_tokens = 20\nignore_eos = true")
    assert command(*RUN, "x").out == command(*RUN, "x").out
    assert command(*RUN, "x", "--seed", -1).out != command(*RUN, "x", "--seed", -1).out


def test_raw_adds_nothing(command):
    configure('system = "unused"')
    assert command(*RUN, "--raw", "b", stdin="a\n").out == "ok\n"
    assert command.llm.prompts == ["a\nb"]


def test_escape_sequences_are_dropped_but_json_keeps_them(command):
    command.replies = [reply := "a\x1b]52;c;eA==\x07\x9b2J\x7fb"]
    assert command(*RUN, "x").out == "a]52;c;eA==2Jb\n"
    printed = command(*RUN, "x", "--json").out
    assert printed.isascii() and printed[:-1].isprintable()
    assert json.loads(printed)["text"] == reply


def test_a_cut_reply_is_said_to_be_unless_the_command_asked_for_it(command):
    command.replies = ["abcdef"]
    assert command(*RUN, "x", "-n", 3) == (0, "abc\n", "")
    configure("max_tokens = 3")
    status, out, err = command(*RUN, "x")
    assert (status, out) == (0, "abc\n") and "token limit" in err


def test_schema(command):
    configure('stop = "."\nthink = true')
    Path("s.json").write_text('{"enum": ["yes"]}', "utf-8-sig")
    assert command(*RUN, "x", "--schema", "s.json")[:2] == (0, '"yes"\n')
    assert command(*RUN, "x", "--schema", "s.json", "-n", 2).status == 1


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ((), "no prompt"),
        (("x", "--temperature", "nan"), "--temperature"),
        (("x", "--top-p", "2"), "--top-p"),
        (("x", "--nonsense"), "--nonsense"),
        (("x", "-f", "absent"), "absent: No such file"),
        (("x", "--raw", "-f", "."), "Is a directory"),
        (("x", "-f", "/dev/zero"), "larger than 8 MB"),
        (("x", "-f", "wide"), "not UTF-8"),
        (("\udcff",), "not UTF-8"),
        (("x", "--schema", "model.gguf"), "not JSON"),
        (("x", "--raw", "--system", "s"), "--raw"),
        (("x", "--output", "o"), "--batch"),
        (("x" * 100, "-c", 64), "64"),
    ],
)
def test_a_refusal_is_two_lines_and_status_1(command, arguments, cause):
    Path("wide").write_text("text", "utf-16")
    status, out, err = command(*RUN, *arguments)
    assert (status, out) == (1, "")
    assert err.startswith("Error: ") and cause in err and err.count("\n") <= 2


def test_settings_are_defaults(command):
    configure('max-tokens = 1\r\ncontext = 99\r\nspeculate = false\r\nkv = "q8_0"', "utf-8-sig")
    assert command(*RUN, "x", "--kv", "f16").out == "o\n"
    assert command(*RUN, "x", "--speculate", "-n", 9).out == "ok\n"
    assert [chosen for _, chosen in command.opened] == [
        {"context": 99, "kv": "f16", "speculate": False},
        {"context": 99, "kv": "q8_0", "speculate": True},
    ]


@pytest.mark.parametrize(
    "text, cause",
    [
        ("temprature = 1", "did you mean 'temperature'"),
        ("context = 1.5", "context must be a whole number"),
        ("context = true", "context must be a whole number"),
        ('speculate = "no"', "true or false"),
        ('power = "eco"', "'balanced'"),
        ("top_p = nan", "top_p"),
        ("stop = [1]", "stop must be text"),
        ("[chat]\nseed = 1", "not under [chat]"),
        ("top-k = 1\ntop_k = 2", "top-k is set twice"),
        ("power = cool", "line 1"),
    ],
)
def test_a_bad_setting_is_named(command, text, cause):
    configure(text)
    status, _, err = command(*RUN, "x")
    assert status == 1 and "config.toml" in err and cause in err
    assert command("run", "--help").status == 0


def test_ctrl_c_is_quiet(command):
    def interrupt(_):
        raise KeyboardInterrupt

    command.replies = [interrupt]
    assert command(*RUN, "x") == (130, "", "")


@pytest.mark.parametrize("arguments", [[], ["run"], ["chat"], ["perplexity"]])
def test_help_imports_nothing_heavy(arguments):
    line = [sys.executable, "-X", "importtime", "-m", "mobile_llm", *arguments, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.split("|")[-1].strip() for row in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"numpy", "rich", "prompt_toolkit", "jinja2", "requests"}


def test_a_closed_pipe_is_quiet():
    with subprocess.Popen([sys.executable, "-m", "mobile_llm"], stdout=-1, stderr=-1) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_the_progress_bar_fits_the_screen():
    assert terminal.bar("Reading", 500, 2000, 39) == "Reading ━━━━━───────────────── 500/2000"
    assert terminal.bar("\x1b" + "long " * 20, 5 * 10**8, 10**9, 39) == "long long long long ━━─── 50% of 1.0 GB"


def test_output_is_utf8_in_any_locale():
    line = [sys.executable, "-m", "mobile_llm", "café"]
    assert "café" in subprocess.run(line, capture_output=True, env={"PYTHONIOENCODING": "ascii"}).stderr.decode()


def test_closed_streams_are_no_error():
    assert subprocess.run(["sh", "-c", '"$0" -m mobile_llm --help <&- >&- 2>&-', sys.executable]).returncode == 0


def test_every_setting_of_release_0_1_0_is_read():
    settings = {"model": "smollm2-360m", "device": "cpu", "kernels": "generic", "context": 2048, "kv": "q8_0"}
    settings |= {"ignore_memory": True, "speculate": False, "power": "cool", "max_temp": 40, "min_battery": 30.5}
    settings |= {"max_rate": 20, "max_tokens": 24, "temperature": 0.6, "top_k": 0, "top_p": 1, "min_p": 0.05, "seed": 3}
    settings |= {"repeat_penalty": 1.1, "presence_penalty": -2, "frequency_penalty": 2, "stop": ("THE END",)}
    settings |= {"ignore_eos": False, "system": "Be brief.", "think": False, "wake_lock": True}
    configure("\n".join(f"{name} = {json.dumps(value)}" for name, value in settings.items()))
    assert options.read_settings() == settings
