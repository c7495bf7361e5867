#!/usr/bin/env python3
"""Instructions a token for one layer's attention in prefill, in Mesa's Adreno and Mali machine code. Never a time.

The heads are Llama 3.2 3B's, the cache is f16, and a chunk of 512 tokens has its middle at a depth of 2048. Each loop
of the machine code counts as often as it turns; outside the loop over pages, as often as any of its kernel's might.
Exits 1 if a count is above its limit.
"""

import sys
from collections.abc import Callable

import kernel_costs
import phone_isa
from kernel_costs import loops_of

from mobile_llm.kernels import attention
from mobile_llm.kernels.abi import AS_FLOATS, PAGE

QUERY_HEADS, KV_HEADS, SIZE, DEPTH, CHUNK = 24, 8, 128, 2048, 512
FLOAT_PAGES = 1.75  # the first, and a query's own: all of it or half
LIMITS = {"adreno-740": 9.9e6, "mali-g610": 11.2e6}
Span = tuple[int, int]


def inside(span: Span, loops: list[Span]) -> list[Span]:
    return [loop for loop in loops if loop != span and span[0] <= loop[0] and loop[1] <= span[1]]


def figures(code: list[str], span: Span) -> dict:
    return phone_isa.loop_figures([span], code, r"dp4acc|^IDP", "$^")


def executed(code: list[str], span: Span, turns: Callable[[Span], float]) -> float:
    """The instructions that one lane runs in going once through a span."""
    loops = inside(span, loops_of(code))
    outermost = [loop for loop in loops if not any(loop in inside(other, loops) for other in loops)]
    repeated = sum(turns(loop) * executed(code, loop, turns) - figures(code, loop)["loop"] for loop in outermost)
    return figures(code, span)["loop"] + repeated


def tile_cost(code: list[str]) -> float:
    """For one lane of attention_prefill. The loop over pages has int8 scoring and mixing, then the same in floats."""
    loops = loops_of(code)
    pages = next(loop for loop in loops if figures(code, loop)["loop_dots"])
    innermost = [loop for loop in inside(pages, loops) if not inside(loop, loops)]
    float_scoring = next(loop for loop in innermost if not figures(code, loop)["loop_dots"])

    def turns(loop: Span) -> float:
        if loop == pages:
            return 0
        if loop not in inside(pages, loops):  # the long ones take 32 values or more a turn
            return SIZE // 32 if figures(code, loop)["loop"] > 300 else SIZE // 4
        if loop not in innermost:
            return SIZE // 64
        values = SIZE if loop in (innermost[0], float_scoring) else PAGE
        dots = figures(code, loop)["loop_dots"]
        return values * 8 / dots if dots else values

    as_int8 = executed(code, (pages[0], float_scoring[0]), turns)
    as_floats = executed(code, (float_scoring[0], pages[1]), turns)
    return executed(code, (0, len(code)), turns) + (DEPTH // PAGE - 1) * as_int8 + FLOAT_PAGES * as_floats


def packing_cost(code: list[str]) -> float:
    loops = loops_of(code)
    return executed(code, (0, len(code)), lambda loop: 2 if inside(loop, loops) else 8)


def main() -> int:
    heads, too_many = attention.Heads(size=SIZE, sharing=QUERY_HEADS // KV_HEADS, pairs=SIZE // 2), False
    for gpu, limit in LIMITS.items():
        config = kernel_costs.configs_of(gpu)[0]
        prefill = attention.prefill(config, heads, AS_FLOATS, int8=True)
        kernels = attention.store(config, heads), attention.pack(config, heads), prefill
        codes = [result["code"] for result in kernel_costs.compiled(gpu, [config.program(each) for each in kernels])]
        lane_costs = (
            KV_HEADS * executed(codes[0], (0, len(codes[0])), lambda _: 4),
            KV_HEADS * (DEPTH + CHUNK // 2) / PAGE / CHUNK * packing_cost(codes[1]),
            QUERY_HEADS / attention.tile_tokens(config, heads) * tile_cost(codes[2]),
        )
        costs = {kernel.name: kernel.lanes * cost for kernel, cost in zip(kernels, lane_costs, strict=True)}
        print(gpu, *(f"{name} {cost / 1e6:.2f}M" for name, cost in (costs | {"in all": sum(costs.values())}).items()))
        too_many |= sum(costs.values()) > limit
    return int(too_many)


if __name__ == "__main__":
    sys.exit(main())
