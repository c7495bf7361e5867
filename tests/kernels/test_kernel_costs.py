"""What the GPU kernels cost, as counts: bytes, programs, and the instructions of Mesa's Adreno and Mali compilers."""

import json
import platform
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type
from support.programs import need

from mobile_llm import models
from mobile_llm.compiler import compile_graph
from mobile_llm.compiler.program import Buffer, Extent
from mobile_llm.kernels import families
from mobile_llm.models.shapes import TYPES, RandomFile

sys.path.insert(0, str(Path(__file__).parents[2] / "tools"))
import attention_costs
import kernel_costs as costs

GPUS = pytest.mark.parametrize("gpu", costs.TABLE_GPUS)
PHONES = json.loads((costs.HERE / "phones.json").read_text())
BASELINE = json.loads(costs.BASELINE.read_text())
# Bits a weight of the types that are widened as they load: 4 for the quant, and the scales.
HELD_BITS = dict.fromkeys((Type.MXFP4, Type.IQ2_XS, Type.IQ2_S), 4.5)
HELD_BITS |= dict.fromkeys((Type.IQ2_XXS, Type.IQ3_XXS, Type.IQ3_S), 4.25)


def lowered(gpu, file):
    return compile_graph(models.load(file).graph, costs.configs_of(gpu)[0], 2048, "f16", 1 << 30)


def compiles(test):
    skip = pytest.mark.skipif(platform.machine() != "x86_64", reason="phone_isa.py needs x86-64")
    return pytest.mark.slow(skip(test))


@GPUS
@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("shape", ["360M", "3B"])
def test_a_token_reads_little_more_than_the_file(gpu, shape, type):
    file = RandomFile(shape, type, layers=2, vocabulary=4099)
    bucket = lowered(gpu, file).buckets[1]
    products = [launch for launch in (*bucket.body, *bucket.head) if launch.kernel.name.startswith("matvec")]
    read = sum(
        a.nbytes for launch in products for a in launch.arguments if isinstance(a, Buffer) and a.role == "weights"
    )
    matrices = [tensor for tensor in file.tensors.values() if len(tensor.shape) == 2]
    held = sum(HELD_BITS[m.type] * m.rows * m.cols / 8 if m.type in HELD_BITS else m.nbytes for m in matrices)
    assert 1 <= read / held <= 1.05


@GPUS
def test_attention_has_one_group_for_each_kv_head_and_split(gpu):
    bucket = lowered(gpu, RandomFile("3B", layers=1, vocabulary=512)).buckets[1]
    assert [launch.groups(Extent(1, last_split=4)) for launch in bucket.body if launch.kernel.name == "attention"] == [
        (8, 1, 5)
    ]


@GPUS
@pytest.mark.parametrize(("type", "most"), [("Q4_0", 21), ("Q4_K_M", 26)])
def test_a_model_needs_few_programs(gpu, type, most):
    launches = lowered(gpu, RandomFile("1B", type, layers=8)).launches
    assert len({launch.kernel for launch in launches}) <= most


@pytest.mark.parametrize("phone", PHONES)
@pytest.mark.parametrize("family", families.MODULES)
def test_every_family_fits_every_phone(family, phone):
    profile = costs.profile_of(phone)
    *packed, plain = families.configs(family, profile)
    assert plain.dot == "float" and not plain.image
    assert all(config.dot in profile.dots for config in packed)
    narrow = [*packed, plain][0].within(32)
    graph = models.load(RandomFile("360M", layers=1, vocabulary=512)).graph
    for change in [{}, *(change for axis in families.alternatives(narrow, profile, True) for change in axis)]:
        config = replace(narrow, **change)
        assert (config.settings != narrow.settings) == bool(change)
        assert max(launch.kernel.lanes for launch in compile_graph(graph, config, 256, "f16", 1 << 30).launches) <= 32


def test_a_block_loop_counts_once_for_each_turn():
    code = ["mov", "l1:", "add", "l2:", "(rpt2)and", "dp4acc", "nop", "jump #l2", "mul", "jump #l1", "end"]
    assert costs.executed(code, [3, 8]) == 2 + 3 * (3 + 8 * 5)


def test_regressions_are_found():
    baseline = {"a": {"loop": 1.0, "whole": 1.1}, "b": {"dots": 0.5}, "c": {"dots": 0.5}}
    assert not list(costs.regressions({"a": {"loop": 0.9, "whole": 1.11}, "b": {"dots": 0.6}}, baseline))
    worse = {"a": {"loop": 1.05, "whole": 1.1}, "b": {"dots": 0.45}, "c": {"problem": "3 spills"}}
    assert [line[0] for line in costs.regressions(worse, baseline)] == ["a", "b", "c"]


@compiles
@GPUS
def test_no_count_is_worse_than_the_baseline(gpu):
    need("bwrap")
    figures = costs.table(gpu, costs.configs_of(gpu)[0], costs.DECODE_TYPES, costs.PREFILL_TYPES)
    assert figures.keys() == BASELINE[gpu].keys()
    assert not list(costs.regressions(figures, BASELINE[gpu]))


@compiles
@pytest.mark.parametrize("gpu", [*costs.TABLE_GPUS, "adreno-660"])
def test_the_default_kernels_do_not_spill(gpu):
    """`kernel_costs.py --spills` compiles the rest, which takes too long for every run."""
    need("bwrap")
    config = costs.configs_of(gpu)[0]
    kernels = [*costs.matrix_kernels(config, (Type.Q4_K, Type.Q6_K, Type.F16)), *costs.other_kernels(config)]
    assert not costs.spills(gpu, {config.program(kernel): name for name, kernel in kernels})


@compiles
def test_prefill_attention_costs_no_more_than_its_limits():
    need("bwrap")
    assert attention_costs.main() == 0
