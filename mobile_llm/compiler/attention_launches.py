"""The launches of attention, which decoders and encoders share."""

from dataclasses import dataclass

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.program import Argument, Buffer, Extent, Groups
from mobile_llm.graph import Op
from mobile_llm.kernels import attention as kernels
from mobile_llm.kernels.abi import AS_FLOATS, PAGE
from mobile_llm.weights.quants.layout import layout_of

ENDLESS = 1 << 24  # positions, for a window without limit


@dataclass(frozen=True)
class Layer:
    """A layer's arguments, in the groups that cl/attention/cache.cl names."""

    heads: kernels.Heads
    queries: list[Argument]  # q, its norm, its scales and their period, and the soft cap
    new_kv: list[Argument]
    rope: list[Argument]  # with the norms' epsilon
    behind: int  # how many positions a query sees before its own
    ahead: int  # and after it


@dataclass(frozen=True)
class Pages:
    """Those of some of a layer's KV heads."""

    buffer: Buffer
    table_word: int
    kv_heads: int
    first_kv_head: int

    @property
    def arguments(self) -> list[Argument]:
        return [self.buffer, self.table_word, self.kv_heads, self.first_kv_head]


def result_forms(b: Builder, op: Op, heads: kernels.Heads) -> int:
    return AS_FLOATS if heads.size % 32 else b.wanted(op)


def takes_int8(b: Builder, op: Op) -> bool:
    """Only a result that quantised weights will round to int8 anyway is computed with int8 products."""
    users = b.users[op]
    while len(users) == 1 and not users[0].matrices:  # such as a gate
        users = b.users[users[0]]
    weights = [weight for user in users for weight in user.matrices]
    return kernels.has_int8(b.config) and bool(weights) and all(layout_of(weight.type).quant for weight in weights)


def store(b: Builder, layer: Layer, pages: Pages) -> None:
    tokens, arguments = kernels.store_tokens(b.config), [b.program.step, *layer.new_kv, *layer.rope, *pages.arguments]
    b.launch(kernels.store(b.config, layer.heads), arguments, lambda n: (pages.kv_heads, -(-n.tokens // tokens), 1))


def prefill(b: Builder, layer: Layer, pages: Pages, packed: Buffer | None, forms: int, result: list[Argument]) -> None:
    """With int8 products if there is room for `packed` pages."""
    heads, step, split = layer.heads, b.program.step, b.program.split
    tokens = kernels.tile_tokens(b.config, heads)
    most_pages = b.tokens // PAGE if heads.encoder else (layer.behind + b.tokens) // PAGE + 1

    def packing_groups(n: Extent) -> Groups:
        return max(1, min((n.last_split + 1) * split // PAGE, most_pages)), pages.kv_heads, n.sequences

    def groups(n: Extent) -> Groups:
        return n.tokens // tokens + n.sequences * (1 if heads.encoder else 2), pages.kv_heads * heads.sharing, 1

    if packed:
        b.launch(kernels.pack(b.config, heads), [step, *pages.arguments, layer.behind, packed], packing_groups)
    arguments = [step, *layer.queries, *layer.rope, *pages.arguments, layer.behind, layer.ahead, packed or b.nothing]
    b.launch(kernels.prefill(b.config, heads, forms, int8=bool(packed)), [*arguments, *result], groups)
