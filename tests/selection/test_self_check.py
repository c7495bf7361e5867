"""The self-check on real kernels, built by clang: it passes sound ones and catches each kind of fault."""

import shutil

import numpy as np
import pytest
from conftest import FIXTURES
from gguf import GGMLQuantizationType as Type
from support.faulty_kernels import faulty
from support.programs import need
from support.tiny_models import fixture_tensors, reference_logits, relative_error, write_model

from mobile_llm import LLM, MobileLLMError, disk_cache, models
from mobile_llm.compiler import ops
from mobile_llm.device import child
from mobile_llm.device.profile import Profile
from mobile_llm.kernels import cpu
from mobile_llm.models.shapes import RandomFile
from mobile_llm.selection import synthetic
from mobile_llm.selection.request import Request
from mobile_llm.selection.selftest import self_check, trials, verdicts
from mobile_llm.selection.targets import Target, cpu_targets, group_targets
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.tensor import Tensor

ARCHITECTURES = sorted(path.stem for path in FIXTURES.glob("*.gguf"))
GPU = Profile(name="Any GPU", compute_units=6, max_group=256, local_bytes=32768, max_alloc=1 << 30)


def graph_of(architecture):
    return models.load(GGUFFile(FIXTURES / f"{architecture}.gguf")).graph


def mixed_graph():
    """A product in Q4_0, a gate, a product in Q6_K, and a tied head of ragged length."""

    def weight(type, rows):
        return Tensor("unread", type, (rows, 256), None)

    table = weight(Type.Q8_0, 333)
    x = ops.Embed(table)
    up, gate = ops.Matmul(ops.Norm(x, np.ones(256), 1e-5), (weight(Type.Q4_0, 512),)).split(256, 256)
    x = ops.Add(x, ops.Matmul(ops.Gate(up, gate, "silu"), (weight(Type.Q6_K, 256),)))
    return ops.with_head(ops.Norm(x, np.ones(256), 1e-5), table)


def wrong_kernels(path, graph, kv="f16"):
    need("clang")
    checked = trials.graph_to_check(path, graph, path.compile(graph, 256, kv), kv)
    errors = self_check.examine(path, synthetic.parcel(checked), kv)
    assert len(errors) >= 7
    return {name for name, error in errors.items() if error > 1}


def test_sound_kernels_pass():
    assert wrong_kernels(cpu_targets()[0], mixed_graph()) == set()


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "kv"), [("gemma4", "q4_0"), ("qwen35", "q8_0"), ("lfm2", "f16")])
def test_sound_kernels_of_unusual_layers_pass(architecture, kv):
    assert wrong_kernels(cpu_targets()[0], graph_of(architecture), kv) == set()


def test_bf16_weights_pass_although_their_inputs_may_be_rounded():
    graph = models.load(RandomFile("360M", "BF16", layers=1, vocabulary=300)).graph
    assert wrong_kernels(cpu_targets()[0], graph) == set()


def test_only_the_faulty_kernels_are_blamed():
    config = faulty(
        matvec_Q6_K="if (group_x == 0) out[3] *= 1.01f;",  # one type, and slightly
        matmul_Q4_0="out[rows_0] = 0.0f;",  # an overrun
        matvec_Q8_0="if (row + ROWS >= rows_0) out[rows_0 - 1] = out[rows_0 - 2];",  # the last row
        gate="if (group_y == 10) q8[Q8_SUM] += 1;",  # a ragged count
    )
    wrong = wrong_kernels(Target(config, None, 1), mixed_graph())
    blamed = {name.removeprefix("quantize_spans + ") for name in wrong}
    assert blamed == {"matvec_Q6_K", "matmul_Q4_0", "norm + matvec_Q8_0 (head)", "gate"}


def test_faults_that_need_rare_inputs_are_caught():
    config = faulty(
        matvec_Q4_0=f"if (group_x == 0) out[{synthetic.FAINT_ROW}] = 0.0f;",  # a subnormal scale flushed to zero
        matvec_Q6_K="if (group_x == 0 && out[0] * out[0] > 1e4f) out[0] = 0.0f;",  # only large activations
        top_select="if (found[1] > as_int(1e38f)) found[1] = 0;",  # a NaN goes unreported
    )
    wrong = wrong_kernels(Target(config, None, 1), mixed_graph())
    assert wrong == {"matvec_Q4_0", "matvec_Q6_K", "top_peaks + top_select"}


def test_attention_is_tried_across_a_kv_split():
    config = faulty(attention_merge="if (position >= 256 && splits > 1) out[0] += 0.05f;")
    wrong = wrong_kernels(Target(config, None, 1), graph_of("llama"))
    assert wrong and all("attention_merge" in name for name in wrong)


def test_a_second_sequence_in_the_batch_is_tried():
    config = faulty(
        conv="if (group_y) out[0] += 0.05f;", attention_merge="if (step[STEP_SEQUENCES] > 1) out[0] += 0.05f;"
    )
    wrong = wrong_kernels(Target(config, None, 1), graph_of("lfm2"))
    assert {name.rpartition(" ")[2] for name in wrong} == {"conv", "attention_merge"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_trials_launch_every_kernel_of_the_model(architecture):
    graph = graph_of(architecture)
    for path in (cpu_targets()[0], group_targets(GPU, "adreno")[0], group_targets(GPU, "mali")[0]):
        program = path.compile(graph, 200, "q8_0")
        tried = trials.take_apart(path, trials.graph_to_check(path, graph, program, "q8_0"), "q8_0")
        assert {launch.kernel for launch in tried.launches} == {launch.kernel for launch in program.launches}


def test_every_shape_of_matrix_is_tried():
    """Kernels that take their sizes as arguments serve many."""
    graph, path = models.load(RandomFile("1B", layers=3, vocabulary=300)).graph, group_targets(GPU, "adreno")[0]
    program = path.compile(graph, 4096, "f16")
    tried = trials.take_apart(path, trials.graph_to_check(path, graph, program, "f16"), "f16")

    def weights(launches):
        arguments = [(launch.kernel, each) for launch in launches for each in launch.arguments]
        return {(kernel, each.nbytes) for kernel, each in arguments if getattr(each, "role", "") == "weights"}

    assert weights(tried.launches) == weights(program.launches)
    assert len(tried.launches) < len(program.launches) / 2


def test_a_large_model_is_checked_on_a_small_part():
    graph, path = models.load(RandomFile("8B", "Q4_K_M", layers=16)).graph, group_targets(GPU, None)[0]
    program = path.compile(graph, 4096, "f16")
    tried = trials.take_apart(path, trials.graph_to_check(path, graph, program, "f16"), "f16")
    buffers = {each for launch in tried.launches for each in launch.arguments if hasattr(each, "role")}
    assert sum(buffer.nbytes for buffer in buffers) < 850e6 < 2500e6 < sum(buffer.nbytes for buffer in program.buffers)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Findings are private to the test; the built programs are shared."""
    need("clang")
    monkeypatch.setattr(disk_cache, "_folder", lambda: tmp_path / "findings")
    return write_model(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("out[0] = 1.0f;", "gave wrong results in matvec_F16"),
        pytest.param("__builtin_trap();", "crashed", marks=pytest.mark.slow),
        pytest.param("for (;;) *(volatile global float *)out = 0;", "hung", marks=pytest.mark.slow),
    ],
)
def test_a_faulty_config_gives_way_and_is_not_tried_again(model, monkeypatch, fault, told):
    configs = [faulty(matvec_F16=fault), cpu.CONFIGS[-1]]
    monkeypatch.setattr(cpu, "configs", lambda _: configs)
    monkeypatch.setattr(verdicts, "PROGRAM_SECONDS", 10 if told == "hung" else 300)
    tokens, notices = list(range(12)), []
    for _ in range(2):
        with LLM(model, device="cpu", notify=notices.append) as llm:
            assert (llm.info.backend, llm.executable.config.dot) == ("native", "portable")
            assert told in llm.info.reason
            assert relative_error(llm.logits(tokens), reference_logits(model, tokens)) < 2e-3
        monkeypatch.setattr(child, "run", None)
    assert len(notices) == 2 and told in notices[0] and "\n" not in notices[0]


def test_a_damaged_model_is_not_blamed_on_the_kernels(model, tmp_path):
    damaged = write_model(
        tmp_path / "damaged.gguf",
        tensors={"blk.0.ffn_down.weight": fixture_tensors("llama")["blk.0.ffn_down.weight"] * np.nan},
    )
    notices = []
    with LLM(damaged, device="cpu", notify=notices.append) as llm:
        assert llm.info.backend == "native"
        with pytest.raises(MobileLLMError, match="damaged"):
            llm.generate([1, 2, 3], max_tokens=2).read()
    assert ["not finite" in notice for notice in notices] == [True]
    assert LLM(model, device="cpu").info.backend == "native"


@pytest.mark.parametrize("pattern", verdicts.CHECKING_CODE)
def test_a_verdict_does_not_outlive_the_code_that_gave_it(pattern, tmp_path, monkeypatch):
    target = group_targets(GPU, "generic")[0]
    program = Request(graph_of("llama"), "gpu", None, 64, "f16", False).compile(target)
    keys = [verdicts.key_for(target, program)]
    same, changed = tmp_path / "same", tmp_path / "changed"
    for copy in (same, changed):
        for part in ("selection", "compiler"):
            shutil.copytree(verdicts.PACKAGE / part, copy / part, ignore=shutil.ignore_patterns("*.pyc"))
    max(changed.glob(pattern)).write_text("pass")
    for copy in (same, changed):
        monkeypatch.setattr(verdicts, "PACKAGE", copy)
        keys.append(verdicts.key_for(target, program))
    assert keys[0] == keys[1] != keys[2]
