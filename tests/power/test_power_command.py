"""The real command, with a stand-in `termux-battery-status`."""

import json
import signal
import subprocess
import sys

import pytest
from support.stand_in_sensors import Termux, eventually
from support.tiny_models import write_model

from mobile_llm import LLM

TOKENS = 100


@pytest.fixture
def termux(tmp_path, monkeypatch):
    termux = Termux(tmp_path, monkeypatch)
    yield termux
    assert eventually(lambda: not termux.processes())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("power") / "tiny.gguf")


@pytest.fixture(scope="module")
def expected(model):
    with LLM(model, device="numpy", power="fast", min_battery=0) as llm:
        return llm.generate("Once", max_tokens=TOKENS, temperature=0, ignore_eos=True).read()


def start(model, *flags):
    command = [sys.executable, "-m", "mobile_llm", "run", model, "Once", "--raw", "--json", "--device", "numpy"]
    command += ["-n", str(TOKENS), "--temperature", "0", "--ignore-eos", *flags]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    output, notices = process.communicate(timeout=60)
    return json.loads(output), notices


def test_heat_pauses_and_the_text_is_the_same(termux, model, expected):
    termux.reports(temperature=46)
    process = start(model)
    assert "too hot (46.0°C). Paused" in process.stderr.readline()
    assert process.poll() is None
    termux.reports(temperature=33)
    reply, notices = finish(process)
    assert "Resuming" in notices
    assert (reply["text"], reply["finish_reason"]) == (expected, "length")


def test_ctrl_c_ends_a_pause(termux, model):
    termux.reports(temperature=46)
    process = start(model)
    assert "Paused" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=20)[1]


def test_a_low_battery_stops_the_reply(termux, model, expected):
    termux.reports(percentage=4)
    reply, notices = finish(start(model))
    assert reply["finish_reason"] == "battery"
    assert "at 4%" in notices
    assert len(reply["text"]) < len(expected)


@pytest.mark.parametrize(
    "behave",
    [
        lambda termux: termux.reports(percentage=4, plugged="PLUGGED_AC", status="CHARGING"),
        lambda termux: termux.runs("echo 'Segmentation fault'; echo noise >&2"),
        lambda termux: termux.reports(temperature=3276.7, percentage=-1),
        Termux.hangs,
    ],
    ids=["charging", "rubbish", "lies", "hangs"],
)
def test_tokens_are_unhindered(termux, model, expected, behave):
    behave(termux)
    reply, notices = finish(start(model))
    assert (reply["text"], reply["finish_reason"]) == (expected, "length")
    assert not notices
    assert termux.calls()
