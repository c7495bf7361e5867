import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from mobile_llm.device import child

PATIENT = 60


def chatter(data):
    print("noise" * 100_000)
    os.write(2, b"noise")
    return data[::-1]


def die_at_second_step():
    child.report("first")
    child.report("second")
    os.write(2, b"driver says goodbye")
    signal.raise_signal(signal.SIGSEGV)


def hang_with_a_helper():
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
    child.report([os.getpid(), helper.pid])
    time.sleep(300)


def plod(steps):
    for step in range(steps):
        child.report(step)
        time.sleep(0.25)
    return "done"


def wait_until_gone(pid):
    for _ in range(1000):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z"):
                return
        except OSError:
            return
        time.sleep(0.01)
    pytest.fail(f"process {pid} lives on")


def test_large_values_cross_and_output_does_not(capfd):
    data = bytes(range(256)) * 20_000
    assert child.run(chatter, data, limit=PATIENT) == data[::-1]
    assert capfd.readouterr() == ("", "")


def test_a_crash_names_its_signal_and_the_last_step():
    with pytest.raises(child.ChildCrashed, match="SIGSEGV") as caught:
        child.run(die_at_second_step, limit=PATIENT)
    assert (caught.value.last, caught.value.output) == ("second", "driver says goodbye")


def test_an_exit_is_a_crash():
    with pytest.raises(child.ChildCrashed, match="exit status 3"):
        child.run(os._exit, 3, limit=PATIENT)


def test_an_exception_comes_with_its_traceback():
    with pytest.raises(child.ChildRaised, match="ValueError: invalid literal") as caught:
        child.run(int, "x", limit=PATIENT)
    assert "Traceback" in caught.value.output and caught.value.kind is ValueError


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP, signal.SIGTERM, signal.SIGINT])
def test_a_kill_is_an_interruption(number):
    with pytest.raises(child.ChildInterrupted, match=number.name):
        child.run(signal.raise_signal, number, limit=PATIENT)


def test_no_room_on_the_disk_is_needed(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/full")
    assert child.run(int, "7", limit=PATIENT) == 7


@pytest.mark.parametrize(
    "frozen", ["parent child", *(pytest.param(one, marks=pytest.mark.slow) for one in ("parent", "child"))]
)
def test_a_freeze_longer_than_the_limit_is_no_hang(frozen):
    script = """if True:
        from mobile_llm.device import child
        helper = child.Child()
        helper.start(child.shell("echo $$; sleep 0.3; sleep 0.1; echo done"))
        print(int(helper.read_until(b"\\n", 60)), flush=True)
        print(helper.read_until(b"\\n", 1.5).decode(), end="")"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pids = {"parent": parent.pid, "child": int(parent.stdout.readline())}
        for number in (signal.SIGSTOP, signal.SIGCONT):
            time.sleep(0.05 if number == signal.SIGSTOP else 1.7)
            for name in frozen.split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pids[name], number)
        assert parent.stdout.read() == b"done\n"


def test_a_background_child_has_a_low_priority_in_our_session():
    assert child.run(os.nice, 0, limit=PATIENT, niceness=3) == min(19, os.nice(0) + 3)
    assert child.run(os.getsid, 0, limit=PATIENT, niceness=3) == os.getsid(0)


def test_silence_is_a_hang():
    with pytest.raises(child.ChildHung):
        child.run(time.sleep, 300, limit=0.3)


def test_reports_restart_the_clock():
    steps = []
    assert child.run(plod, 16, limit=3.5, on_report=steps.append) == "done"
    assert steps == list(range(16))


def test_an_interrupt_ends_the_child_and_what_it_started():
    pids = []

    def interrupt(message):
        pids.extend(message)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        child.run(hang_with_a_helper, limit=PATIENT, on_report=interrupt)
    assert len(pids) == 2
    for pid in pids:
        wait_until_gone(pid)


def test_an_unguarded_script_runs_once_and_its_child_dies_with_it(tmp_path):
    (tmp_path / "work.py").write_text(
        "import os, time\nfrom mobile_llm.device import child\ndef hang(): child.report(os.getpid()); time.sleep(300)"
    )
    (tmp_path / "script.py").write_text(
        "import os, work\nfrom mobile_llm.device import child\nopen('runs', 'a').write('x')\n"
        "child.run(work.hang, limit=60, on_report=lambda pid: (print(pid, flush=True), os.kill(os.getpid(), 9)))"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    wait_until_gone(int(done.stdout))
    assert (tmp_path / "runs").read_text() == "x"
