"""Whether a model fits, known before anything is allocated: running out of RAM kills all of Termux."""

from bisect import bisect_right
from collections.abc import Callable, Iterable

from mobile_llm.compiler import compile_graph
from mobile_llm.compiler.evaluation import SLICE_WEIGHTS
from mobile_llm.compiler.packing import packed_row_bytes
from mobile_llm.compiler.program import SLACK, Program
from mobile_llm.device import ram
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Graph, KVType
from mobile_llm.kernels.abi import PAGE
from mobile_llm.kernels.gpu import LARGEST_BUFFER
from mobile_llm.runtime import numpy_executable
from mobile_llm.selection.targets import Target
from mobile_llm.weights.quants.layout import layout_of
from mobile_llm.weights.tensor import Tensor

HEADROOM = 128 << 20  # of RAM, for the tokenizer, the driver and a reply
LONGEST_LOWERED = 1 << 16  # positions; lowering makes tables that grow with the context
OVERRIDE = "--ignore-memory (ignore_memory=True) loads it anyway"


class TooLarge(MobileLLMError):
    """The message has the size needed, and then a context that would fit and the override."""


def program_within(target: Target, graph: Graph, context: int, kv: KVType) -> Program:
    """The target's program. TooLarge unless it fits."""

    def needed(positions: int) -> int:
        if positions <= LONGEST_LOWERED:
            return program_bytes(compile_graph(graph, target.config, positions, kv, LARGEST_BUFFER))
        half, whole = needed(LONGEST_LOWERED // 2), needed(LONGEST_LOWERED)
        return whole + (whole - half) * (positions - LONGEST_LOWERED) * 2 // LONGEST_LOWERED

    program = target.compile(graph, context, kv) if context <= LONGEST_LOWERED else None
    nbytes, rooms = program_bytes(program) if program else needed(context), []
    if target.profile is None or target.profile.shares_ram:
        rooms.append(_free_ram())
    if target.profile and target.on_gpu:
        rooms.append((target.profile.global_bytes, f"{target.place} has {{}}"))
    _require(nbytes, needed, context, kv, *min(rooms))
    return program or target.compile(graph, context, kv)


def require_numpy(graph: Graph, context: int, kv: KVType) -> None:
    """NumPy holds the caches and a few slices of weights; it keeps more weights only where there is room."""
    fixed = 4 * 4 * SLICE_WEIGHTS + 4 * numpy_executable.CHUNK * graph.ops[-1].width

    def needed(positions: int) -> int:
        states = numpy_executable.state_buffers(graph.states, positions, kv).values()
        return fixed + sum(state.buffer.nbytes for state in states)

    _require(needed(context), needed, context, kv, *_free_ram())


def program_bytes(program: Program) -> int:
    return sum(buffer.nbytes + SLACK for buffer in program.buffers)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.rows * packed_row_bytes(tensor) for tensor in tensors)


def shapes_of(graph: Graph) -> list[object]:
    """What decides a model's speed, for a key."""
    return [len(graph.ops), *((int(matrix.type), matrix.shape) for matrix in graph.matrices)]


def widening_notice(graph: Graph) -> str | None:
    wider = [matrix for matrix in graph.matrices if layout_of(matrix.type).type != matrix.type]
    if not wider:
        return None
    names = ", ".join(sorted({matrix.type.name for matrix in wider}))
    held, stored = bytes_of(wider), sum(matrix.nbytes for matrix in wider)
    return (
        f"The kernels lack {names}, so those weights run as {layout_of(wider[0].type).type.name}: "
        f"{_size(held)} of memory in place of {_size(stored)}. A Q4_0 or Q4_K_M file would be smaller and faster."
    )


def _free_ram() -> tuple[int, str]:
    return max(0, ram.available_bytes() - HEADROOM), "{} of RAM is free for it"


def _require(nbytes: int, needed: Callable[[int], int], context: int, kv: KVType, room: int, owner: str) -> None:
    if nbytes <= room:
        return
    contexts = range(PAGE, min(context, 1 << 30), PAGE)
    if fitting := bisect_right(contexts, room, key=needed):
        step = f"A context of {contexts[fitting - 1]} would fit (--context)" + ", or more with --kv q8_0" * (
            kv == "f16"
        )
    else:
        step = "No context would fit: close other apps or choose a smaller model"
    have = owner.replace("{}", _size(room))
    raise TooLarge(f"The model needs {_size(nbytes)} with a context of {context}, but {have}.\n{step}; {OVERRIDE}.")


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.{0 if nbytes >= 1e7 else 1}f} MB"
