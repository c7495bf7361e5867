"""Attention: store the new keys and values, attend span by span, join the spans."""

import numpy as np

from mobile_llm import graph as ops
from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.program import Argument, Buffer, State
from mobile_llm.graph import Floats
from mobile_llm.kernels import library
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.kernels.library import AS_FLOATS, PAGE, TURN_STEP, Heads

ENDLESS = 1 << 24  # positions, for a window or span without limit
JOINED_UNITS = 32  # blocks of 32 values that a group of attention_join takes


def attention(b: Builder, op: ops.Attention) -> None:
    config, cache, step = b.config, op.cache, b.program.step
    query_heads = op.width // cache.head_size
    pairs = len(op.rope.frequencies) if op.rope else 0
    norms = op.q_norm is not None, op.k_norm is not None, op.v_norm is not None
    sharing = query_heads // cache.kv_heads
    heads = Heads(cache.head_size, sharing, b.kv, pairs, bool(op.rope and op.rope.neox), *norms, bool(op.softcap))
    padded = library.padded_head(config, cache.head_size, b.kv)
    shape = config.attention_shape(sharing, padded, b.tokens)
    window, span = cache.window or ENDLESS, ENDLESS if b.prefill else b.program.span
    splits = 1 if b.prefill else min(-(-b.context // span), -(-window // span) + 1)
    tokens = config.chunk if b.prefill else FEW_TOKENS
    partial = b.scratch("floats", 4 * tokens * splits * query_heads * library.partial_floats(padded))
    turns = b.constant(b.once(op.rope, lambda: _turns(op.rope, b.context)))
    period = op.temperature_period if op.temperature else ENDLESS
    scales = b.constant(b.once((op.scale, op.temperature, period), lambda: _query_scales(op, period, b.context)))
    new_kv = [*b.floats(op.k), *b.floats(op.v), b.constant(op.k_norm), b.constant(op.v_norm)]
    stores_itself = op.k is not None and b.tokens == 1 and shape.heads == sharing

    def lower_piece(buffer: Buffer, pages: int, first: int, kv_heads: int) -> None:
        where: list[Argument] = [buffer, pages, kv_heads, first, turns, float(op.eps)]
        if op.k is not None and not stores_itself:
            store = library.attention_store(config, heads)
            b.launch(store, [step, *new_kv, *where], lambda count, _: (kv_heads, -(-count // config.store_tokens), 1))
            b.remember()
        queries: list[Argument] = [*b.floats(op.q), b.constant(op.q_norm), scales, period, float(op.softcap)]
        b.launch(
            library.attention(config, heads, shape, stores=stores_itself),
            [step, *queries, *new_kv, *where, window, span, splits, query_heads, partial],
            lambda count, last: (kv_heads * sharing // shape.heads, -(-count // shape.tokens), min(last + 1, splits)),
        )
        if stores_itself:
            b.remember()

    for piece in b.once(cache, lambda: _cache_pieces(b, cache, padded)):
        lower_piece(*piece)

    forms = AS_FLOATS if cache.head_size % 32 else b.wanted(op)
    sizes = {"HEAD_SIZE": cache.head_size, "PADDED": padded, "PARTIAL": library.partial_floats(padded)}
    groups = query_heads * -(-cache.head_size // 32)
    if config.in_groups and not b.prefill:
        lanes = config.lanes_for(config.most_splits)
        join = library.simple(config, "attention_merge", "", lanes, FORMS=forms, **sizes)
    else:
        sizes |= {"UNITS": JOINED_UNITS, "ONE_SPAN": config.in_groups}
        join = library.simple(config, "attention_join", FORMS=forms, **sizes)
        groups = -(-groups // JOINED_UNITS)
    arguments = [step, partial, window, span, splits, query_heads, *b.result(op, forms)]
    b.launch(join, arguments, lambda count, _: (groups, count, 1))


def _cache_pieces(b: Builder, cache: ops.Cache, padded: int) -> list[tuple[Buffer, int, int, int]]:
    """Each allocation, with its pages, its first KV head and its number of them."""
    pages, reach = -(-b.context // PAGE), None
    if cache.window and (ring := -(-(cache.window + b.config.chunk) // PAGE)) < pages:
        pages, reach = ring, cache.window - 1
    page_bytes = library.page_bytes(padded, b.kv)
    together = max(1, b.max_alloc // (pages * page_bytes))
    result = []
    for first in range(0, cache.kv_heads, together):
        heads = min(together, cache.kv_heads - first)
        buffer = b.buffer("state", pages * heads * page_bytes)
        b.program.states.append(State(buffer, heads * page_bytes, reach, pages * PAGE))
        result.append((buffer, pages, first, heads))
    return result


def _turns(rope: ops.Rope | None, context: int) -> Floats | None:
    """The table of cache.cl. It comes from the host because no GPU's sine is accurate at large angles."""
    if rope is None:
        return None
    positions = np.concatenate([np.arange(TURN_STEP), np.arange(0, context, TURN_STEP)])
    angles = positions[:, None] * rope.frequencies.astype(np.float64)
    table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    table[:TURN_STEP] *= rope.magnitude
    return table.astype(np.float32)


def _query_scales(op: ops.Attention, period: int, context: int) -> Floats:
    return (op.scale * (1 + op.temperature * np.log1p(np.arange(context // period + 1)))).astype(np.float32)
