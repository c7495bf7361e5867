"""Norms, sums and gates. One kernel, norm.cl, does a sum with the norms before and after it."""

from functools import cached_property

import numpy as np

from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.evaluation import Evaluation
from mobile_llm.compiler.ops.activations import Activation, activate
from mobile_llm.compiler.program import Argument
from mobile_llm.graph import Floats, Op, node
from mobile_llm.kernels import library
from mobile_llm.kernels.abi import AS_FLOATS, AS_Q8
from mobile_llm.kernels.config import KernelConfig
from mobile_llm.kernels.source import Kernel

GATE_SIZE = 512  # values of a group


@node
class Norm(Op):
    """x / sqrt(mean(x * x) + eps) * weight, on each run of len(weight) values."""

    x: Op
    weight: Floats
    eps: float

    @cached_property
    def width(self) -> int:
        return self.x.width

    def reference(self, run: Evaluation) -> Floats:
        return rms_norm(run[self.x], self.weight, self.eps)

    def lower(self, b: Builder) -> None:
        if not _is_branch_norm(b, self) and self not in b.bucket.floats and self not in b.bucket.q8:
            in_blocks = _spans_row(self) or len(self.weight) % 32 == 0
            _launch(b, self, b.wanted(self) if in_blocks else AS_FLOATS, self.x, norm=self)


@node
class LayerNorm(Norm):
    """(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, on each run of len(weight) values."""

    bias: Floats

    def reference(self, run: Evaluation) -> Floats:
        runs = run[self.x].reshape(-1, len(self.weight))
        normed = rms_norm(runs - runs.mean(axis=1, keepdims=True), self.weight, self.eps)
        return (normed + self.bias).reshape(-1, self.width)


@node
class Add(Op):
    """(x + y * y_scale) * scale. For a residual connection x is the stream and y the branch."""

    x: Op
    y: Op
    y_scale: float = 1.0
    scale: float = 1.0

    @cached_property
    def width(self) -> int:
        return self.y.width

    @property
    def residual(self) -> Op:
        return self.x

    def reference(self, run: Evaluation) -> Floats:
        return (run[self.x] + run[self.y] * np.float32(self.y_scale)) * np.float32(self.scale)

    def lower(self, b: Builder) -> None:
        """The first norm of the sum is done with it."""
        following = next((user for user in b.users[self] if _spans_row(user) and not _is_branch_norm(b, user)), None)
        if isinstance(following, Norm):
            _launch(b, following, b.wanted(following), self.x, add=self, norm=following)
        else:
            _launch(b, self, b.wanted(self) & AS_Q8, self.x, add=self)


@node
class Gate(Op):
    """activation(gate) * x. Where the gates are fewer, each has a run of values."""

    x: Op
    gate: Op
    activation: Activation

    @cached_property
    def width(self) -> int:
        return self.x.width

    def reference(self, run: Evaluation) -> Floats:
        return activate(run[self.gate], self.activation).repeat(self.width // self.gate.width, axis=1) * run[self.x]

    def lower(self, b: Builder, result: Op | None = None) -> None:
        """With `result`, as the last part of that operation."""
        _launch_gate(b, result or self, self.gate, self.activation, self.x)


@node
class Activate(Op):
    """activation(x)."""

    x: Op
    activation: Activation

    @cached_property
    def width(self) -> int:
        return self.x.width

    def reference(self, run: Evaluation) -> Floats:
        return activate(run[self.x], self.activation)

    def lower(self, b: Builder) -> None:
        _launch_gate(b, self, self.x, self.activation)


def rms_norm(x: Floats, weight: Floats | None, eps: float) -> Floats:
    """Each run of len(weight) values."""
    if weight is None:
        return x
    runs = x.reshape(-1, len(weight))
    return (runs / np.sqrt(np.mean(runs * runs, axis=1, keepdims=True) + eps) * weight).reshape(x.shape)


def convert(b: Builder, op: Op, source: Op, forms: int, *, head: bool = False) -> None:
    """Copies or quantises a value whose own kernel could not. If `head`, only the tokens that the head takes."""
    _launch(b, op, forms, source, head=head)


def gate_kernel(
    config: KernelConfig, width: int, activation: Activation, forms: int, run: int = 1, *, gated: bool = True
) -> Kernel:
    constants = {"WIDTH": width, "SIZE": GATE_SIZE, "RUN": run, "FORMS": forms, "GATED": gated}
    return library.kernel(config, "gate", ACTIVATION=f"ACTIVATION_{activation}", **constants)


def _launch_gate(b: Builder, op: Op, gate: Op, activation: Activation, x: Op | None = None) -> None:
    forms, groups = b.wanted(op), -(-op.width // GATE_SIZE)
    kernel = gate_kernel(b.config, op.width, activation, forms, op.width // gate.width, gated=x is not None)
    b.launch(kernel, [*b.floats(x), *b.floats(gate), *b.result(op, forms)], lambda n: (groups, n.tokens, 1))


def _spans_row(op: Op) -> bool:
    return isinstance(op, Norm) and len(op.weight) == op.width


def _is_branch_norm(b: Builder, op: Op) -> bool:
    """Whether this is an RMS norm that only feeds a sum, whose kernel then does it."""
    users = b.users[op]
    only_added = len(users) == 1 and isinstance(users[0], Add) and users[0].y is op
    return _spans_row(op) and not isinstance(op, LayerNorm) and only_added and op not in b.graph.outputs.values()


def _launch(
    b: Builder, op: Op, forms: int, x: Op, add: Add | None = None, norm: Norm | None = None, head: bool = False
) -> None:
    size = len(norm.weight) if norm else op.width
    branch = add.y if add and isinstance(add.y, Norm) and _is_branch_norm(b, add.y) else None
    bias = norm.bias if isinstance(norm, LayerNorm) else None
    stages = {"ADD": bool(add), "BRANCH_NORM": bool(branch), "NORM": bool(norm), "HEAD": head}
    stages["CENTRED"] = bias is not None
    offered = AS_FLOATS | AS_Q8 if forms and b.config.in_groups else forms  # one build serves decode and prefill
    kernel = library.kernel(b.config, "norm", b.config.lanes_for(size // 32), SIZE=size, FORMS=offered, **stages)
    arguments: list[Argument] = [b.program.step, *b.floats(x), *b.floats(branch.x if branch else add and add.y)]
    arguments += [b.constant(branch.weight), float(branch.eps)] if branch else [b.nothing, 0.0]
    if add:
        stream = b.new_floats(add)
        arguments += [float(add.y_scale), float(add.scale), stream.buffer, stream.stride]
    else:
        arguments += [0.0, 0.0, b.nothing, 0]
    arguments += [b.constant(norm.weight), b.constant(bias), float(norm.eps)] if norm else [b.nothing, b.nothing, 0.0]
    runs = op.width // size
    b.launch(kernel, arguments + b.result(op, forms), lambda n: (runs, n.tokens, 1))
