"""Rotary position embedding, which attention applies to its queries and keys."""

import numpy as np
from numpy.typing import NDArray

from mobile_llm.graph import Floats, node
from mobile_llm.kernels.abi import ROPE_STEP


@node
class Rope:
    """Rotates pair i of a head by the angle position * frequencies[i]; values past the pairs stay as they are."""

    frequencies: Floats  # [pairs]
    neox: bool  # pair i is (i, i + pairs); otherwise it is (2i, 2i + 1)
    magnitude: float = 1.0  # multiplies the sine and the cosine
    axes: tuple[int, ...] | None = None  # for each pair, which of a token's rope positions turns it

    @property
    def pair_distance(self) -> int:
        return len(self.frequencies) if self.neox else 1

    @property
    def _axes(self) -> list[int]:
        return list(self.axes or [0] * len(self.frequencies))

    def rotate(self, x: Floats, positions: NDArray[np.intp]) -> Floats:
        """x is [tokens, heads, head size], and positions [tokens] or [tokens, axis]. Float64 keeps any angle exact."""
        by_pair = positions[:, None] if positions.ndim == 1 else positions[:, self._axes]
        angles = by_pair[:, None] * self.frequencies.astype(np.float64)
        cos, sin = ((wave(angles) * self.magnitude).astype(np.float32) for wave in (np.cos, np.sin))
        return rotate(x, cos, sin, self.pair_distance)

    def table(self, context: int) -> Floats:
        """The rope table of cache.cl. It comes from the host because no GPU's sine is accurate at large angles."""
        positions = np.concatenate([np.arange(ROPE_STEP), np.arange(0, context, ROPE_STEP)])
        angles = positions[:, None] * self.frequencies.astype(np.float64)
        table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        table[:ROPE_STEP] *= self.magnitude
        return np.concatenate([[self._axes * 2], table]).astype(np.float32)


def rotate(x: Floats, cos: Floats, sin: Floats, pair_distance: int) -> Floats:
    """Pairs the values that lie `pair_distance` apart along the last axis, and turns pair i by cos[i] and sin[i]."""
    pairs = np.arange(cos.shape[-1])
    first = pairs + pairs // pair_distance * pair_distance
    second = first + pair_distance
    result = x.copy()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result
