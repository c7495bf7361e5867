"""A device in use: one queue and one pool of weights, for all the graphs of a model."""

from mobile_llm.compiler import compile_graph
from mobile_llm.compiler.program import Program
from mobile_llm.graph import Graph, KVType
from mobile_llm.runtime.executable import Info
from mobile_llm.runtime.kernel_executable import KernelExecutable
from mobile_llm.runtime.kv_cache import first_pages
from mobile_llm.runtime.runner import Progress, Runner, no_progress


class Device:
    """It takes its runner over, and closes it with the last executable."""

    def __init__(self, runner: Runner, info: Info) -> None:
        self.runner, self.info = runner, info
        self._loaded: list[Program] = []

    def compile(self, graph: Graph, context: int, kv: KVType) -> Program:
        """A further graph, which reads the very weights and states that it has in common with the first."""
        first = self._loaded[0]
        return compile_graph(graph, first.config, context, kv, self.runner.max_alloc, pool=first.pool)

    def load(self, program: Program, progress: Progress = no_progress) -> KernelExecutable:
        """Build its kernels, and make and fill those of its buffers that the device does not have yet."""
        sizes = {buffer: buffer.nbytes for buffer in program.buffers}
        sizes |= {state.buffer: first_pages(state) * state.page_bytes for state in program.states}
        self._loaded.append(program)
        try:
            self.runner.build(program.launches, progress)
            self.runner.allocate(sizes, progress)
        except BaseException:
            self.unload(program)
            raise
        return KernelExecutable(self, program)

    def unload(self, program: Program) -> None:
        """Free what no other program uses."""
        self._loaded = [other for other in self._loaded if other is not program]
        if not self._loaded:
            self.runner.close()
            return
        needed = {buffer for other in self._loaded for buffer in other.buffers}
        self.runner.release(program.launches, [buffer for buffer in program.buffers if buffer not in needed])
