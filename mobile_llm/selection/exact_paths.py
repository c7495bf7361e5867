"""Finds the matrices that prefill must not widen to int8 (kernels/widening.py), by the error that it would leave.

The kernels rescue a row's few loud weights by themselves. What they cannot see is a matrix whose columns differ much
in size, in all its rows. A model that was trained so has inputs that make up for it, so each block of columns counts
alike in the result, and the quiet blocks' rounding is what shows.
"""

from dataclasses import replace

import numpy as np

from mobile_llm import disk_cache
from mobile_llm.graph import Graph
from mobile_llm.kernels.config import KernelConfig
from mobile_llm.kernels.widening import SPAN
from mobile_llm.weights.quants.layout import BLOCK, layout_of
from mobile_llm.weights.tensor import Tensor

SAMPLED_ROWS = 7
MOST_ERROR = 0.02  # normal weights give 0.007, and no matrix of SmolLM2, Granite or MiniLM more than 0.014


@np.errstate(all="ignore")  # a damaged file's NaNs show in its results
def widening_error(matrix: Tensor) -> float:
    """The root mean square, over a row's blocks, of each one's error against its own size. The median of some rows."""
    rows = matrix.lookup(np.linspace(0, matrix.rows - 1, SAMPLED_ROWS, dtype=int).tolist())
    spans = np.pad(rows, ((0, 0), (0, -matrix.cols % SPAN))).reshape(SAMPLED_ROWS, -1, SPAN)
    scales = np.abs(spans).max(axis=2, keepdims=True) / 127 + 1e-30
    errors = spans - np.round(spans / scales) * scales
    lost, sizes = (np.square(each.reshape(SAMPLED_ROWS, -1, BLOCK)).sum(axis=2) for each in (errors, spans))
    shares = (lost / (sizes + 1e-38)).sum(axis=1) / np.maximum(np.count_nonzero(sizes, axis=1), 1)
    return float(np.sqrt(np.median(shares)))


def with_exact_paths(graph: Graph, identity: str) -> Graph:
    """`identity` is that of the file with the weights, under which the result is kept."""
    matrices = [matrix for op in graph.ops if op is not graph.head for matrix in op.matrices]
    matrices = [matrix for matrix in matrices if layout_of(matrix.type).quant]
    key = disk_cache.key_of("exact", identity, [matrix.name for matrix in matrices], SPAN, SAMPLED_ROWS, MOST_ERROR)
    if (names := disk_cache.load(key)) is None:
        disk_cache.save(key, names := [matrix.name for matrix in matrices if widening_error(matrix) > MOST_ERROR])
    return replace(graph, exact=frozenset(names)) if names else graph


def notice(graph: Graph, config: KernelConfig) -> str | None:
    """If over a quarter of the weights would otherwise be widened."""
    exact = [each for each in graph.matrices if each.name in graph.exact]
    slowed = sum(each.nbytes for each in exact if config.widens(layout_of(each.type), config.chunk))
    if 4 * slowed <= sum(each.nbytes for each in graph.matrices):
        return None
    return f"Prompts are read more slowly: {len(exact)} of this model's matrices need the exact kernels."
