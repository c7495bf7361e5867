"""Each operation in float32 NumPy: the reference for every kernel. Values are [tokens, width]."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from mobile_llm import graph as ops
from mobile_llm.graph import Activation, Floats, KVType
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.weights.tensor import Tensor

ReferenceKV = KVType | Literal["f32"]
RowSource = Callable[[Tensor, int, int], Floats]  # as Tensor.floats

SLICE_WEIGHTS = 1 << 20  # dequantised at a time
KEY_BLOCK = 512  # keys scored at a time
HALF_MAX = 65504.0
HADAMARD = np.float32(32**-0.5) * np.float32(-1) ** np.bitwise_count(np.arange(32)[:, None] & np.arange(32))


class History:
    """A row for each of the latest `capacity` positions. A token needs the `reach` rows before it; None means all."""

    def __init__(self, capacity: int, reach: int | None, row: tuple[int, ...], dtype: type) -> None:
        self.rows: np.ndarray = np.zeros((capacity, *row), dtype)
        self.reach = reach
        self.oldest = 0  # the first position that has not been overwritten

    def needed(self, position: int) -> range:
        """The earlier positions that the token at `position` depends on."""
        return range(0 if self.reach is None else max(0, position - self.reach), position)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.rows[np.arange(start, stop) % len(self.rows)]

    def write(self, start: int, rows: np.ndarray) -> None:
        stop, capacity = start + len(rows), len(self.rows)
        self.oldest = max(self.oldest, stop - capacity)
        self.rows[np.arange(start, stop)[-capacity:] % capacity] = rows[-capacity:]


class KVCache(History):
    """Rows of [key or value, KV head, bytes], rounded to the cache's type."""

    def __init__(self, cache: ops.Cache, context: int, chunk: int, kv: ReferenceKV) -> None:
        self.type = GGMLQuantizationType[kv.upper()]
        self.head_size = cache.head_size
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        self.padding = -cache.head_size % block
        row = (2, cache.kv_heads, (cache.head_size + self.padding) // block * block_bytes)
        if cache.window is None or cache.window + chunk >= context:
            super().__init__(context, None, row, np.uint8)
        else:
            super().__init__(cache.window + chunk, cache.window - 1, row, np.uint8)

    def store(self, position: int, keys: Floats, values: Floats) -> None:
        both = np.pad(np.stack([keys, values], axis=1), [(0, 0)] * 3 + [(0, self.padding)])
        self._spread(both)
        if self.type != GGMLQuantizationType.F32:
            both = both.clip(-HALF_MAX, HALF_MAX)
        self.write(position, gguf.quants.quantize(both, self.type).view(np.uint8))

    def load(self, start: int, stop: int) -> Floats:
        """[key or value, KV head, position, head size]."""
        both = gguf.quants.dequantize(self.read(start, stop), self.type)
        self._spread(both)
        return both[..., : self.head_size].transpose(1, 2, 0, 3)

    def _spread(self, both: Floats) -> None:
        """Turns 4-bit keys in place, as `spread` of cache.cl does, or back: the matrix is its own inverse."""
        if self.type == GGMLQuantizationType.Q4_0:
            both[:, 0] = (both[:, 0].reshape(len(both), -1, 32) @ HADAMARD).reshape(both[:, 0].shape)


def conv_history(op: ops.Conv) -> History:
    reach = op.weight.shape[1] - 1
    return History(reach + FEW_TOKENS, reach, (op.width,), np.float32)


def delta_state(op: ops.DeltaRule) -> Floats:
    """[value head, key, value]."""
    return np.zeros((len(op.a), op.k.width // op.key_heads, op.v.width // len(op.a)), np.float32)


def groups(tokens: int) -> Iterator[slice]:
    """The tokens to compute together. A few go one by one, since BLAS's order of summing depends on the shape."""
    step = 1 if tokens <= FEW_TOKENS else tokens
    return (slice(start, start + step) for start in range(0, tokens, step))


def sigmoid(x: Floats) -> Floats:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def activate(x: Floats, activation: Activation) -> Floats:
    match activation:
        case "none":
            return x
        case "sigmoid":
            return sigmoid(x)
        case "silu":
            return x * sigmoid(x)
        case "gelu":
            return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def softcap(x: Floats, cap: float) -> Floats:
    return cap * np.tanh(x / cap) if cap else x


def rms_norm(x: Floats, weight: Floats | None, eps: float) -> Floats:
    """Each run of len(weight) values."""
    if weight is None:
        return x
    runs = x.reshape(-1, len(weight))
    return (runs / np.sqrt(np.mean(runs * runs, axis=1, keepdims=True) + eps) * weight).reshape(x.shape)


def product(x: Floats, weight: Tensor, floats: RowSource = Tensor.floats) -> Floats:
    """x times the transpose of a weight that is never whole in memory."""
    result = np.empty((len(x), weight.rows), np.float32)
    step = max(1, SLICE_WEIGHTS // weight.cols)
    for start in range(0, weight.rows, step):
        rows = floats(weight, start, min(start + step, weight.rows))
        for group in groups(len(x)):
            result[group, start : start + step] = x[group] @ rows.T
    return result


def embed(op: ops.Embed, tokens: Sequence[int]) -> Floats:
    return op.table.lookup(list(tokens)) * op.scale


def norm(op: ops.Norm, x: Floats) -> Floats:
    return rms_norm(x, op.weight, op.eps)


def add(op: ops.Add, x: Floats, y: Floats) -> Floats:
    return (x + y * np.float32(op.y_scale)) * np.float32(op.scale)


def gate(op: ops.Gate, x: Floats, gate: Floats) -> Floats:
    return activate(gate, op.activation) * x


def matmul(op: ops.Matmul, x: Floats, floats: RowSource = Tensor.floats) -> Floats:
    result = np.concatenate([product(x, weight, floats) for weight in op.weights], axis=1) * op.scale
    return result if op.bias is None else result + op.bias


def gated_matmul(op: ops.GatedMatmul, x: Floats, floats: RowSource = Tensor.floats) -> Floats:
    return activate(product(x, op.gate, floats), op.activation) * product(x, op.up, floats)


def head(graph: ops.Graph, hidden: Floats, floats: RowSource = Tensor.floats) -> Floats:
    return softcap(product(hidden, graph.head, floats) * graph.scale, graph.softcap)


def turn(x: Floats, rope: ops.Rope | None, positions: NDArray[np.intp]) -> Floats:
    """x is [tokens, heads, head size]. Angles are float64, which keeps them exact at any position."""
    if rope is None:
        return x
    angles = positions[:, None, None] * rope.frequencies.astype(np.float64)
    cos, sin = ((wave(angles) * rope.magnitude).astype(np.float32) for wave in (np.cos, np.sin))
    pairs = len(rope.frequencies)
    if rope.neox:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    else:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    result = x.copy()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def attention(op: ops.Attention, q: Floats, k: Floats | None, v: Floats | None, cache: KVCache, start: int) -> Floats:
    """The tokens are at positions from `start` on."""
    tokens = len(q)
    positions, heads = np.arange(start, start + tokens), (tokens, -1, op.cache.head_size)
    if k is not None and v is not None:
        keys = turn(rms_norm(k, op.k_norm, op.eps).reshape(heads), op.rope, positions)
        cache.store(start, keys, rms_norm(v, op.v_norm, op.eps).reshape(heads))
    q = turn(rms_norm(q, op.q_norm, op.eps).reshape(heads), op.rope, positions)
    scales = op.scale * (1 + op.temperature * np.log1p(positions // op.temperature_period))
    q = q * scales.astype(np.float32)[:, None, None]
    return np.concatenate([attend(op, q[group], positions[group], cache) for group in groups(tokens)])


def attend(op: ops.Attention, q: Floats, positions: NDArray[np.intp], cache: KVCache) -> Floats:
    """A running softmax over blocks of keys. q is [tokens, heads, head size], already scaled."""
    tokens, kv_heads, size = len(q), op.cache.kv_heads, op.cache.head_size
    q = q.reshape(tokens, kv_heads, -1, size).transpose(1, 0, 2, 3).reshape(kv_heads, -1, size)
    stop = int(positions[-1]) + 1
    window = op.cache.window or stop
    query_positions = np.repeat(positions, q.shape[1] // tokens)[:, None]
    highest = np.full((*q.shape[:2], 1), np.finfo(np.float32).min)
    total, result = np.zeros_like(highest), np.zeros_like(q)
    for first in range(max(0, stop - tokens + 1 - window), stop, KEY_BLOCK):
        last = min(first + KEY_BLOCK, stop)
        keys, values = cache.load(first, last)
        distance = query_positions - np.arange(first, last)
        scores = softcap(q @ keys.transpose(0, 2, 1), op.softcap)
        scores = np.where((distance >= 0) & (distance < window), scores, -np.inf)
        before, highest = highest, np.maximum(highest, scores.max(axis=2, keepdims=True))
        weights, fade = np.exp(scores - highest), np.exp(before - highest)
        total = total * fade + weights.sum(axis=2, keepdims=True)
        result = result * fade + weights @ values
    return (result / total).reshape(kv_heads, tokens, -1).transpose(1, 0, 2).reshape(tokens, -1)


def conv(op: ops.Conv, x: Floats, history: History, start: int) -> Floats:
    taps = op.weight.shape[1]
    earlier = history.read(history.needed(start).start, start)
    padded = np.concatenate([np.zeros((taps - 1 - len(earlier), op.width), np.float32), earlier, x])
    history.write(start, x)
    result = np.zeros_like(x)
    for tap in range(taps):
        result += padded[tap : tap + len(x)] * op.weight[:, tap]
    return activate(result, op.activation)


def delta_rule(
    op: ops.DeltaRule, q: Floats, k: Floats, v: Floats, alpha: Floats, beta: Floats, state: Floats
) -> Floats:
    """Updates `state` in place."""
    tokens, (heads, key_size, _) = len(q), state.shape

    def unit(x: Floats) -> Floats:
        x = x.reshape(tokens, op.key_heads, 1, key_size)[:, np.arange(heads) % op.key_heads]
        return x / np.sqrt(np.sum(x * x, axis=3, keepdims=True) + op.eps)

    q, k, v = unit(q) / key_size**0.5, unit(k), v.reshape(tokens, heads, 1, -1)
    decay = np.exp(op.a * np.logaddexp(0, alpha + op.dt_bias))[..., None, None]
    strength = sigmoid(beta)[..., None, None]
    result = np.empty_like(v)
    for token in range(tokens):
        state *= decay[token]
        state += k[token].transpose(0, 2, 1) * ((v[token] - k[token] @ state) * strength[token])
        result[token] = q[token] @ state
    return result.reshape(tokens, -1)
