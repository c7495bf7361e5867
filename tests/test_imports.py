"""Imports point one way, and what a phone may lack is not imported until it is used."""

import ast
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each may import those after it. The vendors' folders are part of the kernels.
LAYERS = ["cli", "server", "apps", "engine", "power", "text", "models", "images", "selection", "runtime", "compiler"]
LAYERS += ["kernels", "graph", "device", "weights", "disk_cache", "storage", "errors"]
OPTIONAL = {"pyopencl", "psutil", "PIL"}
SOURCES = sorted(path.relative_to(ROOT) for top in ("mobile_llm", "kernels_*") for path in ROOT.glob(f"{top}/**/*.py"))


def depth(module):
    """The package's front door stands at the top, with the command line."""
    top, _, rest = module.partition(".")
    layer = "kernels" if top.startswith("kernels_") else rest.partition(".")[0]
    return LAYERS.index(layer) if layer in LAYERS else 0


def imported(nodes, package):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def faults(path, source):
    tree, package = ast.parse(source), ".".join(path.parent.parts)
    own = depth(".".join(path.with_suffix("").parts))
    ours = [name for name in imported(ast.walk(tree), package) if name.startswith(("mobile_llm", "kernels_"))]
    upward = [name for name in ours if depth(name) < own and not name.endswith(".__version__")]
    return upward + [name for name in imported(tree.body, package) if name.partition(".")[0] in OPTIONAL]


def test_imports_point_down():
    assert len(SOURCES) > 50
    assert {str(path): found for path in SOURCES if (found := faults(path, (ROOT / path).read_text()))} == {}


@pytest.mark.parametrize(
    "source",
    ["from mobile_llm import LLM", "def f():\n import mobile_llm.text", "from ..kernels import x", "import pyopencl"],
)
def test_a_wrong_import_is_noticed(source):
    assert faults(Path("mobile_llm/device/new.py"), source)
