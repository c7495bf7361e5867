"""Real processes that are frozen, killed, forked or out of disk, on this machine's CPU."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support.programs import need
from support.stand_in_sensors import Termux, eventually
from support.tiny_models import write_model

from mobile_llm import LLM, MobileLLMError
from mobile_llm.device import affinity, cpu

REFUSED = 3
# The children stop in their work until the test lets them go, so that a signal cannot come too late.
SITE = """
import os, pathlib, time
from mobile_llm.device import child, driver
from mobile_llm.selection.selftest import self_check, verdicts
driver.PROBE_SECONDS = verdicts.PROGRAM_SECONDS = float(os.environ["LIMIT"])
def held(module, name):
    real, gate = getattr(module, name), pathlib.Path(os.environ["GATE"])
    def function(*arguments):
        if not gate.exists():
            child.report(("Held", 0, 0))
            gate.write_text(str(os.getpid()))
            while gate.read_text():
                time.sleep(0.01)
            child.report(("Let go", 0, 0))
        return real(*arguments)
    function.__module__, function.__qualname__ = module.__name__, name
    setattr(module, name, function)
held(*{"probe": (driver, "_probe"), "check": (self_check, "examine")}[os.environ["HOLD"]])
"""
START = """
import json, sys
from mobile_llm import LLM
from mobile_llm.device import driver
notices = []
with LLM(sys.argv[1], device="cpu", notify=notices.append) as llm:
    print(json.dumps([llm.executable.config.dot, notices, len(driver.find_devices())]))
"""


@pytest.fixture
def model(tmp_path):
    need("clang")
    return write_model(tmp_path / "model.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("during", ["probe", "check"])
@pytest.mark.parametrize("interruption", ["freeze", "kill"])
def test_an_interrupted_start_ends_as_an_undisturbed_one(model, tmp_path, during, interruption):
    expected = subprocess.run([sys.executable, "-c", START, model], capture_output=True, text=True)
    if expected.returncode:
        pytest.skip("needs an OpenCL device")
    (tmp_path / "sitecustomize.py").write_text(SITE)
    gate, limit = tmp_path / "gate", 10
    env = {"PYTHONPATH": f"{tmp_path}:{os.getcwd()}", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    env |= {"GATE": str(gate), "HOLD": during, "LIMIT": str(limit)}
    with subprocess.Popen([sys.executable, "-c", START, model], env=os.environ | env, stdout=subprocess.PIPE) as start:
        assert eventually(lambda: gate.exists() and gate.read_text(), 60)
        worker = psutil.Process(int(gate.read_text()))
        if interruption == "kill":
            worker.kill()
        else:
            start.send_signal(signal.SIGSTOP), worker.suspend()
            time.sleep(limit + 1)
            start.send_signal(signal.SIGCONT), worker.resume()
            time.sleep(0.5)
            gate.write_text("")
        assert json.loads(start.stdout.read()) == json.loads(expected.stdout)


@pytest.mark.slow
def test_a_freeze_inside_a_step_is_not_work_to_rest_for(model, tmp_path, monkeypatch):
    Termux(tmp_path, monkeypatch).reports(temperature=43)
    script = """if True:
        import os, signal, sys
        from mobile_llm import LLM
        with LLM(sys.argv[1], device="numpy") as llm:
            run, pace, seconds = llm.executable.run, llm.governor.pace, []
            llm.executable.run = lambda *a: (len(seconds) == 2 and os.kill(os.getpid(), signal.SIGSTOP)) or run(*a)
            llm.governor.pace = lambda *call: seconds.append(call[1]) or pace(*call)
            llm.generate("Once", max_tokens=8, ignore_eos=True).read()
            print(max(seconds), llm.governor.rested_seconds)"""
    with subprocess.Popen([sys.executable, "-c", script, model], stdout=subprocess.PIPE) as reply:
        assert eventually(lambda: psutil.Process(reply.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(8)
        reply.send_signal(signal.SIGCONT)
        longest_step, rested = map(float, reply.stdout.read().split())
    assert longest_step < 2 and rested == 0


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 3000, 60_000])
def test_a_first_run_on_a_full_disk_answers_and_is_no_verdict(model, tmp_path, room):
    """A limit on the size of files stands in for the disk."""
    run = f"""if True:
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
        from mobile_llm.cli.main import main
        main()"""
    arguments = ["run", model, "Once", "--raw", "-n", "3", "--json"]
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, "-c", run, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout)["finish_reason"] and "Errno" not in done.stderr
    again = subprocess.run([sys.executable, "-m", "mobile_llm", *arguments], env=env, capture_output=True, text=True)
    assert (again.returncode, again.stderr) == (0, "")


def test_a_model_opened_on_one_core_takes_the_cores_that_come(model, monkeypatch):
    cores = [cpu.Core(0, 0)]
    monkeypatch.setattr(cpu, "usable_cores", lambda: cores)
    monkeypatch.setattr(affinity, "LOOK_SECONDS", 0)
    with LLM(model, device="cpu") as llm:
        texts, threads = set(), []
        for count in (1, 3, 2):
            cores[:] = [cpu.Core(number, 0) for number in range(count)]
            llm.reset()
            texts.add(llm.generate("Once", max_tokens=6, temperature=0, ignore_eos=True).read())
            threads.append(llm.executable.runner.threads)
    assert (threads, len(texts)) == ([1, 3, 2], 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("kernels", "status"), [("cpu", 0), pytest.param("generic", REFUSED, marks=pytest.mark.slow)])
def test_a_child_forked_in_mid_reply_finishes_it_or_is_refused_a_forced_driver(model, kernels, status):
    with LLM(model, device="cpu", kernels=kernels, notify=lambda _: None) as llm:
        options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
        expected = [piece.token for piece in llm.generate("Once", **options)]
        pieces = iter(llm.generate("Once", **options))
        first = next(pieces).token  # the next batch is under way
        if not (pid := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
            ending = 2
            try:
                with llm:
                    ending = [first, *(piece.token for piece in pieces)] != expected
            except MobileLLMError:
                ending = REFUSED
            finally:
                os._exit(ending)
        assert [first, *(piece.token for piece in pieces)] == expected
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status
