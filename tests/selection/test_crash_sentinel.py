"""A reboot bans the GPU for a while. No other end of the process does."""

import json
import signal
import subprocess
import sys
import time

import pytest
from support.mock_phone import ADRENO, IdleRunner, later, phone_fixture
from support.stand_in_sensors import eventually

from mobile_llm import disk_cache
from mobile_llm.cli.main import execute
from mobile_llm.models.shapes import RandomFile
from mobile_llm.selection import crash_sentinel
from mobile_llm.selection.targets import Target, group_targets

ARMED = """
from mobile_llm.device.profile import Profile
from mobile_llm.selection import crash_sentinel, targets
with crash_sentinel.armed(targets.Target(None, Profile())):
    input("armed")
"""


phone = pytest.fixture(phone_fixture)


def leave_sentinel(monkeypatch, boot_after=None):
    """As the end of all Termux does, or a reboot."""
    with crash_sentinel.armed(group_targets(ADRENO, None)[0]):
        (key,) = disk_cache.results().keys("sentinel-*")
        sentinel = disk_cache.load(key)
    disk_cache.save(key, sentinel | {"process": 1 << 30})
    if boot_after:
        boot = time.time() + boot_after
        monkeypatch.setattr(crash_sentinel, "boot_time", lambda: boot)
        later(monkeypatch, boot_after + 60)


def test_a_reboot_bans_the_gpu_until_tune(phone, monkeypatch, tmp_path, capsys):
    leave_sentinel(monkeypatch, boot_after=40)
    for _ in range(2):
        assert phone.open().info.backend == "native" and not any(target.on_gpu for target in phone.checked)
        assert "restarted" in phone.notices[0]
    RandomFile("360M", layers=1, vocabulary=300).write(tmp_path / "small.gguf")
    assert execute(["tune", str(tmp_path / "small.gguf"), "--json"]) == 0
    assert "Adreno 740" in json.loads(capsys.readouterr().out)["choice"]["path"]
    assert phone.open().info.gpu


def test_a_ban_ends_after_a_week_and_the_next_after_four(phone, monkeypatch):
    for weeks in (1, 4):
        leave_sentinel(monkeypatch, boot_after=40)
        banned = []
        for days in (0, 7 * weeks - 1, 2):
            later(monkeypatch, days * disk_cache.DAY)
            banned.append(crash_sentinel.rebooted(ADRENO))
        assert banned == [True, True, False]


def test_the_end_of_all_termux_is_no_reboot(phone, monkeypatch):
    leave_sentinel(monkeypatch)
    assert not crash_sentinel.rebooted(ADRENO) and not disk_cache.results().keys("sentinel-*")
    leave_sentinel(monkeypatch, boot_after=disk_cache.DAY)
    assert not crash_sentinel.rebooted(ADRENO)
    leave_sentinel(monkeypatch, boot_after=disk_cache.DAY)  # a frozen phone may be restarted only hours later
    assert crash_sentinel.rebooted(ADRENO)


def test_another_processs_sentinel_is_left_in_place(phone):
    with crash_sentinel.armed(Target(None, ADRENO)):
        assert not crash_sentinel.rebooted(ADRENO) and disk_cache.results().keys("sentinel-*")


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_no_sentinel(monkeypatch, tmp_path, number):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", ARMED], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(5) == b"armed" and disk_cache.results().keys("sentinel-*")
        process.send_signal(number)
        assert eventually(lambda: not disk_cache.results().keys("sentinel-*"))


def test_ctrl_c_leaves_no_sentinel(phone, monkeypatch):
    def interrupt(*_):
        assert disk_cache.results().keys("sentinel-*")
        raise KeyboardInterrupt

    monkeypatch.setattr(IdleRunner, "allocate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        phone.open(device="gpu")
    assert not disk_cache.results().keys("sentinel-*")
