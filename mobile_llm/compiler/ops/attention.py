"""Causal attention over a paged KV cache. Decode is flash decoding: attend to each KV split, then merge the splits."""

from functools import cached_property, partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from mobile_llm.compiler import attention_launches as launches
from mobile_llm.compiler.attention_launches import ENDLESS, LOG2_E
from mobile_llm.compiler.batch import SequenceState
from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops.activations import softcap
from mobile_llm.compiler.ops.rope import Rope
from mobile_llm.compiler.ops.rowwise import rms_norm
from mobile_llm.compiler.pages import pages_for
from mobile_llm.compiler.program import Buffer
from mobile_llm.graph import Floats, KVType, Op, ReferenceKV, Retention, State, node
from mobile_llm.kernels import attention as kernels
from mobile_llm.kernels.abi import PAGE

KEY_BLOCK = 512  # keys that the reference scores at a time
HALF_MAX = 65504.0
HADAMARD = np.float32(32**-0.5) * np.float32(-1) ** np.bitwise_count(np.arange(32)[:, None] & np.arange(32))


@node
class Cache(State):
    """One layer's keys and values. With a window, a query sees its own position and the window - 1 before it.

    The reference's page is [position, key or value, KV head, bytes], in GGUF's blocks of the cache's type.
    """

    kv_heads: int
    head_size: int
    window: int | None = None

    def retention(self, context: int) -> Retention:
        return Retention(window=self.window if self.window and self.window < context else None)

    def page_bytes(self, kv: ReferenceKV) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[_type(kv)]
        return PAGE * 2 * self.kv_heads * -(-self.head_size // block) * block_bytes

    def bytes_read(self, positions: int, kv: KVType) -> int:
        return min(positions, self.window or positions) * self.page_bytes(kv) // PAGE

    def store(self, run: Evaluation, sequence: SequenceState, start: int, keys: Floats, values: Floats) -> None:
        """Each is [position, KV head, head size]."""
        padding = -self.head_size % gguf.GGML_QUANT_SIZES[_type(run.kv)][0]
        both = np.pad(np.stack([keys, values], axis=1), [(0, 0)] * 3 + [(0, padding)])
        _hadamard(both, run.kv)
        rows = gguf.quants.quantize(both if run.kv == "f32" else both.clip(-HALF_MAX, HALF_MAX), _type(run.kv))
        for position, row in enumerate(rows, start):
            self._page(run, sequence, position // PAGE)[position % PAGE] = row.view(np.uint8)

    def load(self, run: Evaluation, sequence: SequenceState, start: int, stop: int) -> Floats:
        """[key or value, KV head, position, head size]."""
        pages = [self._page(run, sequence, index) for index in range(start // PAGE, -(-stop // PAGE))]
        both = gguf.quants.dequantize(np.concatenate(pages)[start % PAGE :][: stop - start], _type(run.kv))
        _hadamard(both, run.kv)
        return both[..., : self.head_size].transpose(1, 2, 0, 3)

    def _page(self, run: Evaluation, sequence: SequenceState, index: int) -> NDArray[np.uint8]:
        return run.page(self, sequence, index).reshape(PAGE, 2, self.kv_heads, -1)


@node
class Attention(Op):
    """Causal grouped-query attention. Each head of q and k is normed, then rotated; k and v go into the cache.

    Query head h uses KV head h // (heads / kv_heads). Without k and v, the layer reads a cache that an earlier
    layer has filled.
    """

    q: Op
    k: Op | None
    v: Op | None
    cache: Cache
    scale: float  # of the scores
    rope: Rope | None = None
    q_norm: Floats | None = None  # [head_size], as Norm's weight
    k_norm: Floats | None = None
    v_norm: Floats | None = None
    eps: float = 0.0
    softcap: float = 0.0  # if not 0, a scaled score s becomes softcap * tanh(s / softcap)
    temperature: float = 0.0  # q is multiplied by 1 + temperature * log(1 + position // temperature_period)
    temperature_period: int = 1
    bidirectional_pictures: bool = False  # the tokens of a bidirectional Extension also see its later ones

    @cached_property
    def width(self) -> int:
        return self.q.width

    @property
    def state(self) -> Cache:
        return self.cache

    @property
    def writes_state(self) -> bool:
        return self.k is not None

    def reference(self, run: Evaluation) -> Floats:
        def heads(x: Floats, norm: Floats | None, positions: NDArray[np.intp] | None = None) -> Floats:
            x = rms_norm(x, norm, self.eps).reshape(len(x), -1, self.cache.head_size)
            return self.rope.rotate(x, positions) if self.rope and positions is not None else x

        results = []
        for extension, (sequence, start, rows) in zip(run.batch.extensions, run.sequences(), strict=True):
            positions = np.arange(start, start + rows.stop - rows.start)
            turned_by = positions if extension.rope_positions is None else extension.rope_positions
            both_ways = self.bidirectional_pictures and extension.bidirectional
            if self.k and self.v:
                keys = heads(run[self.k][rows], self.k_norm, turned_by)
                self.cache.store(run, sequence, start, keys, heads(run[self.v][rows], self.v_norm))
            q = heads(run[self.q][rows], self.q_norm, turned_by)
            q = q * self._query_scales(positions // self.temperature_period)[:, None, None]
            results += [
                self._attend(run, sequence, q[group], positions[group], both_ways) for group in run.groups(len(q))
            ]
        return np.concatenate(results)

    def _attend(
        self, run: Evaluation, sequence: SequenceState, q: Floats, positions: NDArray[np.intp], both_ways: bool
    ) -> Floats:
        """Online softmax over blocks of keys. q is [tokens, heads, head size], already scaled."""
        tokens, kv_heads, size = len(q), self.cache.kv_heads, self.cache.head_size
        q = q.reshape(tokens, kv_heads, -1, size).transpose(1, 0, 2, 3).reshape(kv_heads, -1, size)
        stop = int(positions[-1]) + 1
        window = self.cache.window or stop
        query_positions = np.repeat(positions, q.shape[1] // tokens)[:, None]
        maximum = np.full((*q.shape[:2], 1), np.finfo(np.float32).min)
        denominator, result = np.zeros_like(maximum), np.zeros_like(q)
        for first in range(max(0, stop - tokens + 1 - window), stop, KEY_BLOCK):
            last = min(first + KEY_BLOCK, stop)
            keys, values = self.cache.load(run, sequence, first, last)
            distance = query_positions - np.arange(first, last)
            scores = softcap(q @ keys.transpose(0, 2, 1), self.softcap)
            scores = np.where(((distance >= 0) | both_ways) & (distance < window), scores, -np.inf)
            before, maximum = maximum, np.maximum(maximum, scores.max(axis=2, keepdims=True))
            weights, rescale = np.exp(scores - maximum), np.exp(before - maximum)
            denominator = denominator * rescale + weights.sum(axis=2, keepdims=True)
            result = result * rescale + weights @ values
        return (result / denominator).reshape(kv_heads, tokens, -1).transpose(1, 0, 2).reshape(tokens, -1)

    def _query_scales(self, periods: NDArray[np.intp]) -> Floats:
        return (self.scale * (1 + self.temperature * np.log1p(periods))).astype(np.float32)

    def lower(self, b: Builder) -> None:
        layer, cache = self._layer(b), self.cache
        buffers = b.state_buffers(cache, cache.kv_heads, PAGE * layer.heads.position_bytes(b.config))
        pieces = [launches.Pages(buffer, b.page_table(cache), count, first) for buffer, first, count in buffers]
        launches.lower(b, layer, pieces, partial(self._packed_room, b))

    def _layer(self, b: Builder) -> launches.Layer:
        cache, rope = self.cache, self.rope
        heads = kernels.Heads(
            size=cache.head_size,
            sharing=self.width // cache.head_size // cache.kv_heads,
            kv=b.kv,
            pairs=len(rope.frequencies) if rope else 0,
            pair_distance=rope.pair_distance if rope else 1,
            rope_axes=bool(rope and rope.axes),
            q_norm=self.q_norm is not None,
            k_norm=self.k_norm is not None,
            v_norm=self.v_norm is not None,
            softcap=bool(self.softcap),
        )
        period = self.temperature_period if self.temperature else ENDLESS
        periods = np.arange(b.context // period + 1)
        scales = b.once((self.scale, self.temperature, period), lambda: self._query_scales(periods) * LOG2_E)
        return launches.Layer(
            self,
            heads,
            [*b.floats(self.q), b.constant(self.q_norm), b.constant(scales), period, self.softcap * LOG2_E],
            [*b.floats(self.k), *b.floats(self.v), b.constant(self.k_norm), b.constant(self.v_norm)],
            [b.constant(b.once(rope, lambda: rope.table(b.context)) if rope else None), 0, 0, float(self.eps)],
            behind=(cache.window or ENDLESS) - 1,
            ahead=ENDLESS if self.bidirectional_pictures else 0,
            stores=self.writes_state,
        )

    def _packed_room(self, b: Builder, page_bytes: int, in_turns: bool) -> Buffer | None:
        """For an int8 copy of the pages. It grows with the cache of the graph that fills them, so no other has one."""
        retention = self.cache.retention(b.context)
        fits = pages_for(retention, b.context, b.config.chunk) * page_bytes <= b.max_alloc
        filled_here = any(op.writes_state and op.state is self.cache for op in b.graph.ops)
        # Where heads take turns, the whole allowance is counted, so that a longer context never seems to need less.
        least_bytes = min(launches.PACKED_BYTES, b.max_alloc) if in_turns else 0
        return b.scratch_pages(retention, page_bytes, least_bytes) if fits and filled_here else None


def _type(kv: ReferenceKV) -> GGMLQuantizationType:
    return GGMLQuantizationType[kv.upper()]


def _hadamard(both: Floats, kv: ReferenceKV) -> None:
    """Rotates 4-bit keys in place, as `hadamard` of cache.cl does, or back: the matrix is its own inverse."""
    if kv == "q4_0":
        both[:, 0] = (both[:, 0].reshape(len(both), -1, 32) @ HADAMARD).reshape(both[:, 0].shape)
