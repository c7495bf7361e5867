import json
import os
import re
import sys
from pathlib import Path

import pytest
from support.programs import need
from support.tiny_models import write_model

from mobile_llm import LLM, models
from mobile_llm.apps.bench import bandwidth, kernels, llama_bench, speed
from mobile_llm.apps.bench.speed import Round, Workload
from mobile_llm.cli import bench_report
from mobile_llm.cli.main import execute
from mobile_llm.device import cpu, ram
from mobile_llm.models import shapes
from mobile_llm.runtime.numpy_executable import NumpyExecutable
from mobile_llm.weights.gguf_file import GGUFFile

SMALL = ["-p", "20", "-n", "6", "-r", "2"]
NUMPY = [*SMALL, "--device", "numpy"]

# Prefill is fastest with flash attention and batches of 128, decode without it.
LLAMA_BENCH = """
import itertools, json, sys
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
with open(given["-m"], "rb") as model, open(sys.argv[0] + ".log", "a") as log:
    print(json.dumps(given | {"magic": model.read(4).decode()}), file=log)
names = {"-fa": "flash_attn", "-ub": "n_ubatch", "-t": "n_threads", "-p": "n_prompt", "-n": "n_gen", "-d": "n_depth"}
tests = []
for values in itertools.product(*(given.get(flag, "512").split(",") for flag in names)):
    test = dict(zip(names.values(), map(int, values)), build_commit="abc1234", backends="CPU")
    prefill = 100 + 50 * test["flash_attn"] + 50 * (test["n_ubatch"] == 128)
    tests.append(test | {"avg_ts": prefill if test["n_prompt"] else 40 - 10 * test["flash_attn"]})
print(json.dumps(tests))
"""


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    monkeypatch.setitem(shapes.SHAPES, "1B", shapes.Shape(2, 64, 128, 2, 1, 320, True, 1024, 10000.0))
    monkeypatch.setattr(bandwidth, "probe_bytes", lambda: 2 << 20)
    monkeypatch.setattr(llama_bench, "cache_dir", lambda: tmp_path / "cache")


@pytest.fixture
def bench(capsys):
    def run(*arguments, status=0):
        assert execute(["bench", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture
def program(tmp_path, monkeypatch):
    def install(name, source):
        path = tmp_path / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!{sys.executable} -S\n{source}")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
        return path

    return install


def calls(llama_bench):
    log = Path(f"{llama_bench}.log")
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


@pytest.mark.parametrize(("architecture", "depth"), [("llama", 0), ("llama", 30), ("gemma3", 90), ("qwen35", 30)])
def test_both_phases_begin_at_the_depth_and_decode_takes_one_token_a_step(architecture, depth, tmp_path, monkeypatch):
    path, submitted, submit = write_model(tmp_path / "m.gguf", architecture), [], NumpyExecutable.run

    class Recording:
        def __enter__(self):
            submitted.clear()

        def __exit__(self, *_):
            pass

    def recorded(self, batch, cache):
        submitted.append(range(batch.starts[0], batch.last_position + 1))
        return submit(self, batch, cache)

    monkeypatch.setattr(NumpyExecutable, "run", recorded)
    workload = Workload(80, 24, depth)
    with speed.Bench(lambda: LLM(path, device="numpy", context=workload.context), workload) as bench:
        for _ in range(2):
            bench.prefill(Recording())
            assert [position for each in submitted for position in each] == list(range(depth, depth + 80))
            bench.decode(24, Recording())
            assert submitted == [range(position, position + 1) for position in range(depth, depth + 24)]


def test_the_settings_file_neither_paces_nor_shortens_a_run(bench, tmp_path, monkeypatch):
    from mobile_llm.power.governor import Governor

    settings = tmp_path / "config/mobile-llm/config.toml"
    settings.parent.mkdir(parents=True)
    settings.write_text('max_rate = 0.5\npower = "cool"\ncontext = 8\n')
    monkeypatch.setattr(Governor, "sleep", lambda *_: pytest.fail("it was paced"))
    assert len(bench("1B", *NUMPY, "--json")["decode"]["runs"]) == 2


def test_figures_are_medians():
    rounds = [Round(2.0, 4.0, 10e9), Round(1.0, 1.0, 40e9), Round(4.0, 2.0, 20e9)]
    figures = speed.figures(rounds, Workload(512, 100, 0), 300_000_000)
    assert figures["prefill"] == {"median": 256, "min": 128, "max": 512, "runs": [256, 512, 128]}
    assert (figures["decode"]["median"], figures["first_token_seconds"]["median"]) == (50, 2)
    assert (figures["gb_per_s"], figures["share_of_bandwidth"]) == (15, 0.75)


def test_the_share_compares_readings_of_one_round():
    """The two medians would come from a fast round and a slow one, and give 120%."""
    rounds = [Round(1.0, 1.0, 40e9), Round(1.0, 2.0, 20e9), Round(1.0, 1.25, 20e9)]
    assert speed.figures(rounds, Workload(512, 100, 0), 300_000_000)["share_of_bandwidth"] == 0.75


@pytest.mark.parametrize(("shape", "table_is_read"), [("3B", True), ("8B", False)])
def test_a_token_reads_the_whole_file_but_for_an_untied_embedding(shape, table_is_read):
    file = shapes.RandomFile(shape, "Q4_K_M", layers=2, vocabulary=1024)
    table = file.tensors["token_embd.weight"]
    whole = sum(tensor.nbytes for tensor in file.tensors.values())
    expected = whole - table.nbytes * (not table_is_read) + table.row_bytes
    assert speed.weight_bytes(models.load(file).graph) == expected


def test_the_live_cache_is_counted_at_its_mean_length():
    graph = models.load(shapes.RandomFile("8B", layers=2, vocabulary=1024)).graph
    values = 2 * 2 * 8 * 128 * 1003  # layers, K and V, heads, their size, and the middle of 1001..1005 tokens
    assert speed.state_bytes(graph, "f16", Workload(512, 5, 1000)) == 2 * values
    assert speed.state_bytes(graph, "q8_0", Workload(512, 5, 1000)) == values * 34 // 32


def test_a_window_bounds_the_live_cache(tmp_path):
    with GGUFFile(write_model(tmp_path / "m.gguf", "gemma3")) as file:
        graph = models.load(file).graph
    caches = {op.cache for op in graph.ops if hasattr(op, "cache")}
    growth = sum(4 * cache.kv_heads * cache.head_size for cache in caches if not cache.window)
    near, far = (speed.state_bytes(graph, "f16", Workload(1, 1, depth)) for depth in (200, 201))
    assert any(cache.window for cache in caches)
    assert far - near == growth


def test_the_profile_has_every_launch_and_takes_off_the_empty_submission(monkeypatch):
    need("clang")
    bench = speed.Bench(lambda: LLM(shapes.RandomFile("1B"), device="cpu", context=64), Workload(20, 6, 3))
    bucket = bench.llm.executable.program.buckets[1]
    names = [launch.kernel.name for launch in bucket.body + bucket.head]

    def seconds(runner, table):
        """100 for a submission and 1 for each launch. The table's last row only ends it."""
        bandwidth.run_seconds(runner, table)
        return 100 + len(table.work)

    monkeypatch.setattr(kernels, "run_seconds", seconds)
    found = kernels.profile(bench)
    assert {each["name"]: (each["launches"], each["seconds"]) for each in found["decode"]["kernels"]} == {
        name: (names.count(name), names.count(name)) for name in names
    }
    assert any(each["name"].startswith("matmul") for each in found["prefill"]["kernels"])


def test_the_report_fits_40_columns_and_its_row_fits_the_docs(bench, program):
    need("clang")
    program("llama-bench", LLAMA_BENCH)
    *screen, row = bench("1b", *SMALL, "--device", "cpu", "--profile", "--compare").splitlines()
    assert max(map(len, screen)) <= 40
    assert {"Prefill", "Decode", "First", "Bandwidth", "Ratio:", "attention"} <= {line.split(" ")[0] for line in screen}
    cells = dict(zip(bench_report.COLUMNS, row[2:-2].split(" | "), strict=True))
    assert (cells["Model"], cells["Type"], cells["Test"]) == ("random-1B", "Q4_0", "p20 n6 d0 f16")
    assert cells["llama.cpp"] == "150 / 40.0 (CPU, abc1234)"
    assert f"| {' | '.join(bench_report.COLUMNS)} |" in (Path(__file__).parents[2] / "docs/bench.md").read_text()


def test_the_row_names_the_phone_and_no_folder(bench, program, tmp_path, monkeypatch):
    answers = {"ro.product.manufacturer": "Google", "ro.product.model": "Pixel 8", "ro.soc.model": ""}
    program("getprop", f"import sys; print({answers}[sys.argv[1]])")
    monkeypatch.setattr(bench_report, "on_android", lambda: True)
    (tmp_path / "alice").mkdir()
    report = bench(write_model(tmp_path / "alice/a|<b>\x1b.gguf", type="Q8_0"), *NUMPY, "--json")
    assert "alice" not in json.dumps(report)
    cells = re.split(r" \| ", report["row"][2:-2])
    assert (cells[0], cells[4], cells[5]) == ("Google Pixel 8", r"a\|\<b\>", "Q8_0")


def test_llama_bench_gets_the_same_work_at_its_best_settings(bench, program, tmp_path):
    peer = program("llama-bench", LLAMA_BENCH)
    report = bench("1B", *NUMPY, "-p", 200, "-d", 7, "--compare", peer, "--json")
    made, theirs = calls(peer), report["llama_bench"]
    assert [(call["-p"], call["-n"], call["-fa"], call.get("-ub")) for call in made] == [
        ("200", "0", "0,1", "64,128,200"),
        ("0", "6", "0,1", None),
        *[("200", "0", "1", "128"), ("0", "6", "0", None)] * 2,
    ]
    threads = str(len(cpu.usable_cores()))
    assert {(call["-d"], call["-t"], call["-ngl"], call["magic"]) for call in made} == {("7", threads, "0", "GGUF")}
    assert theirs["prefill"]["ratio"] == report["prefill"]["median"] / 200
    assert theirs["decode"]["ratio"] == report["decode"]["median"] / 40
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(("available", "held"), [(1 << 30, False), (64 << 30, True)])
def test_runs_alternate_and_a_tight_memory_holds_one_model(available, held, bench, program, monkeypatch):
    peer, events = program("llama-bench", LLAMA_BENCH), []
    monkeypatch.setattr(ram, "available_bytes", lambda: available)

    def note(owner, method, event):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a, **k: (events.append(event), original(*a, **k))[1])

    note(NumpyExecutable, "__init__", "load")
    note(NumpyExecutable, "close", "free")
    note(speed.Bench, "round", "ours")
    note(llama_bench.Peer, "tune", "tune")
    note(llama_bench.Peer, "speeds", "theirs")
    bench("1B", *NUMPY, "--compare", peer)
    apart = "load free tune" + " load ours free theirs" * 2
    assert " ".join(events) == ("load tune ours theirs ours theirs free" if held else apart)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import sys; sys.exit('usage\\nerror: invalid parameter -d\\nmore')", "failed (error: invalid parameter -d)"),
        ("print('| a table |')", "gave no result"),
        ("print('[{}]')", "gave no result"),
        (LLAMA_BENCH.replace('"abc1234"', '"abc1234", n_depth=5'), "gave no result"),
    ],
    ids=["fails", "no JSON", "no fields", "another depth"],
)
def test_a_llama_bench_that_misbehaves_is_named_and_leaves_no_file(source, message, bench, program, tmp_path):
    assert message in bench("1B", *NUMPY, "--compare", program("llama-bench", source), status=1)
    assert not list((tmp_path / "cache").iterdir())


def test_a_full_disk_is_found_before_writing(bench, program, monkeypatch):
    monkeypatch.setattr(llama_bench, "SPARE_BYTES", 1 << 60)
    assert "Free some space" in bench("1B", *NUMPY, "--compare", program("llama-bench", LLAMA_BENCH), status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("2B", "no shape '2B'"),
        ("1B --type Q9", "cannot have the type"),
        ("smollm2-135m --type Q4_0", "--type is for a shape"),
        ("1B -n 0", "not in the range"),
        ("1B -c 100", "at least 513"),
        ("1B --csv out.csv", "--csv needs --sustained"),
        ("1B --max-rate 5", "--max-rate needs --sustained"),
        ("1B --sustained 1 --depth 5", "--depth does not go with"),
        ("1B --sustained 0 --device numpy", "number of minutes"),
        ("1B --profile --device numpy", "no kernels"),
        ("1B --compare ./absent", "is not a program"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, bench):
    assert message in bench(*arguments.split(), status=1)


def test_sustained_takes_a_shape_and_writes_its_samples(bench, tmp_path):
    report = bench("1B", "--device", "numpy", "--sustained", 0.005, "--csv", tmp_path / "out.csv", "--json")
    assert report["ended"] == "time"
    assert len((tmp_path / "out.csv").read_text().splitlines()) > 1
