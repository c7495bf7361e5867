"""The feed-forward of a mixture of experts."""

from dataclasses import replace

import numpy as np

from mobile_llm.compiler.ops import Activation, Add, Experts, Gate, GatedMatmul, Matmul
from mobile_llm.compiler.ops.experts import Gating
from mobile_llm.graph import Op
from mobile_llm.models.layers import feed_forward, linear
from mobile_llm.models.source import Block, Source

MAX_EXPERTS, MAX_USED = 512, 32
GATINGS: dict[int, Gating] = {1: "softmax", 2: "sigmoid"}


def mixture(model: Source, block: Block, x: Op) -> Op:
    """The routed experts, and any shared one, which may have a gate. A layer without a router is dense."""
    if not block.has("ffn_gate_inp.weight"):
        return feed_forward(block, x)
    count = expert_count(model)
    router = linear(block, x, {"ffn_gate_inp": count})
    if not block.has("ffn_up_shexp.weight"):
        return routed(model, block, x, router)
    up = block.tensor("ffn_up_shexp.weight", None, x.width)
    hidden = GatedMatmul(x, block.tensor("ffn_gate_shexp.weight", *up.shape), up, "silu")
    shared = linear(block, hidden, {"ffn_down_shexp": x.width})
    if not block.has("ffn_gate_inp_shexp.weight"):
        return Add(routed(model, block, x, router), shared)
    name = "ffn_gate_inp_shexp.weight"  # a row, which converters write with one axis or two
    row = block.tensor(name, *[1] * (len(block.file.tensors[block.prefix + name].shape) > 1), x.width)
    bias = None if router.bias is None else np.pad(router.bias, (0, 1))
    logits, gate = Matmul(x, (*router.weights, replace(row, shape=(1, x.width))), bias).split(count, 1)
    return Add(routed(model, block, x, logits), Gate(shared, gate, "sigmoid"))


def expert_count(model: Source) -> int:
    return model.count("expert_count", most=MAX_EXPERTS)


def routed(model: Source, block: Block, x: Op, logits: Op, activation: Activation = "silu") -> Experts:
    count, used = logits.width, model.per_layer("expert_used_count")[block.index]
    if not 1 <= used <= min(count, MAX_USED):
        raise model.absurd("expert_used_count", used, f"from 1 to {min(count, MAX_USED)}")
    if (gating := model.get("expert_gating_func", int, 0) or 1) not in GATINGS:
        raise model.absurd("expert_gating_func", gating, "1 (softmax) or 2 (sigmoid)")

    down = block.tensor("ffn_down_exps.weight", count, x.width, None)
    if block.has("ffn_gate_up_exps.weight"):
        gate = up = block.tensor("ffn_gate_up_exps.weight", count, 2 * down.cols, x.width)
    else:
        gate, up = (block.tensor(f"ffn_{name}_exps.weight", count, down.cols, x.width) for name in ("gate", "up"))

    scales = np.full(count, model.number("expert_weights_scale", 0.0) or 1.0, np.float32)
    if block.has("ffn_down_exps.scale"):
        scales *= block.floats("ffn_down_exps.scale", count)
    bias = block.floats("exp_probs_b.bias", count) if block.has("exp_probs_b.bias") else None
    normalised = model.get("expert_weights_norm", bool, True)
    return Experts(x, logits, gate, up, down, used, scales, activation, GATINGS[gating], normalised, bias)
