"""EmbeddingGemma: Gemma 3 with attention in both directions. The sliding window is centred on each token."""

from mobile_llm.graph import Op
from mobile_llm.models.architectures.gemma2 import layer
from mobile_llm.models.embedders.layers import attention
from mobile_llm.models.layers import embed, norm, qk_norms
from mobile_llm.models.rope import local_rope, read_rope
from mobile_llm.models.source import MAX_POSITION, Block, Source


def build(model: Source) -> Op:
    far, near = read_rope(model, neox=True), local_rope(model, model.head_size)
    sliding, reach = model.sliding(6), model.count("attention.sliding_window", least=2, most=MAX_POSITION) // 2

    def attend(block: Block, x: Op) -> Op:
        rope, window = (near, reach) if sliding[block.index] else (far, None)
        return attention(block, x, rope, window=window, **qk_norms(block))

    x: Op = embed(model, model.width**0.5)
    for block in model.blocks:
        x = layer(block, x, attend)
    return norm(model, "output_norm", x)
