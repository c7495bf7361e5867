"""Attention in both directions, for encoders. There is no KV cache: each sequence is whole in one batch."""

from functools import cached_property

import numpy as np

from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops.rope import Rope, rotate
from mobile_llm.compiler.ops.rowwise import rms_norm
from mobile_llm.graph import Floats, Op, node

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

    @cached_property
    def width(self) -> int:
        return self.q.width

    def reference(self, run: Evaluation) -> Floats:
        result = np.empty_like(run[self.q])
        for _, _, rows in run.sequences():
            q = self._rotated(run, self._heads(run[self.q][rows], self.q_norm), rows) * np.float32(self.scale)
            k = self._rotated(run, self._heads(run[self.k][rows], self.k_norm), rows)
            v = self._heads(run[self.v][rows], self.v_norm)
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
        if self.window is not None:
            distance = np.abs(np.arange(first, first + tokens)[:, None] - np.arange(len(k)))
            scores = np.where(distance <= self.window, scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        mixed = weights @ v.transpose(1, 0, 2)[:, None] / weights.sum(axis=3, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(tokens, -1)
