"""The launches of attention, which decoders and encoders share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.program import Argument, Buffer, Extent, Groups
from mobile_llm.graph import Op
from mobile_llm.kernels import attention as kernels
from mobile_llm.kernels.abi import AS_FLOATS, PAGE
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.weights.quants.layout import layout_of

ENDLESS = 1 << 24  # positions, for a window without limit
PACKED_BYTES = 16 << 20  # for a full context of one layer as int8; KV heads that do not fit together take turns
LOG2_E = math.log2(math.e)  # the kernels' softmax is in base 2


@dataclass(frozen=True)
class Layer:
    """An operation, with its arguments in the groups that cl/attention/cache.cl names."""

    op: Op
    heads: kernels.Heads
    queries: list[Argument]
    new_kv: list[Argument]
    rope: list[Argument]
    behind: int  # how many positions a query sees before its own
    ahead: int  # and after it
    stores: bool = True  # it has new keys and values

    @property
    def query_heads(self) -> int:
        return self.op.width // self.heads.size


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


PackedRoom = Callable[[int, bool], Buffer | None]  # for int8 pages of so many bytes; and whether heads take turns


def lower(b: Builder, layer: Layer, pieces: Sequence[Pages], packed_room: PackedRoom) -> None:
    forms = AS_FLOATS if layer.heads.size % 32 else b.wanted(layer.op)
    result = b.result(layer.op, forms)
    if kernels.is_baseline(b.config):
        _baseline(b, layer, pieces, result)
    elif b.prefill or layer.heads.encoder:
        for pages in pieces:
            _prefill(b, layer, pages, packed_room if _takes_int8(b, layer.op) else None, forms, result)
    else:
        _decode(b, layer, pieces, forms, result)


def _takes_int8(b: Builder, op: Op) -> bool:
    """Only a result that quantised weights will round to int8 anyway is computed with int8 products."""
    users = b.users[op]
    while len(users) == 1 and not users[0].matrices:  # such as a gate
        users = b.users[users[0]]
    weights = [weight for user in users for weight in user.matrices]
    return kernels.has_int8(b.config) and bool(weights) and all(layout_of(weight.type).quant for weight in weights)


def _store(b: Builder, layer: Layer, pages: Pages) -> None:
    if not layer.stores:
        return
    tokens, arguments = kernels.store_tokens(b.config), [b.program.step, *layer.new_kv, *layer.rope, *pages.arguments]
    b.launch(kernels.store(b.config, layer.heads), arguments, lambda n: (pages.kv_heads, -(-n.tokens // tokens), 1))
    if layer.op.state:
        b.remember()


def _positions(b: Builder) -> Callable[[Extent], int]:
    """At least the length of a batch's longest sequence."""
    split = b.program.split
    return lambda n: (n.last_split + 1) * split


def _prefill(
    b: Builder, layer: Layer, pages: Pages, room: PackedRoom | None, forms: int, result: list[Argument]
) -> None:
    config, heads, step, positions = b.config, layer.heads, b.program.step, _positions(b)
    tokens, head_bytes = kernels.tile_tokens(config, heads), 4 * heads.packed_words(config)
    most_pages = b.tokens // PAGE if heads.encoder else (layer.behind + b.tokens) // PAGE + 1
    fitting = max(1, PACKED_BYTES // (head_bytes * max(1, min(most_pages, -(-b.context // PAGE))))) if room else ENDLESS
    together = -(-pages.kv_heads // -(-pages.kv_heads // fitting))
    packed = room(together * head_bytes, together < pages.kv_heads) if room else None
    counts: list[Argument] = [heads.dims, PAGE] if config.in_groups else []

    def take_turn(first: int, kv_heads: int) -> None:
        def packing_groups(n: Extent) -> Groups:
            return min(positions(n) // PAGE, most_pages), kv_heads, n.sequences

        def groups(n: Extent) -> Groups:
            return n.tokens // tokens + n.sequences * (1 if heads.encoder else 2), kv_heads * heads.sharing, 1

        turn: list[Argument] = [packed or b.nothing, together, first]
        if packed:
            b.launch(
                kernels.pack(config, heads), [step, *pages.arguments, layer.behind, *turn, *counts], packing_groups
            )
        arguments = [step, *layer.queries, *layer.rope, *pages.arguments, layer.behind, layer.ahead, *turn]
        if config.in_groups:
            stride = b.tokens + 16  # an odd number of cache lines
            arguments += [b.scratch("floats", 4 * together * heads.sharing * heads.dims * stride), stride]
        b.launch(kernels.prefill(config, heads, forms, int8=bool(packed)), [*arguments, *counts, *result], groups)

    _store(b, layer, pages)
    for first in range(0, pages.kv_heads, together):
        take_turn(first, min(together, pages.kv_heads - first))


def _splits(b: Builder, layer: Layer) -> int:
    chunk = b.config.split
    return min(b.config.most_splits, -(-b.context // chunk), -(-layer.behind // chunk) + 1)


def _decode(b: Builder, layer: Layer, pieces: Sequence[Pages], forms: int, result: list[Argument]) -> None:
    config, heads, step, positions = b.config, layer.heads, b.program.step, _positions(b)
    shape, splits = kernels.decode_shape(config, heads, b.tokens), _splits(b, layer)
    partial = b.scratch("floats", 4 * FEW_TOKENS * splits * layer.query_heads * heads.partial_floats(config))
    stores_itself = layer.stores and b.tokens == 1

    def attend(pages: Pages) -> None:
        def groups(n: Extent) -> Groups:
            """Each sequence's tokens fill tiles of their own, so each may leave its last one ragged."""
            tiles = (n.tokens + n.sequences * (shape.tokens - 1)) // shape.tokens
            return pages.kv_heads * -(-heads.sharing // shape.heads), tiles, min(positions(n) // config.split, splits)

        arguments = [step, *layer.queries, *layer.rope, *pages.arguments, *layer.new_kv]
        arguments += [layer.behind, splits, layer.query_heads, partial, *[heads.padded(config)] * config.in_groups]
        b.launch(kernels.decode(config, heads, shape, stores=stores_itself), arguments, groups)

    for pages in pieces:
        if not stores_itself:
            _store(b, layer, pages)
        attend(pages)
        if stores_itself:
            b.remember()
    merge, blocks = kernels.merge(config, heads, forms)
    across = -(-layer.query_heads * -(-heads.size // 32) // blocks)
    arguments = [step, partial, layer.behind, splits, layer.query_heads, *result]
    b.launch(merge, arguments, lambda n: (across, n.tokens, 1))


def _baseline(b: Builder, layer: Layer, pieces: Sequence[Pages], result: list[Argument]) -> None:
    heads, lanes = layer.heads, b.config.lanes
    attention, merge = kernels.baseline(b.config, heads)
    splits = 1 if b.prefill or heads.encoder else b.config.most_splits
    rows = max(b.tokens, FEW_TOKENS) * splits * layer.query_heads
    partial = b.scratch("floats", 4 * rows * heads.partial_floats(b.config))

    def attend(pages: Pages) -> None:
        arguments = [b.program.step, *layer.queries, *layer.rope, *pages.arguments, layer.behind, layer.ahead]
        across = -(-pages.kv_heads * heads.sharing // lanes)
        b.launch(attention, [*arguments, splits, layer.query_heads, partial], lambda n: (across, n.tokens, splits))

    for pages in pieces:
        _store(b, layer, pages)
        attend(pages)
    b.launch(merge, [partial, splits, layer.query_heads, *result], lambda n: (-(-layer.op.width // lanes), n.tokens, 1))
