"""Nomic BERT: BERT with RoPE in place of learned positions, and SwiGLU."""

import numpy as np

from mobile_llm.graph import Op
from mobile_llm.models.embedders import DEFAULT_CONTEXT
from mobile_llm.models.embedders.layers import post_norm_encoder
from mobile_llm.models.layers import feed_forward
from mobile_llm.models.rope import read_rope
from mobile_llm.models.source import Source


def build(model: Source) -> Op:
    no_positions = np.zeros((model.context or DEFAULT_CONTEXT, model.width), np.float32)
    return post_norm_encoder(model, no_positions, read_rope(model, neox=True), feed_forward)
