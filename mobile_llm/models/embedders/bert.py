"""BERT: learned positions, LayerNorm after each sum, and a plain feed-forward layer with GELU."""

from mobile_llm.compiler.ops import Activate
from mobile_llm.graph import Op
from mobile_llm.models.embedders.layers import post_norm_encoder
from mobile_llm.models.layers import linear
from mobile_llm.models.source import Block, Source


def build(model: Source) -> Op:
    positions = model.floats("position_embd.weight", model.trained_context, model.width)
    return post_norm_encoder(model, positions, None, feed_forward)


def feed_forward(block: Block, x: Op) -> Op:
    return linear(block, Activate(linear(block, x, {"ffn_up": block.hidden}), "gelu_erf"), {"ffn_down": x.width})
