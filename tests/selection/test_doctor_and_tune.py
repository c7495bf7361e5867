"""The two commands, and real timings, on this machine's CPU."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.mock_phone import ADRENO, MockPhone
from support.programs import need
from support.tiny_models import write_model

from mobile_llm import disk_cache, models
from mobile_llm.apps import diagnosis
from mobile_llm.cli.main import execute
from mobile_llm.device import driver
from mobile_llm.device.affinity import Placement
from mobile_llm.device.routes import Route
from mobile_llm.models.shapes import RandomFile
from mobile_llm.power import sensors
from mobile_llm.selection import budget
from mobile_llm.selection.autotune import timing
from mobile_llm.selection.effort import Effort
from mobile_llm.selection.selftest.verdicts import Outcome, Verdict
from mobile_llm.selection.targets import cpu_targets

WARM_START = """
import subprocess, sys
from mobile_llm import LLM

if sys.argv[2] == "warm":
    subprocess.Popen = None
with LLM(sys.argv[1], power="fast") as llm:
    print(llm.info.backend, "pyopencl" in sys.modules)
"""


@pytest.fixture
def model(tmp_path):
    need("clang")
    return str(write_model(tmp_path / "model.gguf"))


def test_doctor_reports_each_kernel_and_nothing_personal(model, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "200")
    lost = driver.Attempt(
        Route("file", f"{Path.home()}/lib/libOpenCL.so"), driver.NOTHING, "libfoo.so not found", driver.Failure.REFUSED
    )
    monkeypatch.setattr(driver, "survey", lambda progress: [lost])
    monkeypatch.setattr(diagnosis, "memory_speeds", lambda _: [{"place": "the CPU", "read": 12.34e9}])
    assert execute(["doctor", model, "--device", "cpu"]) == 0
    text = capsys.readouterr().out
    for part in ("file ~/lib/libOpenCL.so: libfoo.so not found", "ok     matvec_F16", "12.3 GB/s"):
        assert part in text
    assert lost.next_step in " ".join(text.split())
    assert execute(["doctor", model, "--device", "cpu", "--json"]) == 0
    raw = capsys.readouterr().out
    assert json.loads(raw)["checks"][0]["outcome"] == "passed"
    assert f"{Path.home()}/" not in text + raw and model not in text + raw


@pytest.mark.slow
def test_the_report_is_a_benchmark_row_and_the_check_with_nothing_personal(model, monkeypatch, capsys):
    monkeypatch.setattr(driver, "survey", lambda progress: [])
    monkeypatch.setattr(diagnosis, "memory_speeds", lambda _: [])
    assert execute(["doctor", model, "--device", "cpu", "--report"]) == 0
    table, _, check = capsys.readouterr().out.partition("\n\n")
    names, _, values = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    row = dict(zip(names, values, strict=True))
    assert row["Device"].startswith("CPU") and float(row["Prefill"]) > 0 and float(row["Decode"]) > 0
    assert "Verdict: The CPU works." in check and all(line.startswith("    ") for line in check.splitlines() if line)
    assert f"{Path.home()}/" not in table + check and str(Path(model).parent) not in table + check


def test_tune_says_when_it_could_keep_nothing(model, monkeypatch, capsys):
    monkeypatch.setattr(disk_cache, "_folder", lambda: Path(model, "findings"))
    assert execute(["tune", model]) == 1
    assert "XDG_CACHE_HOME" in capsys.readouterr().err


def test_a_warm_start_on_the_cpu_starts_no_child_and_loads_no_opencl(model):
    def start(kind):
        return subprocess.run([sys.executable, "-c", WARM_START, model, kind], capture_output=True, text=True).stdout

    if start("first").startswith("opencl"):
        pytest.skip("this machine has a GPU")
    assert start("warm") == "native False\n"


def test_the_sample_is_a_true_share_of_the_model():
    graph = models.load(RandomFile("3B", "Q4_K_M", vocabulary=30000)).graph
    sample, share = timing.sample(graph)
    nbytes = budget.bytes_of(sample.matrices)
    assert nbytes == pytest.approx(share * budget.bytes_of(graph.matrices), rel=0.01)
    assert timing.SAMPLE_BYTES <= nbytes < 1.5 * timing.SAMPLE_BYTES


def test_a_race_times_each_rival_beside_the_holder():
    need("clang")
    holder, graph = cpu_targets()[0], models.load(RandomFile("360M", layers=1, vocabulary=300)).graph
    sample, rival = timing.Sample(graph, "f16"), replace(holder, placement=Placement(1))
    assert sample.build_key(holder) == sample.build_key(rival) != sample.build_key(cpu_targets()[-1])
    sample.build(holder, Effort())
    own, other = sample.race([holder, rival], Effort())
    assert min(*own, *other) > 0


@pytest.mark.parametrize(
    ("outcome", "verdict", "step"),
    [(Outcome.PASSED, "The GPU works.", "None is needed."), (Outcome.WRONG, "the GPU is not used", "system update")],
)
def test_doctors_first_screen_has_the_verdict_and_the_next_step(monkeypatch, tmp_path, capsys, outcome, verdict, step):
    phone = MockPhone(monkeypatch, tmp_path / "findings")
    phone.profiles = [replace(ADRENO, driver="Compiler E031.41.03.62")]  # one with known faults
    phone.verdict = lambda target: Verdict(outcome if target.on_gpu else Outcome.PASSED, "gave what it gave")
    monkeypatch.setattr(driver, "survey", lambda progress: [])
    monkeypatch.setattr(diagnosis, "memory_speeds", lambda _: [])
    monkeypatch.setattr(sensors, "sensor_report", list)
    texts = []
    for columns in ("40", "1000"):
        monkeypatch.setenv("COLUMNS", columns)
        assert execute(["doctor"]) == 0
        texts.append(capsys.readouterr().out)
    screen = texts[0].partition("\n\n")[0]
    assert screen.startswith("Verdict:") and screen.count("\n") < 16 and "fault" not in texts[0]
    assert verdict in " ".join(screen.split()) and step in " ".join(screen.split()).partition("Next step:")[2]
    assert max(map(len, texts[0].splitlines())) <= 40
    narrow, wide = ([word for word in text.split() if word.isalpha()] for text in texts)
    assert narrow == wide
