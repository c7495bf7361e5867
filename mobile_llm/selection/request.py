"""What is to be loaded, and what was chosen for it."""

from dataclasses import dataclass

from mobile_llm.compiler import compile_graph
from mobile_llm.compiler.program import Program
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Graph, KVType
from mobile_llm.kernels.gpu import LARGEST_BUFFER
from mobile_llm.selection import budget
from mobile_llm.selection.targets import Target

LONGEST_COMPILED = 1 << 16  # positions, before the size is known; compiling makes tables that grow with the context


@dataclass(frozen=True)
class Request:
    graph: Graph
    device: str
    kernels: str | None
    context: int
    kv: KVType
    ignore_memory: bool = False
    memory: float | None = None  # MB that the weights may take
    held_bytes: int = 0  # of RAM that this very model has now, and would give up

    def __post_init__(self) -> None:
        if self.kernels and (self.device == "numpy" or (self.device, self.kernels) == ("gpu", "cpu")):
            raise MobileLLMError(f"The {self.kernels} kernels cannot run with device {self.device}. Leave one out.")

    def compile(self, target: Target) -> Program:
        """The target's program. TooLarge unless it fits."""
        if self.ignore_memory:
            return target.compile(self.graph, self.context, self.kv)
        program = target.compile(self.graph, self.context, self.kv) if self.context <= LONGEST_COMPILED else None
        nbytes = budget.program_bytes(program) if program else self.bytes_at(target, self.context)
        room = budget.room_on(target, self.held_bytes)
        if nbytes > room.nbytes:
            fitting = budget.longest_context(room, self.context, lambda context: self.bytes_at(target, context))
            raise budget.TooLarge.of(nbytes, room, self.context, fitting, self.kv)
        return program or target.compile(self.graph, self.context, self.kv)

    def bytes_at(self, target: Target, context: int) -> int:
        if context <= LONGEST_COMPILED:
            return budget.program_bytes(compile_graph(self.graph, target.config, context, self.kv, LARGEST_BUFFER))
        half, whole = self.bytes_at(target, LONGEST_COMPILED // 2), self.bytes_at(target, LONGEST_COMPILED)
        return whole + (whole - half) * (context - LONGEST_COMPILED) * 2 // LONGEST_COMPILED


@dataclass(frozen=True)
class Choice:
    target: Target | None  # None for NumPy
    reason: str
    notice: str = ""  # for the user, unless all went well
    token_seconds: float | None = None  # of prefill on a GPU

    @property
    def on_gpu(self) -> bool:
        return bool(self.target and self.target.on_gpu)
