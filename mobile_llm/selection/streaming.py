"""How many of a mixture's experts stay in memory, and what the user is told about the others."""

from dataclasses import replace

from mobile_llm.compiler.ops import Experts
from mobile_llm.compiler.packing import packed_row_bytes
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Graph
from mobile_llm.runtime.kernel_executable import KernelExecutable
from mobile_llm.selection import budget
from mobile_llm.selection.request import Request
from mobile_llm.selection.targets import cpu_targets

MB = 10**6
WORKING_BYTES = 48 * MB  # of `memory` are left for the reads' buffers and the rows of a prompt's choices
SPARED_SHARE = 0.85  # of the room that is left for experts; a cache that took it all would get Termux killed


def within_memory(request: Request) -> Request:
    """With a graph whose experts stream, if they would not fit `memory` or else the RAM."""
    graph, layers = request.graph, _layers(request.graph)
    if request.device == "numpy" or not (layers or request.memory):
        return request
    experts, weights = sum(budget.bytes_of(op.matrices) for op in layers), budget.bytes_of({*graph.matrices})
    slot = sum(matrix.rows // op.stored * packed_row_bytes(matrix) for op in layers for matrix in op.matrices)
    rooms = []
    if request.memory and request.memory * MB < weights:
        if request.memory * MB < (least := weights - experts + slot):
            why = "for the weights that cannot stream" if layers else "as it has no experts that could stream"
            raise MobileLLMError(
                f"The model needs {-(-least // MB)} MB {why}, but memory is {request.memory:g} MB.\n"
                "Raise --memory, or choose a smaller model."
            )
        rooms.append(request.memory * MB - min(request.memory * MB / 8, WORKING_BYTES) - (weights - experts))
    if layers and not request.ignore_memory:
        others = request.bytes_at(cpu_targets()[0], request.context) - experts
        if (room := budget.room_on(None).nbytes - others) < experts:
            rooms.append(room if request.memory else room * SPARED_SHARE)
    if not rooms:
        return request
    return replace(request, graph=replace(graph, cached_experts=max(1, int(min(rooms) // slot))))


def notice(graph: Graph, executable: KernelExecutable) -> str | None:
    """The figure is for routes that are random; real ones repeat, and read less."""
    if not (executable.experts and graph.cached_experts):
        return None
    layers, speed = _layers(graph), executable.experts.probe(executable.runner)
    missed = sum(op.weight_bytes * max(0, 1 - graph.cached_experts / op.count) for op in layers)
    return (
        f"Only {graph.cached_experts} of each layer's {layers[0].count} experts fit in memory, so the rest stream from "
        f"storage: expect up to {missed / MB:.0f} MB and {1000 * missed / speed:.0f} ms more for each token."
    )


def _layers(graph: Graph) -> list[Experts]:
    return [op for op in graph.ops if isinstance(op, Experts)]
