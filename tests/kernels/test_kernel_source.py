"""What a GPU's driver is given: flat source that leads back to its templates, with nothing that Adreno gets wrong."""

import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from support.backends import config_and_runner
from support.mock_phone import ADRENO
from support.programs import need

from mobile_llm import models
from mobile_llm.apps.kernel_dump import dump_kernels
from mobile_llm.compiler import compile_graph
from mobile_llm.compiler.program import Launch, kernels_of
from mobile_llm.device.toolchain import BuildRefused
from mobile_llm.errors import MobileLLMError
from mobile_llm.kernels import families, gpu_products, templates
from mobile_llm.models.shapes import RandomFile
from mobile_llm.selection.targets import Target
from mobile_llm.weights.gguf_file import GGUFFile

FIXTURES = Path(__file__).parents[1] / "fixtures"


def program_of(config, file=None, kv="f16"):
    graph = models.load(file or RandomFile("1B", "Q4_K_M", layers=1, vocabulary=512)).graph
    return compile_graph(graph, config, 256, kv, 1 << 30)


def template_line(origin):
    file, number = origin.split(":")
    path = next(folder / file for folder in templates.FOLDERS if (folder / file).exists())
    return path.read_text().splitlines()[int(number) - 1]


@pytest.mark.parametrize("family", families.MODULES)
def test_a_program_is_one_function_with_no_macro(family):
    for kernel in kernels_of(program_of(families.configs(family, ADRENO)[0]).launches):
        lines = kernel.text.splitlines()
        assert [line[:6] for line in lines if not line.startswith(("#pragma", " ", "}"))] == ["kernel"], kernel.name
        assert not re.search(r"#(?!pragma)|\bulong\b|\bconvert_", kernel.text), kernel.name
        barriers = [origin for line, origin in zip(lines, kernel.origins, strict=True) if "barrier(" in line]
        assert all("sync" in template_line(origin) for origin in barriers)
        assert family != "baseline" or not (barriers or re.search(r"\b(u?int|float|u?char)[248]\b", kernel.text))


def vector_bit_operations(node):
    if node.get("opcode", "").rstrip("=") in ("&", "|", "^", "<<", ">>", "~"):
        yield from re.findall(r"\w+[248]$|ext_vector", node["type"]["qualType"])
    for inner in node.get("inner", ()):
        yield from vector_bit_operations(inner)


@pytest.mark.slow
def test_no_adreno_kernel_has_a_bit_operation_on_a_vector():
    need("clang")

    def found(text, name):
        flags = ["-x", "cl", "-cl-std=CL2.0", "-w", "-fsyntax-only", "-Dqcom_dot8_acc(a,b,c)=((int)(a+b)+c)"]
        dump = ["-Xclang", "-ast-dump=json", "-Xclang", f"-ast-dump-filter={name}"]
        tree = subprocess.run(["clang", *flags, *dump, "-"], input=text, capture_output=True, text=True, check=True)
        return list(vector_bit_operations(json.loads(tree.stdout)))

    assert found("kernel void probe(global uint4 *x) { x[0] |= x[1]; }", "probe")
    config = families.configs("adreno", ADRENO)[0]
    programs = [program_of(config), program_of(config, GGUFFile(FIXTURES / "qwen35.gguf"), "q4_0")]
    for kernel in kernels_of(launch for program in programs for launch in program.launches):
        if "few" not in kernel.name:  # the same template as for one token
            assert not found(kernel.text.replace(f" {kernel.name}(", " probe("), "probe"), kernel.name


def test_a_refused_build_names_the_template_and_its_line():
    config, runner = config_and_runner("mali")
    kernel = gpu_products.matmul(config)[0]
    broken = replace(kernel, text=kernel.text.replace("row_ratios = ", "row_ratios = unheard_of + "))
    with pytest.raises(BuildRefused, match="unheard_of") as refusal:
        runner.build([Launch(broken, [], lambda _: (1, 1, 1))], lambda *_: None)
    (origin,) = re.findall(r"^matmul, at (kernels_mali/matmul.cl:\d+)", str(refusal.value))
    assert "const float4 row_ratios = " in template_line(origin)


def test_a_dump_has_each_program_as_it_is_built(tmp_path):
    config = families.configs("adreno", ADRENO)[0]
    programs = {Target(config, ADRENO): (program := program_of(config))}
    dump_kernels(programs, tmp_path / "new")
    dumped = [path.read_text() for path in sorted((tmp_path / "new/adreno-qcom").glob("*.cl"))]
    assert dumped == [config.program(kernel) for kernel in kernels_of(program.launches)]
    with pytest.raises(MobileLLMError, match="cannot be written"):
        dump_kernels(programs, tmp_path / "new/adreno-qcom/options.txt")
