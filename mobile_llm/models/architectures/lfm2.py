"""LFM2 and LFM2.5: gated short convolutions, with attention only in the layers that have KV heads."""

from mobile_llm.compiler.ops import Conv, Gate
from mobile_llm.graph import Graph, Op
from mobile_llm.models.layers import Layer, attention, decoder, feed_forward, linear, qk_norms
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import MAX_TAPS, Block, Source


def build(model: Source, feed: Layer = feed_forward) -> Graph:
    rope = read_rope(model, neox=True)

    def mix(block: Block, x: Op) -> Op:
        if block.kv_heads:
            return attention(block, x, rope, window=model.window(), **qk_norms(block))
        return short_convolution(model, block, x)

    return decoder(model, mix, feed, output_norm="token_embd_norm")


def short_convolution(model: Source, block: Block, x: Op) -> Op:
    width, taps = model.width, model.count("shortconv.l_cache", least=2, most=MAX_TAPS)
    gate_in, gate_out, signal = linear(block, x, {"shortconv.in_proj": 3 * width}).split(width, width, width)
    convolved = Conv(Gate(signal, gate_in, "none"), block.floats("shortconv.conv.weight", width, taps))
    return linear(block, Gate(convolved, gate_out, "none"), {"shortconv.out_proj": width})
