"""Many operations in one graph, since builds are slow, and each one's values checked against NumPy's."""

from itertools import cycle

import numpy as np
from gguf import GGMLQuantizationType as Type
from support.backends import open_path
from support.one_sequence import open_numpy

from mobile_llm.compiler import ops
from mobile_llm.graph import Graph
from mobile_llm.kernels.config import FEW_TOKENS
from mobile_llm.weights.quants import random_rows
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.tensor import Tensor

INPUT_ROWS = 101
GUARD = 12345.0
WIDENED_NOISE = 0.018


def float_tensor(values):
    return Tensor.from_array("floats", Type.F32, values.shape, values.astype(np.float32))


def random_tensor(type, rows, cols, rng):
    return Tensor.from_array(type.name, type, (rows, cols), random_rows(type, rows, cols, rng))


def exact_inputs(width, rng, size=1.0, vocabulary=INPUT_ROWS, *, bf16=False):
    """A value for each token that loses nothing as int8 blocks of 32, or as BF16 either, so checks can be tight."""
    blocks = rng.integers(-127, 128, (INPUT_ROWS, -(-width // 32), 32)).astype(np.float64)
    np.put_along_axis(blocks, rng.integers(0, 32, (*blocks.shape[:2], 1)), rng.choice([-127, 127]), axis=2)
    scales = rng.uniform(0.3, 1.7, (*blocks.shape[:2], 1)) * size / 73
    blocks *= 2 ** np.rint(np.log2(scales)) if bf16 else scales
    table = float_tensor(blocks.reshape(INPUT_ROWS, -1)[:, :width])
    return ops.Embed(table.take(np.arange(vocabulary) % INPUT_ROWS))


def graph_with(watched, hidden=None, head=None):
    """A graph with the watched operations as further outputs."""
    if hidden is None:
        hidden, head = ops.Embed(float_tensor(np.ones((INPUT_ROWS, 32)))), float_tensor(np.ones((INPUT_ROWS, 32)))
    return Graph({f"watched {index}": op for index, op in enumerate(watched)} | ops.with_head(hidden, head).outputs)


def reference_values(watched, tokens, kv):
    reference = open_numpy(Graph(dict(enumerate(watched))), len(tokens), kv, chunk=len(tokens))
    reference.submit(tokens, 0, prefill=True)
    return {op: reference.outputs[index] for index, op in enumerate(watched)}


def kernel_values(backend, watched, tokens, steps):
    """Each operation's [tokens, width], with the tokens fed from position 0 in submissions of these sizes in turn."""
    backend.rewind(0)
    parts, sizes = {op: [] for op in watched}, cycle(steps)
    while some := tokens[backend.position :][: min(next(sizes), backend.chunk)]:
        places = next(bucket for most, bucket in backend.program.buckets.items() if most >= len(some)).floats
        products = [op for op in watched if isinstance(op, ops.Matmul)]
        for op in products:
            backend.runner.write(places[op].buffer, np.full(len(some) * places[op].stride, GUARD, np.float32))
        backend.submit(some, 1)
        for op in watched:
            raw = backend.runner.read(places[op].buffer, 0, 4 * len(some) * places[op].stride)
            rows = raw.view(np.float32).reshape(len(some), -1)[:, places[op].at :]
            assert op not in products or (rows[:, op.width :] == GUARD).all(), "written past the last row"
            parts[op].append(rows[:, : op.width])
    return {op: np.concatenate(rows) for op, rows in parts.items()}


def worst_error(actual, expected):
    """Of any one value, against the typical size of all; infinite for a NaN."""
    return float(
        np.nan_to_num(np.abs(actual - expected).max() / np.sqrt(np.mean(np.square(expected, dtype=float))), nan=np.inf)
    )


def rms_error(actual, expected):
    return float(np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float)))


def is_widened(op, config, tokens):
    """Whether a value comes from a product that rounds its weights to int8."""
    own = any(config.widens(layout_of(weight.type), tokens) for weight in op.matrices)
    return own or any(is_widened(source, config, tokens) for source in op.inputs)


def check_ops(path, cases, tokens, *, graph=None, kv="f16", runs=None, context=256, max_alloc=1 << 30):
    """`cases` is {name: (operation, tolerance)}. Returns the backend.

    The runs are prefill, a few tokens at a time, and decode; the last two must give the same bits.
    """
    watched = [op for op, _ in cases.values()]
    graph = graph or graph_with(watched)
    backend, expected = (
        open_path(graph, path, context, kv, max_alloc, share=False),
        reference_values(watched, tokens, kv),
    )
    results, wrong = [], {}
    for steps in runs or ([999], [FEW_TOKENS, 2, 5, 3], [1]):
        results.append(kernel_values(backend, watched, tokens, steps))
        for name, (op, tolerance) in cases.items():
            error = worst_error(results[-1][op], expected[op])
            if is_widened(op, backend.config, min(max(steps), len(tokens))):
                # Rounding to int8 leaves a noise of about 0.011 in each product, and a gate multiplies two of them.
                products = 2 if isinstance(op, ops.GatedMatmul) else 1
                error, tolerance = rms_error(results[-1][op], expected[op]), tolerance + products * WIDENED_NOISE
            if not error <= tolerance:
                wrong[name, *steps] = error
    assert not wrong, f"the errors, by case and steps: {wrong}"
    unlike = [name for name, (op, _) in cases.items() if not np.array_equal(results[-2][op], results[-1][op])]
    assert runs or not unlike, f"a few tokens do not give the bits of one: {unlike}"
    return backend
