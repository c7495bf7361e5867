"""Norms, sums and gates."""

from mobile_llm import graph as ops
from mobile_llm.compiler.builder import Builder
from mobile_llm.compiler.program import Argument
from mobile_llm.graph import Op
from mobile_llm.kernels import library
from mobile_llm.kernels.library import AS_FLOATS, AS_RECORDS

GATE_SIZE = 512  # values of a group


def spans_row(op: Op) -> bool:
    return isinstance(op, ops.Norm) and len(op.weight) == op.width


def is_branch_norm(b: Builder, op: Op) -> bool:
    """Whether this is a norm that only feeds a sum, whose kernel then does it."""
    users = b.users[op]
    return spans_row(op) and len(users) == 1 and isinstance(users[0], ops.Add) and users[0].y is op


def norm(b: Builder, op: ops.Norm) -> None:
    if not is_branch_norm(b, op) and op not in b.bucket.floats and op not in b.bucket.records:
        in_blocks = spans_row(op) or len(op.weight) % 32 == 0
        _launch(b, op, b.wanted(op) if in_blocks else AS_FLOATS, op.x, norm=op)


def add(b: Builder, op: ops.Add) -> None:
    """The first norm of the sum is done with it."""
    following = next((user for user in b.users[op] if spans_row(user) and not is_branch_norm(b, user)), None)
    if isinstance(following, ops.Norm):
        _launch(b, following, b.wanted(following), op.x, add=op, norm=following)
    else:
        _launch(b, op, b.wanted(op) & AS_RECORDS, op.x, add=op)


def convert(b: Builder, op: Op, source: Op, forms: int, *, head: bool = False) -> None:
    """Copies or quantises a value whose own kernel could not."""
    _launch(b, op, forms, source, head=head)


def _launch(
    b: Builder, op: Op, forms: int, x: Op, add: ops.Add | None = None, norm: ops.Norm | None = None, head: bool = False
) -> None:
    size = len(norm.weight) if norm else op.width
    branch = add.y if add and isinstance(add.y, ops.Norm) and is_branch_norm(b, add.y) else None
    stages = {"ADD": bool(add), "BRANCH_NORM": bool(branch), "NORM": bool(norm), "HEAD": head}
    kernel = library.simple(b.config, "norm", "", b.config.lanes_for(size // 32), SIZE=size, FORMS=forms, **stages)
    arguments: list[Argument] = [b.program.step, *b.floats(x), *b.floats(branch.x if branch else add and add.y)]
    arguments += [b.constant(branch.weight), float(branch.eps)] if branch else [b.nothing, 0.0]
    if add:
        stream = b.new_floats(add)
        arguments += [float(add.y_scale), float(add.scale), stream.buffer, stream.stride]
    else:
        arguments += [0.0, 0.0, b.nothing, 0]
    arguments += [b.constant(norm.weight), float(norm.eps)] if norm else [b.nothing, 0.0]
    runs = op.width // size
    b.launch(kernel, arguments + b.result(op, forms), lambda count, _: (runs, count, 1))


def gate(b: Builder, op: ops.Gate) -> None:
    gate_into(b, op, op)


def gate_into(b: Builder, result: Op, op: ops.Gate) -> None:
    forms = b.wanted(result)
    sizes, groups = {"WIDTH": op.width, "SIZE": GATE_SIZE}, -(-op.width // GATE_SIZE)
    kernel = library.simple(b.config, "gate", ACTIVATION=f"ACTIVATION_{op.activation}", FORMS=forms, **sizes)
    arguments = [*b.floats(op.x), *b.floats(op.gate), *b.result(result, forms)]
    b.launch(kernel, arguments, lambda count, _: (groups, count, 1))
