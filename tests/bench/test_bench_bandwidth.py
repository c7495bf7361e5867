from dataclasses import replace

import pytest
from support.backends import config_and_runner, open_path, opencl_device

from mobile_llm import MobileLLMError, models
from mobile_llm.apps.bench import bandwidth
from mobile_llm.apps.bench.bandwidth import MIB, Bandwidth
from mobile_llm.compiler.program import Buffer
from mobile_llm.device import ram
from mobile_llm.errors import DeviceError
from mobile_llm.models.shapes import RandomFile
from mobile_llm.runtime.threads import ThreadPool


def record_submissions(monkeypatch, runner, seconds):
    """The bytes of the large buffer in each submission. Each seems to take `seconds`."""
    prepare, run, sizes, submitted = runner.prepare, bandwidth.run_seconds, {}, []

    def preparing(work):
        prepared = prepare(work)
        sizes[id(prepared)] = sum(launch.arguments[0].nbytes for launch, _ in work)
        return prepared

    def running(runner, prepared):
        run(runner, prepared)
        submitted.append(sizes[id(prepared)])
        return seconds

    monkeypatch.setattr(runner, "prepare", preparing)
    monkeypatch.setattr(bandwidth, "run_seconds", running)
    return submitted


@pytest.mark.parametrize("path", ["native", "generic"])
def test_the_figure_is_the_bytes_read_over_the_time(path, monkeypatch):
    runner = config_and_runner(path)[1]
    submitted = record_submissions(monkeypatch, runner, 1 / 256)
    with Bandwidth(runner, 3 * MIB) as probe:
        submitted.clear()
        speed = probe.measure(4 / 256)
    assert len(submitted) == 4
    assert speed == sum(submitted) * 256 / 4


@pytest.mark.parametrize("path", ["native", "generic"])
def test_a_probe_that_skips_a_part_is_refused(path, monkeypatch):
    runner = config_and_runner(path)[1]
    prepare = runner.prepare
    monkeypatch.setattr(runner, "prepare", lambda work: prepare([(each, (x - 1, 1, 1)) for each, (x, _, _) in work]))
    with pytest.raises(DeviceError, match="other bytes"):
        Bandwidth(runner, 3 * MIB)


def test_the_buffer_is_split_to_the_allocation_limit_and_no_two_pages_are_alike(monkeypatch):
    runner, made = config_and_runner("generic")[1], list[Buffer]()
    runner.profile = replace(runner.profile, max_alloc=3 * MIB)
    allocate = runner.allocate
    monkeypatch.setattr(runner, "allocate", lambda buffers, *rest: (made.extend(buffers), allocate(buffers, *rest)))
    Bandwidth(runner, 5 * MIB).close()
    large = [buffer for buffer in made if buffer.content]
    assert [buffer.nbytes for buffer in large] == [2 * MIB, 2 * MIB, MIB]
    pages = {page.tobytes() for buffer in large for part in buffer.content() for page in part.reshape(-1, 1024)}
    assert len(pages - {bytes(4096)}) == 5 * 256


def test_an_executable_s_probe_has_its_threads(monkeypatch):
    backend = open_path(models.load(RandomFile("360M", layers=1, vocabulary=320)).graph, "native").executable
    backend.runner.pool = ThreadPool(3)
    with Bandwidth.beside(backend, MIB) as probe:
        assert probe._runner is not backend.runner
        assert (type(probe._runner), probe._runner.threads) == (type(backend.runner), 3)
    backend.close()


@pytest.mark.parametrize(("available", "taken"), [(500, 128), (4096, 256), (1 << 20, 1024)])
def test_the_buffer_is_modest_where_memory_is_short(available, taken, monkeypatch):
    monkeypatch.setattr(ram, "available_bytes", lambda: available * MIB)
    assert bandwidth.probe_bytes() == taken * MIB


def test_no_buffer_is_made_when_memory_is_nearly_gone(monkeypatch):
    monkeypatch.setattr(ram, "available_bytes", lambda: 300 * MIB)
    with pytest.raises(MobileLLMError, match="Too little memory"):
        bandwidth.probe_bytes()


def test_uploads_keep_within_the_allocation_limit(monkeypatch):
    profile, device = opencl_device()
    ticks = iter(range(100))
    monkeypatch.setattr(bandwidth, "time", type("Clock", (), {"perf_counter": lambda: next(ticks)}))
    assert bandwidth.upload_speeds(replace(profile, max_alloc=MIB), device) == {"copy": MIB, "map": MIB}
