"""Attention in both directions, for encoders. There is no KV cache: each sequence is whole in one batch."""

from functools import cached_property

import numpy as np

from mobile_llm.compiler import attention_launches as launches
from mobile_llm.compiler.attention_launches import ENDLESS, LOG2_E
from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops.attention import HALF_MAX
from mobile_llm.compiler.ops.rope import Rope, rotate
from mobile_llm.compiler.ops.rowwise import rms_norm
from mobile_llm.compiler.program import Buffer
from mobile_llm.graph import Floats, Op, node
from mobile_llm.kernels import attention as kernels
from mobile_llm.kernels.abi import PAGE

QUERY_BLOCK = 64  # queries that the reference scores at a time


@node
class EncoderAttention(Op):
    """Grouped-query attention in which a token sees all of its own sequence. Heads are normed, then rotated.

    They are rotated by `rope` at the token's position, or by `rotation`: for each token the cosines, then the sines,
    of a head's pairs. The rotated values are then cut into `rotation_axes` equal runs, and each run pairs its first
    half with its second.
    """

    q: Op
    k: Op
    v: Op
    head_size: int
    scale: float  # of the scores
    rope: Rope | None = None
    rotation: Op | None = None
    rotation_axes: int = 1
    q_norm: Floats | None = None  # [head_size], as Norm's weight
    k_norm: Floats | None = None
    v_norm: Floats | None = None
    eps: float = 0.0
    window: int | None = None  # a token sees those that are at most this many positions away, on either side
    causal: bool = False  # it sees no later ones

    @cached_property
    def width(self) -> int:
        return self.q.width

    @property
    def _behind(self) -> int:
        return ENDLESS if self.window is None else self.window

    @property
    def _ahead(self) -> int:
        return 0 if self.causal else self._behind

    def reference(self, run: Evaluation) -> Floats:
        result = np.empty_like(run[self.q])
        for _, _, rows in run.sequences():
            q = self._rotated(run, self._heads(run[self.q][rows], self.q_norm), rows) * np.float32(self.scale)
            k = self._rotated(run, self._heads(run[self.k][rows], self.k_norm), rows)
            v = self._heads(run[self.v][rows], self.v_norm)
            if run.kv != "f32":  # the kernels keep them as halves, whatever a cache would have
                k, v = (x.clip(-HALF_MAX, HALF_MAX).astype(np.float16).astype(np.float32) for x in (k, v))
            for first in range(0, len(q), QUERY_BLOCK):
                result[rows][first : first + QUERY_BLOCK] = self._attend(q[first : first + QUERY_BLOCK], first, k, v)
        return result

    def _heads(self, x: Floats, norm: Floats | None) -> Floats:
        return rms_norm(x, norm, self.eps).reshape(len(x), -1, self.head_size)

    def _rotated(self, run: Evaluation, x: Floats, rows: slice) -> Floats:
        if self.rotation:
            cos, sin = np.split(run[self.rotation][rows, None], 2, axis=2)
            return rotate(x, cos, sin, cos.shape[2] // self.rotation_axes)
        return self.rope.rotate(x, np.arange(len(x))) if self.rope else x

    def _attend(self, q: Floats, first: int, k: Floats, v: Floats) -> Floats:
        """Each is [tokens, heads, head size]. The queries are those from position `first` on."""
        tokens, kv_heads = len(q), k.shape[1]
        scores = q.reshape(tokens, kv_heads, -1, self.head_size).transpose(1, 2, 0, 3) @ k.transpose(1, 2, 0)[:, None]
        distance = np.arange(first, first + tokens)[:, None] - np.arange(len(k))
        scores = np.where((-self._ahead <= distance) & (distance <= self._behind), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        mixed = weights @ v.transpose(1, 0, 2)[:, None] / weights.sum(axis=3, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)

    def lower(self, b: Builder) -> None:
        def packed_room(page_bytes: int, _: bool) -> Buffer | None:
            return b.scratch("floats", tokens // PAGE * page_bytes) if b.tokens >= PAGE else None

        layer, kv_heads, tokens = self._layer(b), self.k.width // self.head_size, b.buckets[-1]
        halves = b.scratch("floats", tokens * kv_heads * layer.heads.position_bytes(b.config))
        launches.lower(b, layer, [launches.Pages(halves, 0, kv_heads, 0)], packed_room)

    def _layer(self, b: Builder) -> launches.Layer:
        rope, pairs, pair_distance = self.rope, 0, 1
        rotation = b.floats(self.rotation)
        if self.rotation:
            pairs = self.rotation.width // 2
            pair_distance = pairs // self.rotation_axes
        elif rope:
            pairs, pair_distance = len(rope.frequencies), rope.pair_distance
            rotation = [b.constant(b.once(rope, lambda: rope.table(b.context))), 0, 0]
        heads = kernels.Heads(
            size=self.head_size,
            sharing=self.width // self.k.width,
            encoder=True,
            pairs=pairs,
            pair_distance=pair_distance,
            given_rotation=bool(self.rotation),
            q_norm=self.q_norm is not None,
            k_norm=self.k_norm is not None,
            v_norm=self.v_norm is not None,
        )
        scale = b.constant(b.once((self.scale,), lambda: np.array([self.scale * LOG2_E], np.float32)))
        return launches.Layer(
            self,
            heads,
            [*b.floats(self.q), b.constant(self.q_norm), scale, ENDLESS, 0.0],
            [*b.floats(self.k), *b.floats(self.v), b.constant(self.k_norm), b.constant(self.v_norm)],
            [*rotation, float(self.eps)],
            self._behind,
            self._ahead,
        )
