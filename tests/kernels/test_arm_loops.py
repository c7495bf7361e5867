"""The Arm model, and what clang makes of the matrix kernels. Their values are checked on the "arm" paths."""

import pytest
from support.programs import need

from mobile_llm.kernels import cpu
from tools import arm_cycles, arm_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("core", "product", "size"), [("cortex-a720", "smmla", 32), ("neoverse-n1", "sdot", 16)])
def test_the_model_counts_every_product_of_a_layer(core, product, size):
    need(arm_model.MCA)
    config = next(config for config in cpu.CONFIGS if config.dot == arm_cycles.CORES[core])
    paths = arm_cycles.Layer(config, "1B", "Q4_0", attention=False).paths(512)
    products = sum(count * sum(line.startswith(product) for line in path) for path, count in paths.items())
    assert products * size == pytest.approx(512 * arm_cycles.multiply_adds("1B"), rel=1e-3)
    assert 0.7 < products / 2 / sum(arm_model.cycles(paths, core).values()) < 1  # these cores issue two a cycle
