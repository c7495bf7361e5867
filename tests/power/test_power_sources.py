import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from support.programs import need
from support.stand_in_sensors import Termux, battery_json, eventually

from mobile_llm.device.child import ChildFailed
from mobile_llm.power.athermal import HELPER, AThermal
from mobile_llm.power.battery import LaptopBattery, TermuxBattery, parse_status
from mobile_llm.power.readings import Readings, SensorError
from mobile_llm.power.wake_lock import wake_lock
from mobile_llm.power.zones import ThermalZones


@pytest.fixture
def termux(tmp_path, monkeypatch):
    return Termux(tmp_path, monkeypatch)


OLD = {"health": "GOOD", "percentage": 57, "plugged": "UNPLUGGED", "status": "DISCHARGING", "current": -250000}
NEW = OLD | {"present": True, "voltage": 4000, "level": 57, "scale": 100}


@pytest.mark.parametrize(
    ("status", "watts"),
    [
        (OLD | {"temperature": 31.5}, None),  # up to 0.50, with no voltage
        (NEW | {"temperature": "31.5", "energy": None, "cycle": None}, 1.0),  # 0.51
        (NEW | {"temperature": "31,5", "percentage": None}, 1.0),
        (NEW | {"temperature": "٣١٫٥"}, 1.0),
        (NEW | {"temperature": 31.5}, 1.0),  # 0.52
        ({"plugged": "UNPLUGGED", "temperature": 31.5, "level": 114, "scale": 200}, None),  # 0.53 omits unknowns
    ],
)
def test_each_version_of_termux_api(status, watts):
    assert parse_status(json.dumps(status).encode()) == Readings(31.5, battery_percent=57, plugged=False, watts=watts)


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({"temperature": -214748364.8}, "battery_temp", None),
        ({"temperature": 315}, "battery_temp", None),
        ({"temperature": "NaN"}, "battery_temp", None),
        ({"temperature": "warm"}, "battery_temp", None),
        ({"temperature": True}, "battery_temp", None),
        ({"temperature": 10**400}, "battery_temp", None),
        ({"percentage": -2147483648}, "battery_percent", None),
        ({"percentage": None, "level": -1, "scale": -1}, "battery_percent", None),
        ({"percentage": 0, "level": 64, "scale": 100}, "battery_percent", 64),
        ({"percentage": 0, "present": False}, "battery_percent", None),
        ({"current": 1500000}, "watts", 6.0),
        ({"current": -1500}, "watts", 6.0),
        ({"current": -2147483648}, "watts", None),
        ({"voltage": -1000}, "watts", None),
        ({"plugged": "PLUGGED_AC"}, "watts", None),
        ({"plugged": "PLUGGED_USB", "status": "NOT_CHARGING"}, "plugged", True),
        ({"plugged": "PLUGGED_8"}, "plugged", True),
        ({"plugged": "PLUGGED_-1", "status": "UNKNOWN"}, "plugged", None),
        ({"plugged": [], "status": "CHARGING"}, "plugged", True),
        ({"status": "FULL"}, "plugged", False),
    ],
)
def test_odd_battery_values(changes, field, value):
    assert getattr(parse_status(battery_json(**changes).encode()), field) == value


def test_the_command_is_read(termux):
    termux.reports(temperature=41.2)
    assert TermuxBattery().read() == Readings(41.2, battery_percent=80, plugged=False, watts=2.0)
    assert eventually(lambda: not termux.processes())


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("exit 1", "printed nothing"),
        ("echo '{\"temperature\": 4'", "no JSON"),
        ("echo '[1]'", "no JSON"),
        (r"printf '\377\376\001'", "no JSON"),
        ("yes '[' | head -n 20000", "no JSON"),
        ("yes", "without end"),
        ("trap '' TERM; sleep 300; exit", "no answer in 0.5 s"),
        ("sleep 300 & exit", "no answer in 0.5 s"),
    ],
)
def test_a_broken_command_is_named_and_leaves_no_process(termux, script, problem):
    termux.runs(script)
    with pytest.raises((SensorError, ChildFailed), match=problem):
        TermuxBattery(timeout=0.5 if "sleep" in script else 20).read()
    assert eventually(lambda: not termux.processes())


@pytest.mark.parametrize("killed", [False, True])
def test_a_hung_command_ends_with_its_parent(termux, killed):
    termux.hangs()
    script = "from mobile_llm.power.sensors import Sensors; s = Sensors(); s.latest(); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        assert eventually(lambda: "sleep" in termux.processes())
        parent.kill() if killed else parent.communicate(b"\n")
    assert eventually(lambda: not termux.processes())


def zones(root, *pairs):
    for number, (name, value) in enumerate(pairs):
        folder = root / f"thermal_zone{number}"
        folder.mkdir()
        (folder / "type").write_text(f"{name}\n")
        (folder / "temp").mkdir() if value is None else (folder / "temp").write_text(f"{value}\n")  # None: unreadable
    return ThermalZones(str(root))


@pytest.mark.parametrize("raw", [38000, 380, 38])
def test_zone_units(tmp_path, raw):
    assert zones(tmp_path, ("battery", raw)).read() == Readings(battery_temp=38)


@pytest.mark.parametrize(
    ("field", "names"),
    [
        ("battery_temp", "battery bms mtktsbattery"),
        ("skin_temp", "quiet_therm quiet-therm-usr case_therm skin-msm-therm VIRTUAL-SKIN"),
        ("chip_temp", "cpu-0-0-usr cpuss-2 gpuss-0 gpu0-usr gpu mtktscpu tsens_tz_sensor12 BIG G3D x86_pkg_temp"),
    ],
)
def test_zone_names(tmp_path, field, names):
    for name in names.split():
        (tmp_path / name).mkdir()
        assert zones(tmp_path / name, (name, 41500)).read() == Readings(**{field: 41.5}), name


def test_zones_that_are_no_temperature_or_are_off_are_passed_over(tmp_path):
    others = [(name, 77) for name in ("soc", "socd", "pm8550b-bcl-lvl0", "pm8150b-ibat-lvl0", "vbat", "cpu-0-0-lowf")]
    off = [("bms", -273000), ("bms", -40000), ("bms", 0), ("bms", None), ("bms", "?"), ("skin", 125000)]
    source = zones(tmp_path, *others, *off, ("battery", 33100), ("cpu-1-0", 61000), ("cpu-1-1", 88000))
    assert source.read() == Readings(battery_temp=33.1, chip_temp=88)


def test_laptop_battery(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "sensors_battery", lambda: SimpleNamespace(percent=42.5, power_plugged=False))
    (tmp_path / "BAT0").mkdir()
    assert LaptopBattery(str(tmp_path)).present()
    assert LaptopBattery().read() == Readings(battery_percent=42.5, plugged=False)


def libandroid(folder, status="2", headroom="0.75f", manager="&service"):
    """The NDK's signatures. The manager's address needs all 64 bits, and is checked."""
    compiler = need("clang")
    source = f"""
        #include <math.h>
        #include <stdlib.h>
        #include <unistd.h>
        static int service, calls;
        void *AThermal_acquireManager(void) {{ return {manager}; }}
        int AThermal_getCurrentThermalStatus(void *m) {{ if (m != &service) abort(); return {status}; }}
    """
    if headroom:
        source += (
            f"float AThermal_getThermalHeadroom(void *m, int s) {{ return m == &service && !s ? {headroom} : 9; }}"
        )
    path = folder / "libandroid.so"
    subprocess.run([compiler, "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True)
    return str(path)


@pytest.mark.parametrize(
    ("library", "expected"),
    [
        ({}, Readings(thermal_status=2, headroom=0.75)),
        ({"headroom": None}, Readings(thermal_status=2)),  # Android 11
        ({"status": "-1", "headroom": "NAN"}, Readings()),
        ({"status": "0", "headroom": "1.5f"}, Readings(thermal_status=0)),
        ({"status": "4", "headroom": "1.5f"}, Readings(thermal_status=4, headroom=1.5)),
        ({"status": 'getenv("LD_LIBRARY_PATH") ? 1 : (abort(), 0)'}, Readings(thermal_status=1, headroom=0.75)),
    ],
)
def test_athermal(tmp_path, termux, monkeypatch, library, expected):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    source = AThermal(libandroid(tmp_path, **library))
    assert source.read() == expected
    source.close()
    assert not termux.processes()


def test_one_athermal_helper_serves_many_reads_and_is_replaced_when_it_ends(tmp_path):
    source = AThermal(libandroid(tmp_path, status="calls++"))
    assert [source.read().thermal_status for _ in range(3)] == [0, 1, 2]
    source.child.process.kill()
    source.child.process.wait()
    assert source.read().thermal_status == 0
    source.close()


@pytest.mark.parametrize(
    ("library", "problem"),
    [
        ({"manager": "0"}, "thermal service"),
        ({"status": "(abort(), 0)"}, "no answer"),
        ({"status": "pause()"}, "no answer"),
    ],
)
def test_athermal_faults_stay_in_the_helper(tmp_path, termux, library, problem):
    with pytest.raises((SensorError, ChildFailed), match=problem):
        AThermal(libandroid(tmp_path, **library), timeout=0.5 if "pause()" in library.values() else 20).read()
    assert not termux.processes()


def test_the_athermal_helper_ends_itself_inside_a_hung_call(tmp_path):
    command = [sys.executable, HELPER, libandroid(tmp_path, status="pause()"), "0.2"]
    assert subprocess.run(command, input=b"\n", timeout=20).returncode == -signal.SIGALRM


@pytest.fixture
def lock_commands(termux):
    termux.command("termux-wake-lock", "")
    termux.command("termux-wake-unlock", "")
    return termux


def test_the_wake_lock_is_held_only_when_asked_for(lock_commands):
    with wake_lock(False, pytest.fail):
        assert lock_commands.calls() == []
    with pytest.raises(KeyboardInterrupt), wake_lock(True, pytest.fail):
        assert lock_commands.calls() == ["termux-wake-lock"]
        raise KeyboardInterrupt
    assert lock_commands.calls() == ["termux-wake-lock", "termux-wake-unlock"]
    assert not lock_commands.processes()


def test_the_wake_lock_is_released_after_a_kill(lock_commands):
    script = "from mobile_llm.power.wake_lock import *\nwith wake_lock(True, print): input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        assert eventually(lock_commands.calls)
        parent.kill()
    assert eventually(lambda: not lock_commands.processes())
    assert lock_commands.calls() == ["termux-wake-lock", "termux-wake-unlock"]


@pytest.mark.parametrize("replaced", [False, True])
def test_the_wake_lock_is_released_though_its_shell_was_killed(lock_commands, monkeypatch, tmp_path, replaced):
    monkeypatch.setattr("mobile_llm.power.wake_lock.LOOK_SECONDS", 0.01 if replaced else 60)
    lock_commands.command("termux-wake-lock", f"echo $PPID >{tmp_path}/holder")
    with wake_lock(True, pytest.fail):
        os.kill(int((tmp_path / "holder").read_text()), signal.SIGKILL)
        assert eventually(lambda: len(lock_commands.calls()) == 1 + replaced)
    assert lock_commands.calls() == [*["termux-wake-lock"] * (1 + replaced), "termux-wake-unlock"]


def test_a_wake_lock_that_fails_is_reported_and_not_released(lock_commands):
    lock_commands.command("termux-wake-lock", "exit 1")
    notices = []
    with wake_lock(True, notices.append):
        assert "may sleep" in notices[0]
    assert lock_commands.calls() == ["termux-wake-lock"]
