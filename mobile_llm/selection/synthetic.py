"""A graph with a model's operations, types and shapes but made-up numbers, to check and time its kernels on.

It is small enough to send to a child process, and nothing in a damaged file can make a sound driver look faulty.
"""

import dataclasses
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from mobile_llm.compiler import ops
from mobile_llm.graph import Floats, Graph, Op
from mobile_llm.weights.quants import dequantize, random_rows
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.quants.types import QUANTS
from mobile_llm.weights.tensor import Tensor

PERIOD = 61  # rows; a prime, so no mistake of a tile or a group lands on an equal row
FAINT_ROW = 7  # its scales are subnormal halves
FAINT = 3e-5
WINDOW = 134  # positions; not whole pages, and enough for the queries of one page to see all of another
# Kernels take these as arguments, so only whether they are 0 or 1 can shape a program.
NUMBERS = {"eps": 1e-5, "scale": 0.75, "y_scale": 0.625, "softcap": 5.0, "temperature": 0.125, "magnitude": 1.125}


@dataclass(frozen=True)
class Pattern:
    """A tensor's reader. Its rows repeat, so that a reference product costs next to nothing."""

    type: Type
    cols: int
    seed: int

    @cached_property
    def raw(self) -> NDArray[np.uint8]:
        raw = random_rows(self.type, PERIOD, self.cols, np.random.default_rng(self.seed))
        row = raw[FAINT_ROW : FAINT_ROW + 1]
        if (quant := QUANTS.get(self.type)) and quant.exponent:
            row[:, quant.d :: gguf.GGML_QUANT_SIZES[self.type][1]] = 128 + round(np.log2(FAINT))
        elif quant:
            blocks = row.reshape(-1, gguf.GGML_QUANT_SIZES[self.type][1])
            halves = [blocks[:, at : at + 2].view(np.float16) for at in (quant.d, quant.m) if at is not None]
            factor = FAINT / float(np.abs(halves[0]).max())
            for half in halves:
                half[...] = half.astype(np.float32) * factor
        else:
            faint = dequantize(row, self.type) * np.float32(FAINT * self.cols**0.5)
            row[...] = gguf.quants.quantize(faint, self.type).view(np.uint8)
        return raw

    @cached_property
    def floats(self) -> Floats:
        return dequantize(self.raw, self.type)

    def __call__(self, start: int, count: int) -> NDArray[np.uint8]:
        size = self.raw.shape[1]
        return self.raw[np.arange(start // size, (start + count) // size) % PERIOD].reshape(-1)


def synthetic_model(graph: Graph, vocabulary: int, *, last: Op | None = None, window: int | None = None) -> Graph:
    """With `vocabulary` rows in the head, no operations between `last` and the final norm, and no wider `window`."""
    rng = np.random.default_rng(0)
    made: dict[int, Any] = {}
    by_token = [op.table for op in graph.ops if isinstance(op, ops.Embed) and op.on_device]
    by_token += graph.head.matrices if graph.head else ()

    def copy(value: Any, name: str = "") -> Any:
        if isinstance(value, tuple):
            return tuple(map(copy, value))
        if isinstance(value, float):
            return NUMBERS.get(name, value) if value not in (0, 1) else value
        if not (dataclasses.is_dataclass(value) or isinstance(value, np.ndarray)):
            return min(value, window) if value and window and name in ("window", "temperature_period") else value
        if id(value) not in made:
            made[id(value)] = make(value, name)
        return made[id(value)]

    def make(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            type, rows = (
                layout_of(value.type).type,
                vocabulary if value in by_token else value.rows,
            )
            pattern = Pattern(type, value.cols, zlib.crc32(value.name.encode()) + len(made))
            return Tensor(value.name, type, (rows, value.cols), pattern)
        if name == "frequencies":
            return np.geomspace(1, 1e-4, len(value), dtype=np.float32)
        if isinstance(value, np.ndarray):
            return (rng.random(value.shape, np.float32) + 0.5) * (-0.25 if name == "a" else 1)
        fields = {field.name: copy(getattr(value, field.name), field.name) for field in dataclasses.fields(value)}
        if isinstance(value, ops.Attention):
            fields["scale"] = value.cache.head_size**-0.5
        if isinstance(value, ops.EncoderAttention):
            fields["scale"] = value.head_size**-0.5
        if isinstance(value, ops.Experts):
            stored = _stored_experts(value)
            whole = [fields[part] for part in value.tensors._fields]
            fewer = {
                each: dataclasses.replace(each, shape=(each.rows // value.stored * stored, each.cols)) for each in whole
            }
            fields |= {part: fewer[fields[part]] for part in value.tensors._fields}
        return value.__class__(**fields)

    for op in graph.ops:
        copy(op)
    outputs = {name: copy(op) for name, op in graph.outputs.items()}
    if last:
        outputs["hidden"] = dataclasses.replace(outputs["hidden"], x=copy(last))
        if graph.head:
            outputs["logits"] = dataclasses.replace(outputs["logits"], x=outputs["hidden"])
    if cached := graph.cached_experts:  # the same share of them
        mixture = next(op for op in graph.ops if isinstance(op, ops.Experts))
        cached = max(1, cached * _stored_experts(mixture) // mixture.stored)
    return dataclasses.replace(graph, outputs=outputs, cached_experts=cached)


def _stored_experts(op: ops.Experts) -> int:
    """A few sets of weights stand for them all."""
    return min(op.stored, 2 * op.used + 1)


def parcel(graph: Graph) -> tuple[list[Op], Graph]:
    """For pickling, which would otherwise recurse through all the layers."""
    return graph.ops, graph
