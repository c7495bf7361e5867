import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from mobile_llm.disk_cache import Cache


def test_parts_come_back_end_to_end(tmp_path):
    cache, array = Cache(tmp_path, 1 << 20), np.arange(1000, dtype=np.int32)
    assert cache.read("key") is None and cache.write("key", [b"head", array.data])
    assert cache.read("key") == b"head" + array.tobytes()
    cache.forget("k*")
    assert cache.read("key") is None


@pytest.mark.parametrize("damage", [lambda d: d[:-1], lambda d: b"", lambda d: b"x" + d[1:], lambda d: bytes(4)])
def test_a_damaged_entry_is_absent(tmp_path, damage):
    cache = Cache(tmp_path, 1 << 20)
    cache.write("key", [b"value"])
    (tmp_path / "key").write_bytes(damage((tmp_path / "key").read_bytes()))
    assert cache.read("key") is None


def test_the_entry_used_longest_ago_goes_first_and_so_do_abandoned_drafts(tmp_path):
    cache = Cache(tmp_path, 35_000)
    for key in "abc":
        cache.write(key, [bytes(10_000)])
    (tmp_path / ".old.tmp").touch()
    for age, name in enumerate([*"abc", ".old.tmp"]):
        os.utime(tmp_path / name, (age, age))
    (tmp_path / ".new.tmp").touch()
    assert cache.read("a") and cache.write("d", [bytes(10_000)]) and not cache.write("e", [bytes(40_000)])
    assert sorted(os.listdir(tmp_path)) == [".new.tmp", "a", "c", "d"]


def test_the_spare_part_of_the_disk_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
    cache = Cache(tmp_path, 1 << 20, spare=4000)
    assert [cache.write("key", [bytes(size)]) for size in (2000, 500)] == [False, True]
