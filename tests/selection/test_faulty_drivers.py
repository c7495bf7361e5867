"""Whole starts under tools/as_phone.py, with its driver faults. Each config tried costs a round of kernel builds."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from support.programs import need
from support.tiny_models import reference_logits, write_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="as_phone.py needs x86-64")]

AS_PHONE = Path(__file__).parents[2] / "tools/as_phone.py"
PROMPT = list(range(40, 52))
REPLY = f"""
import json, sys
from mobile_llm import LLM, MobileLLMError
from mobile_llm.selection.selftest import verdicts

verdicts.KERNEL_SECONDS = float(sys.argv[3])
said = {{"notices": [], "places": [], "tokens": []}}
try:
    llm = LLM(sys.argv[1], device=sys.argv[2], speculate=False, notify=said["notices"].append)
    if sys.argv[4] == "idle" and (preparation := llm.scheduler.session.loader.preparation):
        preparation.thread.join()
    for piece in llm.generate({PROMPT}, max_tokens=20, temperature=0, repeat_penalty=1, ignore_eos=True):
        said["tokens"].append(piece.token)
        said["places"].append(llm.info.gpu)
    said |= {{"kernels": llm.info.kernels, "dot": llm.executable.config.dot}}
except MobileLLMError as error:
    said["error"] = str(error)
print(json.dumps(said))
"""


class Phone:
    """Its cache starts empty."""

    def __init__(self, folder, name="mali-g52"):
        self.name = name
        self.folder, self.model = folder, write_model(folder / "model.gguf", type="Q4_0")

    def run(self, faults, *command):
        report = self.folder / "counts.json"
        done = subprocess.run(
            [sys.executable, AS_PHONE, self.name, "--report", report, *faults.split(), "--", sys.executable, *command],
            env=os.environ | {"XDG_CACHE_HOME": str(self.folder / "cache")},
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        self.counts = json.loads(report.read_text())
        return done.stdout

    def reply(self, device, faults="", limit=120, idle=True):
        """Each token must be the float32 reference's choice, or all but tied with it."""
        said = json.loads(self.run(faults, "-c", REPLY, self.model, device, str(limit), "idle" if idle else "at once"))
        logits = reference_logits(self.model, PROMPT + said["tokens"])[len(PROMPT) - 1 :]
        assert all(row[token] > row.max() - 0.1 * row.std() for row, token in zip(logits, said["tokens"], strict=False))
        assert "error" in said or len(said["tokens"]) == 20
        return said


@pytest.fixture(scope="module")
def phone(tmp_path_factory):
    need("cc"), need("clang")
    return Phone(tmp_path_factory.mktemp("phone"))


def test_a_second_start_builds_and_checks_nothing(phone):
    first = phone.reply("gpu")
    assert (first["kernels"], first["dot"], first["notices"]) == ("mali", "arm", [])
    assert phone.reply("gpu") == first
    counts = phone.counts
    assert counts["source_builds"] == counts["refusals"] == 0
    assert counts["launches"] <= 20 * (2 * 8 + 8) + 8  # those of the reply alone


def test_a_first_reply_waits_for_no_build_and_the_model_moves_once_they_are_done(tmp_path):
    fresh = Phone(tmp_path, "adreno-830")
    said = fresh.reply("auto", "--slow-builds 1000", idle=False)
    assert set(said["places"]) == {None} and "in the background" in said["notices"][0]
    said = fresh.reply("auto", "--reject-on read_imageui")
    assert (set(said["places"]), said["kernels"], said["dot"]) == ({"Adreno 830"}, "adreno", "qcom")  # on buffers


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("--wrong-dot", "wrong results"),
        ("--reject-on arm_dot", "refused"),
        ("--crash-on arm_dot", "crashed"),
        ("--hang-on arm_dot", "hung"),
    ],
)
def test_faulty_dot_builtins_give_way_to_other_kernels(phone, fault, told):
    said = phone.reply("gpu", fault, limit=15 if told == "hung" else 120)
    assert (said["kernels"], set(said["places"])) == ("mali", {"Mali-G52"})
    assert said["dot"] == ("khr" if told in ("refused", "crashed") else "float")
    assert [told in notice for notice in said["notices"]] == [True]


@pytest.mark.parametrize(("fault", "told"), [("--skip-kernels", "wrong results"), ("--crash-on kernel", "crashed")])
def test_a_useless_gpu_gives_way_to_the_cpu_or_an_error(phone, fault, told):
    said = phone.reply("auto", fault)
    assert set(said["places"]) == {None} and told in said["notices"][-1]
    assert told in phone.reply("gpu", fault)["error"]
    assert phone.counts["source_builds"] == phone.counts["launches"] == 0


def test_a_reply_begun_on_a_gpu_that_is_lost_ends_on_the_cpu(phone):
    phone.reply("gpu")
    said = phone.reply("auto", "--lost-after 150")
    assert (said["places"][0], said["places"][-1]) == ("Mali-G52", None)
    assert ["stopped working" in notice for notice in said["notices"]] == [True]
    assert "stopped working" in phone.reply("gpu", "--lost-after 150")["error"]


def test_doctor(phone):
    report = json.loads(phone.run("--wrong-dot", "-m", "mobile_llm", "doctor", phone.model, "--json"))
    (wrong, *_, passed), (memory,) = report["checks"], report["bytes_per_second"]
    assert [name for name, error in wrong["kernels"].items() if error > 1] == [
        name for name in wrong["kernels"] if "Q4_0" in name or "attention_prefill" in name
    ]
    assert wrong["next_step"] and max(passed["kernels"].values()) < 1
    assert min(memory["read"], memory["copy"], memory["map"]) > 0
    assert (report["devices"][0]["title"], report["choice"]["path"]) == ("Mali-G52", passed["path"])
