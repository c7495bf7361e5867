"""The CPU family: the shared kernels as plain functions on SIMD vectors, in one program that walks a whole graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gguf import GGMLQuantizationType as Type

from mobile_llm.kernels import abi, widening
from mobile_llm.kernels.config import FEW_TOKENS, KernelConfig
from mobile_llm.kernels.source import CL, Constants, Kernel, defines, read, renamed
from mobile_llm.weights.quants.layout import Layout

ENTRY = 48  # longs for each launch in dispatch.cl's table
COUNTER_INTS = 32  # ints for each of its counters
CASTS = {int: "(int){}", float: "as_float((int){})"}


@dataclass(frozen=True, kw_only=True)
class CPUConfig(KernelConfig):
    needs: frozenset[str] = frozenset()  # of device.cpu.features()
    instructions: tuple[str, ...]  # the files under cl/ that have its primitives
    macros: tuple[tuple[str, str], ...] = ()
    target: str = ""  # features, as clang's target attribute takes them
    march: str = ""  # for Arm, whose assembler goes by the command line
    together: int = 4  # tokens whose products are interleaved
    strips: str = ""  # the file with the functions of cpu/spans.cl; without one, prefill runs on cpu/blocks.cl
    family: str = "cpu"
    vector: int = 8
    tile_rows: int = 8
    lanes: int = 1
    chunk: int = 256
    split: int = 256
    most_splits: int = 16

    def program(self, kernels: Mapping[Kernel, Sequence[type]]) -> str:
        """`kernels` gives the types of each kernel's arguments; dispatch.cl numbers the kernels in this order."""
        width = f", min_vector_width({min(self.vector, 16) * 32})"
        target = f'__attribute__((target("{self.target}"){width}))' if self.target else ""
        constants: Constants = dict(
            self.macros, VECTOR=self.vector, TARGET=target, ENTRY=ENTRY, COUNTER_INTS=COUNTER_INTS
        )
        files: tuple[str, ...] = ("cpu/prelude.cl", *self.instructions, "buffer.cl", "common.cl")
        files += ("cpu/spans.cl", self.strips) if self.strips else ()
        parts = [
            defines(abi.MACROS | widening.MACROS),
            defines(constants),
            *(read(CL / file) for file in files),
        ]
        cases = []
        for number, (kernel, types) in enumerate(kernels.items()):
            parts.append(renamed(kernel.text, f"_k{number}"))
            arguments = ", ".join(CASTS.get(kind, "(void *){}").format(f"a[{i}]") for i, kind in enumerate(types))
            cases.append(f"    case {number}: {kernel.name}_k{number}(x, y, z, {arguments}); break;\n")
        dispatch = "INLINE void run_group(int number, int x, int y, int z, const long *a) {\n    switch (number) {\n"
        return "".join([*parts, dispatch, *cases, "    }\n}\n", read(CL / "cpu/dispatch.cl")])

    def q8_tokens(self, bucket: int) -> int:
        return 1 if bucket == 1 else FEW_TOKENS if bucket <= FEW_TOKENS else self.chunk

    def widens(self, layout: Layout, bucket: int) -> bool:
        return bool(self.widening and self.strips and layout.quant) and bucket > FEW_TOKENS

    def input_form(self, layout: Layout, bucket: int) -> int:
        return abi.AS_FLOATS if self.widens(layout, bucket) else super().input_form(layout, bucket)

    def takes_bf16(self, layouts: tuple[Layout, ...]) -> bool:
        return "avx512_bf16" in self.needs and all(layout.type == Type.BF16 for layout in layouts)

    def pairs_tokens(self, bucket: int) -> bool:
        return "i8mm" in self.needs and 1 < bucket <= FEW_TOKENS

    def delta_shape(self, key_size: int, value_size: int) -> tuple[int, int, int]:
        return 1, 1, 4


AVX2 = frozenset({"avx2", "fma", "f16c"})
X86, ARM = ("cpu/x86.cl",), ("cpu/arm.cl",)
AVX512 = CPUConfig(
    dot="avx512-vnni",
    needs=AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
    instructions=X86,
    macros=(("VNNI", '"vpdpbusd"'),),
    strips="cpu/vnni_strips.cl",
    target="avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni",
    vector=32,
    tile_rows=32,
)

# Best first.
CONFIGS = (
    replace(
        AVX512,
        dot="avx512-bf16",
        needs=AVX512.needs | {"avx512_bf16", "sse4a"},  # SSE4a means AMD, where this is known to gain
        target=f"{AVX512.target},avx512bf16",
    ),
    AVX512,
    CPUConfig(
        dot="avx-vnni",
        needs=AVX2 | {"avx_vnni"},
        instructions=X86,
        macros=(("VNNI", '"%{vex%} vpdpbusd"'),),
        strips="cpu/vnni_strips.cl",
        target="avx2,fma,f16c,avxvnni",
    ),
    CPUConfig(dot="avx2", needs=AVX2, instructions=X86, target="avx2,fma,f16c"),
    CPUConfig(
        dot="i8mm",
        needs=frozenset({"neon", "dotprod", "i8mm"}),
        instructions=ARM,
        macros=(("DOTPROD", "1"), ("I8MM", "1")),
        strips="cpu/arm_strips.cl",
        march="armv8.2-a+dotprod+i8mm",
    ),
    CPUConfig(
        dot="dotprod",
        needs=frozenset({"neon", "dotprod"}),
        instructions=ARM,
        macros=(("DOTPROD", "1"),),
        strips="cpu/arm_strips.cl",
        march="armv8.2-a+dotprod",
    ),
    CPUConfig(dot="neon", needs=frozenset({"neon"}), instructions=ARM, together=2),
    CPUConfig(dot="portable", instructions=("cpu/portable.cl", "lookup.cl"), together=1),
)


def configs(features: frozenset[str]) -> list[CPUConfig]:
    """Those that this processor can run, best first."""
    return [config for config in CONFIGS if config.needs <= features]
