import os

import pytest

from mobile_llm.device import cpu, ram


@pytest.fixture
def features_of(tmp_path, monkeypatch):
    def features_of(text):
        (tmp_path / "cpuinfo").write_text(text)
        monkeypatch.setattr(cpu, "CPUINFO", tmp_path / "cpuinfo")
        return cpu.features.__wrapped__()

    return features_of


def test_a_feature_counts_only_if_every_core_has_it(features_of):
    little, big = "Features\t: fp asimd asimdhp asimddp\n", "Features\t: fp asimd asimdhp asimddp i8mm\n"
    assert features_of(f"processor\t: 0\n{little}\nprocessor\t: 1\n{big}") == {"neon", "fp16", "dotprod"}
    assert "i8mm" in features_of(big * 2)


def test_x86_features(features_of):
    text = "flags\t\t: fpu avx2 fma f16c avx_vnni\nvmx flags\t: vnmi ept\n"
    assert features_of(text) == {"avx2", "fma", "f16c", "avx_vnni"}


def test_cores_are_those_of_the_affinity_mask_fastest_first(tmp_path, monkeypatch):
    for number, khz in {0: 1800000, 1: 1800000, 4: 2400000, 7: 3200000}.items():
        (tmp_path / f"cpu{number}/cpufreq").mkdir(parents=True)
        (tmp_path / f"cpu{number}/cpufreq/cpuinfo_max_freq").write_text(f"{khz}\n")
    monkeypatch.setattr(cpu, "CORES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 4, 5}, raising=False)
    assert cpu.usable_cores() == [(4, 2400000), (0, 1800000), (1, 1800000), (5, 0)]


def test_idle_big_cores_that_the_system_call_hides_are_usable(tmp_path, monkeypatch):
    (tmp_path / "online").write_text("0-5,7\n")
    (tmp_path / "status").write_text("Cpus_allowed:\tfffd\nCpus_allowed_list:\t0,2-15\n")
    monkeypatch.setattr(cpu, "CORES", tmp_path)
    monkeypatch.setattr(cpu, "STATUS", tmp_path / "status")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2, 3}, raising=False)
    assert [core.number for core in cpu.usable_cores()] == [0, 2, 3, 4, 5, 7]


@pytest.mark.parametrize(
    ("android", "available", "held", "obtainable"),
    [(True, 1000, 100, 3100), (True, 5000, 100, 5000), (True, 1000, 2500, 1000), (False, 1000, 100, 1000)],
)
def test_android_frees_memory_for_the_app_on_the_screen(tmp_path, monkeypatch, android, available, held, obtainable):
    (tmp_path / "meminfo").write_text(f"MemTotal:  8000 kB\nMemAvailable:  {available} kB\n")
    (tmp_path / "status").write_text(f"RssAnon:\t {held} kB\n")
    monkeypatch.setattr(ram, "MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(ram, "STATUS", tmp_path / "status")
    monkeypatch.setattr(ram, "on_android", lambda: android)
    assert ram.obtainable_bytes() == obtainable * 1024


def test_memory_that_can_be_reclaimed_is_available(tmp_path, monkeypatch):
    (tmp_path / "meminfo").write_text("MemTotal:  5557740 kB\nMemFree:  90000 kB\nMemAvailable:  2500000 kB\n")
    monkeypatch.setattr(ram, "MEMINFO", tmp_path / "meminfo")
    assert (ram.available_bytes(), ram.total_bytes()) == (2500000 * 1024, 5557740 * 1024)


def test_psutil_answers_where_there_is_no_proc(tmp_path, monkeypatch):
    pytest.importorskip("psutil")
    total = ram.total_bytes()
    monkeypatch.setattr(ram, "MEMINFO", tmp_path / "absent")
    assert ram.total_bytes() == total > ram.available_bytes() > 0
