#!/usr/bin/env python3
"""What the GPU kernels cost in Adreno and Mali machine code, by phone_isa.py. These are counts, never times.

    kernel_costs.py            # the table, checked against kernel_costs.json
    kernel_costs.py --update   # make these counts the baseline
    kernel_costs.py --spills   # compile what tuning can choose, for all six GPUs or for those named

Decode is in instructions a weight, for a matrix of 4096 x 4096: "loop" has the loops along the columns, and "whole"
adds the rest of the kernel. "few" is the same for each token of a step of 8. Prefill is the share of dot products in
all that the products of one layer of the 3B shape run for 512 tokens, with quantising and widening.
Each instruction counts once for every turn of its loops, on whichever side of a branch it lies.
Exits 1 if a kernel fails to compile, spills, or costs more than its baseline. Results are cached by source.
"""

import argparse
import hashlib
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import phone_isa
from gguf import GGMLQuantizationType as Type

from mobile_llm.compiler import compile_graph, ops
from mobile_llm.device.profile import Profile
from mobile_llm.graph import Graph
from mobile_llm.kernels import abi, families, gpu_products
from mobile_llm.kernels.config import FEW_TOKENS, MatrixShape
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.kernels.source import Kernel
from mobile_llm.kernels.widening import SPAN
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.quants.types import FLOATS, QUANTS
from mobile_llm.weights.tensor import Tensor

HERE = Path(__file__).resolve().parent
BASELINE = HERE / "kernel_costs.json"
TABLE_GPUS = ("adreno-740", "mali-g610")
NEAREST_PHONE = {"adreno-660": "adreno-650", "mali-g57": "mali-g77"}
DECODE_TYPES = tuple(type for type, quant in QUANTS.items() if not quant.widened)  # the rest are like IQ4_XS
PREFILL_TYPES = (Type.Q4_0, Type.Q4_K, Type.Q6_K, Type.Q8_0)
HARDEST_TYPES = (Type.Q4_0, Type.Q5_K, Type.Q6_K)  # both blocks written out; minima and two planes; two groups
ATTENTION_CASES = ((64, 3, "f16"), (64, 7, "q4_0"), (96, 1, "f16"), (128, 4, "q8_0"), (128, 8, "f16"), (256, 8, "f16"))
SIZE = 4096
PREFILL_TOKENS = 512
# A layer's products: rows, columns, a token's outliers, and the share of the columns in which some token has one.
# The last two are the means over the layers of SmolLM2-1.7B Q4_0, on 512 tokens of prose.
LAYER = ((5120, 3072, 3.8, 0.009), (3072, 3072, 1.9, 0.097), (16384, 3072, 0.5, 0.006), (3072, 8192, 9.9, 0.18))
LOUD_SPANS = 0.1  # the share of a wave's spans that have a loud block in some lane, and are read again
TOLERANCE = 0.02
BATCH = 6  # programs for one start of the compiler

Figures = dict[str, Any]


def profile_of(gpu: str) -> Profile:
    phone = json.loads((HERE / "phones.json").read_text())[NEAREST_PHONE.get(gpu, gpu)]
    return Profile(
        platform=phone["platform_name"],
        name=phone["name"],
        version=phone["version"],
        driver=phone["driver_version"],
        c_versions=tuple(standard[2:] for standard in phone["standards"]),
        extensions=frozenset(phone["extensions"]),
        compute_units=phone["compute_units"],
        max_group=phone["max_work_group_size"],
        local_bytes=phone["local_mem_size"],
        max_alloc=phone["max_mem_alloc_size"],
        image_1d_texels=phone["image_max_buffer_size"],
        image_2d_size=(phone["image2d_max_width"],) * 2,
    )


def configs_of(gpu: str) -> list[GPUConfig]:
    """Mesa lacks Mali's matrix instruction."""
    profile = profile_of(gpu)
    return [config for config in families.configs(profile.family, profile) if not getattr(config, "matrix", False)]


def compiled(gpu: str, sources: list[str], jobs: int = 1) -> list[Figures]:
    """phone_isa.py's figures for each program, with its "code", or else an "error"."""
    cache = phone_isa.CACHE / "costs"
    cache.mkdir(parents=True, exist_ok=True)
    reader = Path(phone_isa.__file__).read_text()
    paths = [cache / hashlib.sha256(f"{reader}{gpu}{source}".encode()).hexdigest()[:32] for source in sources]

    def build(batch: list[tuple[Path, str]]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{number}.cl") for number in range(len(batch))]
            for file, (_, source) in zip(files, batch, strict=True):
                file.write_text(source)
                file.write_text(*phone_isa.single_kernel_programs(file, gpu).values())
            outputs = phone_isa.compile_all(phone_isa.compile_command(gpu, folder), [str(file) for file in files])
        for (path, _), output in zip(batch, outputs, strict=True):
            if "@@FAILED" in output:
                errors[path] = {"error": output.partition("@@FAILED")[2].strip()[:500]}
            else:
                figures, code = (phone_isa.read_adreno if gpu.startswith("adreno") else phone_isa.read_mali)(output)
                path.write_text(json.dumps({**figures, "code": code}))

    errors: dict[Path, Figures] = {}
    missing = [(path, source) for path, source in dict(zip(paths, sources, strict=True)).items() if not path.exists()]
    phone_isa.compile_command(gpu, "")  # the first unpacks Mesa, which must not happen twice at once
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(build, [missing[start : start + BATCH] for start in range(0, len(missing), BATCH)]))
    return [errors.get(path) or json.loads(path.read_text()) for path in paths]


def loops_of(code: list[str]) -> list[tuple[int, int]]:
    """Where each starts and ends, outer ones before those inside them."""
    labels = {line[:-1]: at for at, line in enumerate(code) if line.endswith(":")}
    ends: dict[int, int] = {}
    for at, line in enumerate(code):
        if jump := re.search(r"#(l\d+)|^BRANCH.*offset:(-\d+)", line):
            start = labels[jump[1]] if jump[1] else at + 1 + int(jump[2])
            assert start >= 0, "some instructions were not read"
            if start <= at:
                ends[start] = at + 1
    return sorted(ends.items())


def executed(code: list[str], turns: Sequence[float]) -> float:
    """The instructions that a lane runs, given the turns of each of loops_of(code)."""
    times = np.array([phone_isa.issues(line) for line in code], float)
    for (start, end), count in zip(loops_of(code), turns, strict=True):
        times[start:end] *= count
    return float(times.sum())


def matrix(config: GPUConfig, types: tuple[Type, ...], bucket: int, **features: Any) -> tuple[Kernel, MatrixShape]:
    layouts = tuple(map(layout_of, types))
    shape = config.matrix_shape(list(layouts), SIZE, SIZE, bucket, "activation" in features)
    return gpu_products.matvec(config, layouts, shape, bucket, **features), shape


def matvec_costs(config: GPUConfig, type: Type, bucket: int, codes: Sequence[list[str]]) -> Figures:
    """For each weight and token. The loops with dot products are that of the steps, and perhaps one of their blocks."""
    (code,), layout, shape = codes, layout_of(type), matrix(config, (type,), bucket)[1]
    loops, run = loops_of(code), config.decode_blocks if bucket == 1 and config.unrolls((layout,)) else 1
    along = [loop for loop in loops if sum(map(phone_isa.is_dot, code[slice(*loop)])) >= 16]
    turns = dict(zip(along, (layout.steps(SIZE) / shape.slices, layout.step / 32 / run), strict=False))
    rest = executed(code, [0 if loop in turns else 1 for loop in loops])
    whole = executed(code, [turns.get(loop, 1) for loop in loops])
    products = SIZE / shape.slices * shape.vector * shape.tokens
    return {"loop": (whole - rest) / products, "whole": whole / products}


def prefill_instructions(config: GPUConfig, type: Type, codes: Sequence[list[str]]) -> float:
    """For each token, in the products of a layer. `codes` are those of quantize_spans, widen and matmul."""
    (quantize, widen, matmul), layout, shape, total = codes, layout_of(type), config.prefill_shape(), 0.0
    for rows, cols, outliers, marked in LAYER:
        spans, slices = cols / SPAN, config.span_slices
        own, sixteens = spans / slices, SPAN / 16
        total += slices * executed(quantize, [1, own, sixteens, own, sixteens, own, sixteens, outliers * 16 / cols])
        steps = [own, SPAN / layout.step]
        loud = [config.row_tile / 4, 0, 1, 1, 1]
        turns = [*steps, own, LOUD_SPANS * SPAN / 32, *steps, layout.step / 32, own, SPAN / 32, 32 * marked, *loud]
        total += rows / 4 * slices * executed(widen, turns) / PREFILL_TOKENS
        turns = [spans, SPAN / 4 / config.prefill_words, *[outliers] * shape.tokens]
        total += rows / shape.vector * executed(matmul, turns) / shape.tokens
    return total


def prefill_kernels(config: GPUConfig, type: Type) -> list[Kernel]:
    widen = gpu_products.widen(config, layout_of(type))
    return [gpu_products.quantize_spans(config)[0], widen, gpu_products.matmul(config)[0]]


def table(gpu: str, config: GPUConfig, decode: tuple[Type, ...], prefill: tuple[Type, ...], jobs: int = 1) -> Figures:
    kernels = {f"matvec_{type.name}": [matrix(config, (type,), 1)[0]] for type in decode}
    kernels |= {f"few_{type.name}": [matrix(config, (type,), FEW_TOKENS)[0]] for type in prefill}
    kernels |= {f"prefill_{type.name}": prefill_kernels(config, type) for type in prefill}
    every = [kernel for own in kernels.values() for kernel in own]
    results = dict(zip(every, compiled(gpu, [kernel.text for kernel in every], jobs), strict=True))
    figures: Figures = {}

    def note(name: str, measure: Callable[[list[list[str]]], Figures]) -> None:
        own = [results[kernel] for kernel in kernels[name]]
        if problem := "; ".join(filter(None, map(problem_of, own))):
            figures[name] = {"problem": problem}
            return
        found = measure([result["code"] for result in own])
        figures[name] = {key: round(value, 3) for key, value in found.items()} | {"registers": own[-1]["registers"]}

    def prefill_costs(type: Type, codes: list[list[str]]) -> Figures:
        instructions = prefill_instructions(config, type, codes)
        return {
            "dots": sum(rows * cols for rows, cols, _, _ in LAYER) / 4 / instructions,
            "millions": instructions / 1e6,
        }

    for type in decode:
        note(f"matvec_{type.name}", partial(matvec_costs, config, type, 1))
    for type in prefill:
        note(f"few_{type.name}", partial(matvec_costs, config, type, FEW_TOKENS))
        note(f"prefill_{type.name}", partial(prefill_costs, type))
    return figures


def problem_of(result: Figures) -> str:
    return result.get("error") or (f"{result['spills']} spills" if result["spills"] else "")


def regressions(figures: Figures, baseline: Figures) -> Iterator[str]:
    for name, own in figures.items():
        if "problem" in own:
            yield f"{name}: {own['problem']}"
            continue
        for measure, sign in (("loop", 1), ("whole", 1), ("dots", -1)):
            if measure in own and sign * (own[measure] / baseline[name][measure] - 1) > TOLERANCE:
                yield f"{name}: {measure} was {baseline[name][measure]}, and is {own[measure]}"


def other_kernels(config: GPUConfig) -> Iterator[tuple[str, Kernel]]:
    """All but the matrix products, at the sizes of real models."""
    ones, head = np.ones(2048, np.float32), Tensor("head", Type.Q6_K, (256, 2048), lambda *_: np.empty(0, np.uint8))
    x = ops.Norm(ops.Embed(head), ones, 1e-6)
    mixed, scalars = ops.Conv(x, np.ones((2048, 4), np.float32), "silu"), x.split(16)[0]
    delta = ops.DeltaRule(mixed, mixed, mixed, scalars, scalars, ones[:16], ones[:16], 16, 1e-6)
    gated = ops.GatedMatmul(ops.Gate(ops.Norm(delta, ones[:128], 1e-6), x, "silu"), head, head, "gelu")
    attended = ops.Attention(gated, gated, gated, ops.Cache(2, 128), 1.0)
    branch = ops.Matmul(attended, (replace(head, shape=(2048, 256)),))
    graph = ops.with_head(ops.Norm(ops.Add(x, ops.Norm(branch, ones, 1e-6)), ones, 1e-6), head)
    for launch in compile_graph(graph, config, 4096, "f16", 1 << 30).launches:
        if not launch.kernel.name.startswith(("mat", "widen", "quantize")):
            yield launch.kernel.name, launch.kernel
    for size, sharing, kv in ATTENTION_CASES:
        heads = ops.Input("heads", size * (sharing + 2)).split(size * sharing, size, size)
        attended = ops.Attention(*heads, ops.Cache(1, size), 1.0)
        product = ops.Matmul(attended, (replace(head, type=Type.Q4_0, shape=(256, size * sharing)),))
        for launch in compile_graph(Graph({"x": product}), config, 4096, kv, 1 << 30).launches:
            if launch.kernel.name.startswith("attention"):
                yield f"{launch.kernel.name} {size} x {sharing} {kv}", launch.kernel


def matrix_kernels(config: GPUConfig, types: tuple[Type, ...]) -> Iterator[tuple[str, Kernel]]:
    """Each type in each bucket, and the joined kernels of a Q4_K_M file."""
    kernels = [matrix(config, (type,), bucket)[0] for type in types for bucket in config.buckets[:-1]]
    for type in types:
        if type in QUANTS:
            kernels += prefill_kernels(config, type)
        else:
            kernels.append(gpu_products.matvec(config, (layout_of(type),), config.float_shape(), config.chunk))
    kernels.append(matrix(config, (Type.Q4_K, Type.Q6_K), 1, bias=True)[0])
    for bucket in config.buckets[:-1]:
        kernels.append(matrix(config, (Type.Q4_K,) * 2, bucket, activation="silu", forms=abi.AS_Q8)[0])
    return ((kernel.name, kernel) for kernel in kernels)


def choosable(gpu: str) -> dict[str, str]:
    """Programs by source, with what each is: every type by default, and the hardest under each change of tuning."""
    best, *_, plain = configs_of(gpu)
    cases = [(best, "", [*matrix_kernels(best, (*QUANTS, *FLOATS)), *other_kernels(best)])]
    cases.append((plain, "", list(matrix_kernels(plain, (*HARDEST_TYPES, Type.IQ4_XS)))))
    for axis in families.alternatives(best, profile_of(gpu), thorough=True):
        for change in axis:
            changed = replace(best, **change)
            cases.append((changed, str(change), list(matrix_kernels(changed, HARDEST_TYPES))))
    programs: dict[str, str] = {}
    for config, change, kernels in cases:
        for name, kernel in kernels:
            programs.setdefault(config.program(kernel), f"{config.label} {name} {change}".strip())
    return programs


def spills(gpu: str, programs: dict[str, str], jobs: int = 1) -> list[str]:
    results = zip(programs.values(), compiled(gpu, list(programs), jobs), strict=True)
    return [f"{name}: {problem}" for name, result in results if (problem := problem_of(result))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gpus", nargs="*", help=f"of {', '.join(phone_isa.GPUS)}")
    parser.add_argument("--update", action="store_true")
    parser.add_argument("--spills", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    baseline, problems = json.loads(BASELINE.read_text()), []
    for gpu in args.gpus or (phone_isa.GPUS if args.spills else TABLE_GPUS):
        if args.spills:
            programs = choosable(gpu)
            found = spills(gpu, programs, args.jobs)
            print(f"{gpu}: {len(programs) - len(found)} of {len(programs)} programs compile with no spill", flush=True)
        else:
            figures = table(gpu, configs_of(gpu)[0], DECODE_TYPES, PREFILL_TYPES, args.jobs)
            for name, own in figures.items():
                print(f"{gpu:11} {name:15}", *(f"{measure} {value:<6}" for measure, value in own.items()))
            if args.update:
                baseline[gpu] = figures
                BASELINE.write_text(json.dumps(baseline, indent=1) + "\n")
            found = list(regressions(figures, baseline[gpu]))
        problems += [f"{gpu} {problem}" for problem in found]
    print(*problems, sep="\n", file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
