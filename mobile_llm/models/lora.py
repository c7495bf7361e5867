"""Applies a LoRA adapter, as llama.cpp's converter writes it: a weight W becomes W + alpha / rank * B A.

A layer's weights stay as they are, and the two thin products run beside them. The head and the experts have no room
for that, so theirs are merged as they are read.
"""

import dataclasses
import os
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from mobile_llm import models
from mobile_llm.compiler.ops import Add, Embed, Gate, GatedMatmul, Matmul
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Floats, Graph, Op
from mobile_llm.weights.gguf_file import GGUFFile
from mobile_llm.weights.quants.types import FLOATS
from mobile_llm.weights.tensor import Tensor

SUFFIXES = (".lora_a", ".lora_b")
NORM = "_norm.weight"  # an adapter that was extracted from a tuned model brings these whole
EMBEDDING = "token_embd.weight"
MAX_RANK = 1024
ANOTHER_ADAPTER = "Give an adapter that was made for this model."


class AdapterFile(GGUFFile):
    def _check_is_model(self) -> None:
        if (self.get("general.type", str, ""), self.get("adapter.type", str, "")) != ("adapter", "lora"):
            raise MobileLLMError(f"{self.path} is not a LoRA adapter. llama.cpp's convert_lora_to_gguf.py makes one.")
        if "adapter.alora.invocation_tokens" in self.metadata:
            raise MobileLLMError(f"{self.path} is an activated LoRA, which is not supported. Use a plain one.")


class Delta(NamedTuple):
    a: Floats  # [expert, rank, cols], with one expert where the weight is a plain matrix
    b: Floats  # [row, rank], already scaled


def load(file: GGUFFile, context: int | None, path: str | os.PathLike[str], *, pictures: bool = False) -> models.Model:
    """As models.load. The adapter is read whole, and the file's identity then stands for both."""
    with AdapterFile(os.path.expanduser(path)) as adapter:
        deltas = _read(file, adapter)
        for name, norm in adapter.tensors.items():
            if name.endswith(NORM):
                if name not in file.tensors or file.tensors[name].shape != norm.shape:
                    raise MobileLLMError(f"{adapter.path} has a {name[:80]!r} unlike the model's. {ANOTHER_ADAPTER}")
                file.tensors[name] = Tensor.from_array(name, Type.F32, norm.shape, norm.floats())
        file.identity += adapter.identity
        model = models.load(file, context, pictures=pictures)
        return dataclasses.replace(model, graph=_adapted(model.graph, deltas, adapter))


def _adapted(graph: Graph, deltas: dict[str, Delta], adapter: AdapterFile) -> Graph:
    used: set[str] = set()
    made: dict[int, Any] = {}

    def product(op: Matmul) -> Op:
        used.update(weight.name for weight in op.weights)
        return _beside(op, deltas) if any(weight.name in deltas for weight in op.weights) else op

    def merged(value: Any, owner: Op) -> Any:
        if not (isinstance(value, Tensor) and value.name in deltas):
            return value
        if value.name == EMBEDDING and not isinstance(owner, Embed):  # a tied head stays as it was trained
            return value
        used.add(value.name)
        if id(value) not in made:
            made[id(value)] = _merged(value, deltas[value.name], exact=isinstance(owner, Embed))
        return made[id(value)]

    for old in graph.ops:
        values = {field.name: getattr(old, field.name) for field in dataclasses.fields(old)}
        op = dataclasses.replace(old, **{name: made[id(v)] for name, v in values.items() if isinstance(v, Op)})
        if isinstance(op, Matmul):
            op = product(op)
        elif isinstance(op, GatedMatmul) and {op.gate.name, op.up.name} & deltas.keys():
            gate, up = product(Matmul(op.x, (op.gate, op.up))).split(op.width, op.width)
            op = Gate(up, gate, op.activation)
        else:
            op = dataclasses.replace(op, **{name: merged(v, op) for name, v in values.items() if isinstance(v, Tensor)})
        made[id(old)] = op
    if unused := deltas.keys() - used:
        raise MobileLLMError(f"{adapter.path} changes {min(unused)}, which cannot be adapted. {ANOTHER_ADAPTER}")
    return dataclasses.replace(graph, outputs={name: made[id(op)] for name, op in graph.outputs.items()})


def _read(model: GGUFFile, adapter: AdapterFile) -> dict[str, Delta]:
    def refusal(cause: str) -> MobileLLMError:
        return MobileLLMError(f"{adapter.path} {cause}. {ANOTHER_ADAPTER}")

    own, wanted = (file.get("general.architecture", str) for file in (adapter, model))
    if own != wanted:
        raise refusal(f"is for the architecture {own[:80]!r}, not {wanted}")
    if not adapter.tensors:
        raise refusal("has no tensors")
    paired = [name for name in adapter.tensors if not name.endswith(NORM)]
    if other := next((name for name in paired if not name.endswith(SUFFIXES)), None):
        raise refusal(f"has the tensor {other[:80]!r}, which is not part of a LoRA pair")
    alpha, deltas = adapter.get("adapter.lora.alpha", float, 0.0), {}
    for name in dict.fromkeys(name.rpartition(".")[0] for name in paired):
        if name not in model.tensors:
            raise refusal(f"changes {name[:80]!r}, which the model lacks")
        if lacking := next((name + suffix for suffix in SUFFIXES if name + suffix not in adapter.tensors), None):
            raise refusal(f"lacks the tensor {lacking}")
        weight, (first, second) = model.tensors[name], (adapter.tensors[name + suffix] for suffix in SUFFIXES)
        rank, stacked = second.cols, weight.shape[:-2]
        shapes = [(*stacked, rank, weight.cols), (*weight.shape[:-1], rank)]
        if name == EMBEDDING:  # the first is looked up by the token, and the second widens its row
            shapes = [(weight.rows, rank), (weight.cols, rank)]
        if [first.shape, second.shape] != shapes or rank > MAX_RANK:
            raise refusal(f"has a pair for {name} whose shapes do not suit the model's {list(weight.shape)}")
        a, b = (second.floats().T, first.floats()) if name == EMBEDDING else (first.floats(), second.floats())
        deltas[name] = Delta(a.reshape(-1, rank, weight.cols), b * np.float32(alpha / rank if alpha else 1))
        if not all(np.isfinite(part).all() for part in deltas[name]):
            raise refusal(f"has values for {name} that are not finite")
    return deltas


def _beside(op: Matmul, deltas: dict[str, Delta]) -> Op:
    """All of its weights' A are stacked, and their B lie along the diagonal of one matrix."""
    names = list(dict.fromkeys(weight.name for weight in op.weights if weight.name in deltas))
    a = np.concatenate([deltas[name].a[0] for name in names])
    columns = dict(zip(names, np.cumsum([0, *(deltas[name].b.shape[1] for name in names)]), strict=False))
    b, row = np.zeros((op.width, len(a)), np.float32), 0
    for weight in op.weights:
        if weight.name in deltas:
            own = deltas[weight.name].b[slice(None) if weight.stored_rows is None else weight.stored_rows]
            b[row : row + weight.rows, columns[weight.name] :][:, : own.shape[1]] = own
        row += weight.rows
    narrowed = Matmul(op.x, (Tensor.from_array(f"{names[0]}.lora_a", Type.F32, a.shape, a),))
    return Add(op, Matmul(narrowed, (Tensor.from_array(f"{names[0]}.lora_b", Type.F32, b.shape, b),), scale=op.scale))


def _merged(weight: Tensor, delta: Delta, *, exact: bool) -> Tensor:
    """A quantised weight becomes Q8_0, since its own type would round most of the change away."""
    type = Type.F32 if exact else weight.type if weight.type in FLOATS else Type.Q8_0

    def read(start: int, count: int) -> NDArray[np.uint8]:
        rows = np.arange(start // tensor.row_bytes, (start + count) // tensor.row_bytes)
        values, experts = weight.floats(rows[0], rows[-1] + 1).copy(), rows // (weight.rows // len(delta.a))
        for expert in np.unique(experts):
            own = experts == expert
            values[own] += np.einsum("ir,rc->ic", delta.b[rows[own]], delta.a[expert])
        return gguf.quants.quantize(values, type).reshape(-1).view(np.uint8)

    tensor = Tensor(weight.name, type, weight.shape, read)
    return tensor
