"""The order of paths, what is remembered, and what the user is told, on a mock phone."""

import re
from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType as Type
from support.mock_phone import ADRENO, LARGE, POCL, SMALL, IdleRunner, later, phone_fixture
from support.one_sequence import OneSequence

from mobile_llm import MobileLLMError, disk_cache
from mobile_llm.cli.main import execute
from mobile_llm.compiler import ops
from mobile_llm.device import affinity, cpu
from mobile_llm.errors import DeviceError
from mobile_llm.kernels import families
from mobile_llm.models.shapes import RandomFile
from mobile_llm.runtime.gpu_runner import GroupTooLarge
from mobile_llm.selection import budget, last_choice
from mobile_llm.selection.autotune.timing import Speed
from mobile_llm.selection.selftest.verdicts import Outcome, Verdict
from mobile_llm.selection.targets import Target, group_targets

PASSED = Verdict(Outcome.PASSED)
WRONG_DOT = Verdict(Outcome.WRONG, "gave wrong results in matvec_Q4_0", {"norm": 0.0, "matvec_Q4_0": 50.0})
HUNG = Verdict(Outcome.HUNG, "hung (no answer in 45 s) while being built")


phone = pytest.fixture(phone_fixture)


def test_a_sound_gpu_is_taken_without_a_word_and_checked_once(phone):
    info = phone.open().info
    assert (info.backend, info.vendor, info.gpu, info.kernels) == ("opencl", "adreno", "Adreno 740", "adreno")
    assert ([path.on_gpu for path in phone.checked], phone.raced, phone.notices) == ([False, True], [], [])
    assert phone.open().info == info and not phone.checked
    assert phone.open(context=100).info == info and not phone.checked
    phone.profiles = [replace(ADRENO, driver="Compiler E031.45.02.01")]
    assert phone.open().info == info and len(phone.checked) == 1


def test_configs_fall_through_in_order(phone):
    phone.verdict = lambda path: WRONG_DOT if path.on_gpu else PASSED
    backend = phone.open()
    assert phone.checked[1:] == [
        target for family in ("adreno", "generic", "baseline") for target in group_targets(ADRENO, family)
    ]
    assert (backend.info.backend, backend.info.gpu, backend.info.kernels) == ("native", None, "cpu")
    (notice,) = phone.notices
    assert "Adreno 740 gave wrong results in matvec_Q4_0" in notice and "\n" not in notice
    phone.open()
    assert (phone.notices, phone.checked, phone.looked) == ([notice], [], 0)
    with pytest.raises(MobileLLMError, match=r"No GPU can be used.*wrong results") as refusal:
        phone.open(device="gpu")
    assert not isinstance(refusal.value, DeviceError)


def test_a_hang_costs_its_limit_at_most_three_times_and_is_forgiven_in_time(phone, monkeypatch):
    phone.verdict = lambda path: HUNG if path.on_gpu and path.config.dot != "float" else PASSED
    assert phone.open(device="gpu").config.label == "adreno (float)"
    assert len(phone.checked) == 2
    phone.profiles, phone.verdict = [replace(ADRENO, driver="new")], lambda path: HUNG if path.on_gpu else PASSED
    assert phone.open().info.backend == "native"
    assert [path.config.label for path in phone.checked if path.on_gpu] == [
        "adreno (qcom)",
        "adreno (float)",
        "baseline (float)",
    ]
    later(monkeypatch, 8 * disk_cache.DAY)
    phone.verdict = lambda path: PASSED
    assert phone.open().info.gpu and not phone.notices


def test_a_gpu_lost_once_in_its_check_is_tried_again(phone):
    phone.verdict = lambda path: Verdict(Outcome.MISHAP, "failed") if path.on_gpu else PASSED
    assert phone.open().info.backend == "native"
    phone.verdict = lambda path: PASSED
    assert phone.open().info.gpu and not phone.notices


def test_too_wide_a_group_narrows_the_config(phone, monkeypatch):
    phone.verdict = lambda path: (
        Verdict(Outcome.TOO_WIDE, limit=64) if path.on_gpu and path.config.most_lanes > 64 else PASSED
    )
    assert max(launch.kernel.lanes for launch in phone.open().program.launches) <= 64

    def build(runner, launches, _):
        if max(launch.kernel.lanes for launch in launches) > 16:
            raise GroupTooLarge(16)

    monkeypatch.setattr(IdleRunner, "build", build)
    backend = phone.open()
    assert (backend.config.most_lanes, backend.config, phone.notices) == (16, phone.checked[-1].config, [])


def test_without_opencl(phone):
    phone.profiles = []
    assert phone.open().info.backend == "native"
    assert "no OpenCL driver works" in phone.notices[0]
    with pytest.raises(MobileLLMError, match="Install one"):
        phone.open(device="gpu")
    phone.clang = False
    assert phone.open().info.backend == "numpy"
    assert "NumPy" in phone.notices[0] and "Install clang" in phone.notices[0]


def test_forced_families(phone):
    assert phone.open(kernels="mali").info.kernels == "mali"
    assert phone.open(kernels="cpu").info.backend == "native"
    for device, kernels in (("gpu", "cpu"), ("numpy", "mali"), ("cpu", "mali")):
        with pytest.raises(MobileLLMError, match=f"The {kernels} kernels cannot"):
            phone.open(device=device, kernels=kernels)
    phone.profiles = [POCL]
    for device in ("auto", "cpu"):
        info = phone.open(device=device, kernels="adreno").info
        assert (info.backend, info.gpu, info.kernels, phone.notices) == ("opencl", None, "adreno", [])
    with pytest.raises(MobileLLMError, match="offers no GPU"):
        phone.open(device="gpu", kernels="adreno")


def test_after_a_failure_in_mid_reply(phone):
    cpu = phone.take_over(phone.open())
    assert (cpu.info.backend, cpu.info.reason) == ("native", "the Adreno 740 stopped working")
    assert len(phone.notices) == 1
    cpu.overflowed = True
    numpy = phone.take_over(cpu)
    assert numpy.info.backend == "numpy"
    with pytest.raises(MobileLLMError, match="damaged"):
        phone.take_over(numpy)
    assert phone.open().info.gpu


def test_a_gpu_that_was_asked_for_never_gives_way_to_the_cpu(phone):
    backend, labels = phone.open(device="gpu"), []
    with pytest.raises(MobileLLMError, match="stopped working"):
        phone.take_over(backend)
    with pytest.raises(MobileLLMError, match="not finite, and nothing can take over"):
        for _ in range(10):
            labels.append(backend.config.label)
            backend.overflowed = True
            backend = phone.take_over(backend)
    assert labels == [path.config.label for path in group_targets(ADRENO, None)]


@pytest.mark.parametrize(
    ("gpu", "on_gpu"),
    [
        (Speed(0.002, 0.010), True),
        (Speed(0.008, 0.020), False),
        (Speed(0.001, 0.014), True),
        (Speed(0.001, 0.016), False),
    ],
)
def test_auto_weighs_prefill_and_decode(phone, gpu, on_gpu):
    phone.speed = lambda path: gpu if path.on_gpu else Speed(0.004, 0.012)
    info = phone.open(LARGE).info
    assert bool(info.gpu) == on_gpu and "measured" in info.reason and not phone.notices
    assert phone.open(LARGE).info == info
    assert (phone.raced, phone.checked, bool(phone.looked)) == ([], [], on_gpu)
    last_choice.forget_all()
    assert phone.open(LARGE).info == info and not phone.raced


@pytest.fixture
def two_axes(monkeypatch):
    axes = [[{"polling": True}], [{"flush_every": 3}, {"flush_every": 5}]]

    def alternatives(config, *_):
        return [left for axis in axes if (left := [c for c in axis if replace(config, **c) != config])]

    monkeypatch.setattr(families, "alternatives", alternatives)


def test_only_a_checked_and_clearly_faster_config_wins(phone, two_axes):
    def speed(path):
        decode = {3: 0.005, 5: 0.008}.get(path.config.flush_every, 0.01)
        return Speed(0.001, decode * (0.99 if path.config.polling else 1))

    phone.speed, phone.verdict = speed, lambda path: WRONG_DOT if path.config.flush_every == 3 else PASSED
    for _ in range(2):
        config = phone.open(LARGE, "gpu").config
        assert (config.flush_every, config.polling) == (5, False)
    assert not phone.raced


def test_tune_searches_further_and_later_starts_follow(phone, two_axes, tmp_path, capsys):
    phone.speed = lambda path: Speed(0.001, (0.004 if path.config.dot == "float" else 0.1) if path.on_gpu else 0.02)
    RandomFile("360M", layers=2).write(tmp_path / "large.gguf")
    assert not phone.open(LARGE).info.gpu and not any(path.config.polling for path in phone.raced if path.on_gpu)
    assert execute(["tune", str(tmp_path / "large.gguf")]) == 0
    assert "(float) kernels on the Adreno 740: about 1000 tokens/s in prefill" in capsys.readouterr().out
    assert (phone.open(LARGE).config.dot, phone.raced, phone.checked) == ("float", [], [])


def test_a_lucky_timing_does_not_win(phone, two_axes):
    lucky = iter([0.002])
    phone.speed = lambda path: Speed(0.001, next(lucky, 0.01) if path.config.polling else 0.01)
    assert not phone.open(LARGE, "gpu").config.polling


def test_a_choice_from_noisy_timings_is_made_again(phone, monkeypatch):
    phone.speed = lambda path: Speed(0.001, 0.05 if path.on_gpu else 0.02, spread=2)
    assert not phone.open(LARGE).info.gpu
    phone.speed = lambda path: Speed(0.001, 0.01 if path.on_gpu else 0.02)
    later(monkeypatch, 8 * disk_cache.DAY)
    assert phone.open(LARGE).info.gpu
    later(monkeypatch, 100 * disk_cache.DAY)
    assert phone.open(LARGE).info.gpu and not phone.raced


def threads_of(target):
    return target.placement.resolve(cpu.usable_cores(), affinity.for_workers)[0]


def test_threads_are_tuned_and_follow_the_mask(phone):
    phone.speed = lambda path: Speed(0.004, 0.06 / threads_of(path))
    phone.khz = [1800, 1800]
    assert threads_of(phone.open(LARGE, "cpu").runner.target) == 2
    phone.khz = [3000, 2400, 2400, 2400, 1800, 1800]
    assert threads_of(phone.open(LARGE, "cpu").runner.target) == 6
    phone.khz = [2400, 1800, 1800]
    assert (threads_of(phone.open(LARGE, "cpu").runner.target), phone.raced) == (3, [])


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("pinning_gains", [True, False])
def test_keeping_off_the_little_cores_is_a_tuned_choice(phone, two_axes, device, pinning_gains):
    def mask(target):
        return target.placement.resolve(
            cpu.usable_cores(), affinity.for_gpu_host if target.on_gpu else affinity.for_workers
        )[1]

    phone.speed = lambda path: Speed(0.001, 0.01 if bool(mask(path)) == pinning_gains else 0.02)
    for _ in range(2):
        assert mask(phone.open(LARGE, device).runner.target) == ({0, 1, 2, 3} if pinning_gains else None)


@pytest.mark.parametrize(("seconds", "chunk", "parts"), [(0.0001, 512, 1), (0.0002, 512, 2), (0.0005, 512, 5)])
def test_a_gpu_gets_short_submissions(phone, seconds, chunk, parts):
    phone.speed = lambda path: Speed(seconds, 0.01)
    for _ in range(2):
        backend = OneSequence(phone.open(LARGE, "gpu", context=1024))
        backend.submit([0] * chunk, 1)
        buckets, started = backend.program.buckets, backend.runner.started
        assert (backend.chunk, len(started)) == (chunk, parts)
        assert [launch for part in started for launch in part] == buckets[backend.config.chunk].body + buckets[1].head
        backend.submit([0], 1)
        assert len(started) == parts + 1


@pytest.mark.parametrize(("seconds", "chunk"), [(0.003, 256), (0.1, 32)])
def test_a_slow_gpu_gets_short_chunks(phone, seconds, chunk):
    phone.speed = lambda path: Speed(seconds, 0.01)
    assert phone.open(LARGE, "gpu").chunk == chunk


def test_a_damaged_or_unwritable_cache_is_harmless(phone, tmp_path, monkeypatch):
    info = phone.open(LARGE).info
    for file in (tmp_path / "findings").iterdir():
        file.write_bytes(file.read_bytes().replace(b"0", b"1")[:-1])
    assert phone.open(LARGE).info == info and phone.checked
    (tmp_path / "file").touch()
    monkeypatch.setattr(disk_cache, "_folder", lambda: tmp_path / "file" / "findings")
    assert not phone.open(LARGE).info.gpu and "cache is full or read-only" in phone.notices[0]
    assert phone.open(LARGE, "gpu").info.gpu and len(phone.raced) == 1  # no search that the next start would repeat


@pytest.mark.parametrize("device", ["auto", "gpu", "cpu", "numpy"])
@pytest.mark.parametrize("context", [60_000, 1_000_000_000])
def test_a_refusal_names_the_longest_context_that_fits(phone, monkeypatch, device, context):
    phone.available = budget.HEADROOM + 70_000_000
    with (
        monkeypatch.context() as untouched,
        pytest.raises(MobileLLMError, match=r"70 MB.*\n.*--ignore-memory") as refusal,
    ):
        untouched.setattr(Target, "runner", None)
        phone.open(device=device, context=context)
    assert not phone.checked
    size, unit, fitting = re.search(r"needs ([\d.]+) (.B).*\nA context of (\d+)", str(refusal.value)).groups()
    cache_bytes = 2 * 5 * 64 * 2 * context  # keys and values, heads, their size, a half
    # Page tables for a whole chunk of sequences grow with the context too. Scratch memory is bounded.
    assert cache_bytes < float(size) * {"MB": 1e6, "GB": 1e9}[unit] < cache_bytes * 1.06 + 70e6
    assert phone.open(device=device, context=int(fitting)).context == int(fitting)
    with pytest.raises(MobileLLMError):
        phone.open(device="cpu" if device == "auto" else device, context=int(fitting) + 64)
    assert phone.open(device=device, context=60_000, ignore_memory=True).context == 60_000


def test_a_gpu_too_small_gives_way_to_a_cpu_that_fits(phone):
    phone.profiles = [replace(ADRENO, global_bytes=20_000_000)]
    assert phone.open(LARGE).info.backend == "native"
    assert "the Adreno 740 has 20 MB" in phone.notices[0]
    with pytest.raises(MobileLLMError, match="No context would fit"):
        phone.open(LARGE, "gpu")


def test_a_discrete_gpu_needs_no_ram(phone):
    phone.profiles, phone.available = [replace(ADRENO, platform="NVIDIA CUDA", name="NVIDIA", version="")], 0
    assert phone.open(LARGE).info.gpu == "NVIDIA"


def test_the_cost_of_a_widened_type_is_told(phone):
    phone.open(ops.with_head(SMALL.head.x, replace(SMALL.head.weight, type=Type.NVFP4, shape=(20000, 960))))
    (notice,) = phone.notices
    assert "NVFP4" in notice and "20 MB of memory in place of 11 MB" in notice
