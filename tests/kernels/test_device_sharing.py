"""Several graphs on one device, named inputs and outputs, and host work in the middle of a step."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.backends import on_paths, open_path
from support.op_checks import INPUT_ROWS, exact_inputs, random_tensor, worst_error

from mobile_llm.compiler import ops
from mobile_llm.compiler.batch import Batch, Extension, SequenceState
from mobile_llm.graph import Graph

pytestmark = on_paths("native", slow=["generic"])


def run(executable, rows):
    batch = Batch([Extension(SequenceState(), [0] * len(rows))], prefill=True, inputs={"x": rows})
    return executable.run(batch, executable.new_cache())


def test_a_second_graph_reads_the_first_one_s_weights_and_can_be_freed(path):
    if path.startswith("arm"):
        pytest.skip("the emulator holds one program")
    rng = np.random.default_rng(0)
    x, shared, own = exact_inputs(64, rng), random_tensor(Type.F16, 96, 64, rng), random_tensor(Type.F16, 5, 96, rng)
    first = open_path(ops.with_head(ops.Matmul(x, (shared,)), random_tensor(Type.F16, INPUT_ROWS, 96, rng)), path)
    first.submit([1, 2], 1)
    logits = first.logits(0)

    middle = ops.Matmul(ops.Input("x", 64), (shared,))
    graph = Graph({"middle": middle, "y": ops.Matmul(middle, (own,))}, buckets=(128,))
    program = first.device.compile(graph, 128, "f16")
    weights = [{buffer for buffer in each.buffers if buffer.role == "weights"} for each in (first.program, program)]
    assert (len(weights[1] & weights[0]), len(weights[1] - weights[0]), list(program.buckets)) == (1, 1, [128])

    second, rows = first.device.load(program), x.table.floats()
    outputs = run(second, rows)
    assert worst_error(outputs["middle"], rows @ shared.floats().T) < 3e-5
    assert worst_error(outputs["y"], rows @ shared.floats().T @ own.floats().T) < 3e-5
    second.close()
    assert not (weights[1] - weights[0]) & first.runner._memory.keys()
    first.submit([2], 1)
    np.testing.assert_array_equal(first.logits(0), logits)


def test_the_host_can_work_between_two_launches(path):
    ones = np.ones(32, np.float32)
    normed = ops.Norm(ops.Input("x", 32), ones, 0.0)
    backend = open_path(Graph({"normed": normed, "y": ops.Gate(normed, normed, "none")}), path)
    place, _ = backend.program.outputs["normed"]

    def triple(runner):
        runner.write(place.buffer, 3 * runner.read(place.buffer, 0, 4 * 32).view(np.float32))

    backend.program.buckets[backend.chunk].body[-1].before = triple
    np.testing.assert_allclose(run(backend.executable, 5 * ones[None])["y"], 9 * ones[None], rtol=1e-6)
