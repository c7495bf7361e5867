"""What clang makes of the matrix kernels for Arm. Their values are checked wherever a test has an "arm" path."""

import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.backends import open_path
from support.op_checks import exact_inputs, graph_with, random_tensor

from mobile_llm.compiler import ops

pytestmark = pytest.mark.slow
TYPES = (Type.Q4_0, Type.Q8_0, Type.Q4_K, Type.Q6_K)


def product_loop(assembly, kernel, product):
    """The instructions of a kernel's smallest loop that has the product."""
    body = re.search(rf"^{kernel}_k\d+:(.*?)^\.Lfunc_end", assembly, re.DOTALL | re.MULTILINE)[1]
    loops = re.findall(r"^(\.LBB\w+):(?=(.*?)^\t[bct]\S*\t[^\n]*\1\n)", body, re.DOTALL | re.MULTILINE)
    return min((re.findall(r"^\t([a-z].*)", loop, re.MULTILINE) for _, loop in loops if product in loop), key=len)


@pytest.mark.parametrize(("form", "in_prefill"), [("dotprod", "sdot"), ("i8mm", "smmla")])
def test_loops_hold_the_dot_products_and_spill_nothing(form, in_prefill):
    rng = np.random.default_rng(0)
    x = exact_inputs(2048, rng)
    graph = graph_with([ops.Matmul(x, (random_tensor(type, 64, 2048, rng),)) for type in TYPES])
    assembly = (open_path(graph, f"arm:{form}").runner.folder / "kernels.s").read_text()
    for type in TYPES:
        for job, product in (("matvec", "sdot"), ("matmul", in_prefill)):
            loop = product_loop(assembly, f"{job}_{type.name}", product)
            products = sum(line.startswith(product) for line in loop)
            assert len(loop) <= products * (9 if type == Type.Q6_K else 5), (job, type.name)
            assert not [line for line in loop if "Spill" in line], (job, type.name)
