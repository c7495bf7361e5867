"""Whether a model fits, known before anything is allocated: running out of RAM kills all of Termux."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from mobile_llm.compiler.evaluation import SLICE_WEIGHTS
from mobile_llm.compiler.ops import Experts
from mobile_llm.compiler.packing import packed_row_bytes
from mobile_llm.compiler.program import SLACK, Program
from mobile_llm.device import ram
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Graph, KVType, Op
from mobile_llm.kernels.abi import PAGE
from mobile_llm.runtime import numpy_executable
from mobile_llm.selection.targets import Target
from mobile_llm.weights.quants.layout import is_widened
from mobile_llm.weights.tensor import Tensor

HEADROOM = 128 << 20  # of RAM, for the tokenizer, the driver and a reply
OVERRIDE = "--ignore-memory (ignore_memory=True) loads it anyway"


class Room(NamedTuple):
    nbytes: int
    phrase: str  # with {} for the size


class TooLarge(MobileLLMError):
    """The message has the size needed, and then a context that would fit and the override."""

    @classmethod
    def of(cls, nbytes: int, room: Room, context: int, fitting: int, kv: KVType) -> Self:
        step = "No context would fit: close other apps or choose a smaller model"
        if fitting:
            step = f"A context of {fitting} would fit (--context)" + ", or more with --kv q8_0" * (kv == "f16")
        have = room.phrase.replace("{}", _size(room.nbytes))
        return cls(f"The model needs {_size(nbytes)} with a context of {context}, but {have}.\n{step}; {OVERRIDE}.")


def room_on(target: Target | None, held_bytes: int = 0) -> Room:
    """`held_bytes` of RAM are in use, but would be given up. A discrete GPU needs only its own memory."""
    rooms = []
    if _uses_ram(target):
        rooms.append(Room(max(0, ram.obtainable_bytes() + held_bytes - HEADROOM), "{} of RAM is free for it"))
    if target and target.profile and target.on_gpu:
        rooms.append(Room(target.profile.global_bytes, f"{target.place} has {{}}"))
    return min(rooms)


def longest_context(room: Room, below: int, bytes_at: Callable[[int], int]) -> int:
    """0 if none fits."""
    return PAGE * bisect_right(range(PAGE, min(below, 1 << 30), PAGE), room.nbytes, key=bytes_at)


def require_numpy(graph: Graph, context: int, kv: KVType) -> None:
    """NumPy holds the caches and a few slices of weights; it keeps more weights only where there is room."""
    fixed = 4 * 4 * SLICE_WEIGHTS + 4 * numpy_executable.CHUNK * graph.ops[-1].width

    def needed(positions: int) -> int:
        states = numpy_executable.state_buffers(graph.states, positions, kv).values()
        return fixed + sum(state.buffer.nbytes for state in states)

    if needed(context) > (room := room_on(None)).nbytes:
        raise TooLarge.of(needed(context), room, context, longest_context(room, context, needed), kv)


def program_bytes(program: Program) -> int:
    return sum(buffer.nbytes + SLACK for buffer in program.buffers)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.rows * packed_row_bytes(tensor) for tensor in tensors)


def token_bytes(op: Op) -> int:
    """Of its matrices, as they are held, that one token meets."""
    return bytes_of(op.matrices) * op.used // op.stored if isinstance(op, Experts) else bytes_of(op.matrices)


def weights_in(graph: Graph) -> int:
    return sum(matrix.rows * matrix.cols for matrix in graph.matrices)


def shapes_of(graph: Graph) -> list[object]:
    """What decides a model's speed, for a key."""
    streams = ["streams"] * (graph.cached_experts is not None)
    return [len(graph.ops), *streams, *((int(matrix.type), matrix.shape) for matrix in graph.matrices)]


def widening_notice(graph: Graph) -> str | None:
    wider = [matrix for matrix in dict.fromkeys(graph.matrices) if is_widened(matrix.type)]
    if not wider:
        return None
    names = ", ".join(sorted({matrix.type.name for matrix in wider}))
    held, stored = bytes_of(wider), sum(matrix.nbytes for matrix in wider)
    return (
        f"Weights in {names} are widened as they load: {_size(held)} of memory in place of {_size(stored)}. "
        "A Q2_K, Q3_K or Q4_0 file keeps its size."
    )


def crowding_notice(target: Target, nbytes: int) -> str | None:
    """For a program that fits only once Android has closed other apps."""
    free = max(0, ram.available_bytes() - HEADROOM)
    if not (_uses_ram(target) and free < nbytes <= ram.obtainable_bytes() - HEADROOM):
        return None
    return f"The model needs {_size(nbytes)} and {_size(free)} is free, so Android may close apps in the background."


def _uses_ram(target: Target | None) -> bool:
    return target.profile.shares_ram if target and target.profile else True


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.{0 if nbytes >= 1e7 else 1}f} MB"
