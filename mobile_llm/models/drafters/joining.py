"""What the trained drafters share: they begin with a product of a token's embedding and a hidden state, joined."""

from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES
from numpy.typing import NDArray

from mobile_llm.compiler.ops import Add, Embed, Matmul
from mobile_llm.graph import Graph, Op
from mobile_llm.models.source import Tensors
from mobile_llm.weights.tensor import Tensor


def embedding_of(target: Graph) -> Embed:
    """The target's, from the device's copy of the table if it has one."""
    embedding = next(op for op in target.ops if isinstance(op, Embed) and op.replaceable)
    return replace(embedding, on_device=bool(target.head and embedding.table in target.head.matrices))


def project_joined(owner: Tensors, name: str, rows: int, left: Op, right: Op) -> Op:
    """The named weight times [left, right], as the sum of two products with its halves."""
    weight = owner.tensor(f"{name}.weight", rows, left.width + right.width)
    if left.width % GGML_QUANT_SIZES[weight.type][0]:
        raise owner.refusal(f"has {weight.name} in blocks of {weight.type.name} that straddle its two inputs")
    return Add(Matmul(left, (_half(weight, 0),)), Matmul(right, (_half(weight, 1),)))


def _half(weight: Tensor, index: int) -> Tensor:
    size = weight.row_bytes // 2

    def read(start: int, count: int) -> NDArray[np.uint8]:
        return weight.read(start // size, (start + count) // size).reshape(-1, 2, size)[:, index].flatten()

    return Tensor(f"{weight.name}.{index}", weight.type, (weight.rows, weight.cols // 2), read)
