"""The operations. Each file has one kind: its fields, its state, its NumPy reference and its lowering to launches."""

from mobile_llm.compiler.ops.activations import Activation
from mobile_llm.compiler.ops.attention import Attention, Cache
from mobile_llm.compiler.ops.clamp import Clamp
from mobile_llm.compiler.ops.conv import Conv
from mobile_llm.compiler.ops.delta_rule import DeltaRule
from mobile_llm.compiler.ops.embed import Embed, Input
from mobile_llm.compiler.ops.encoder_attention import EncoderAttention
from mobile_llm.compiler.ops.experts import Experts
from mobile_llm.compiler.ops.head import Head, with_head
from mobile_llm.compiler.ops.matmul import GatedMatmul, Matmul
from mobile_llm.compiler.ops.positions import Positions
from mobile_llm.compiler.ops.rope import Rope
from mobile_llm.compiler.ops.rowwise import Activate, Add, Gate, LayerNorm, Norm

__all__ = [
    "Activate",
    "Activation",
    "Add",
    "Attention",
    "Cache",
    "Clamp",
    "Conv",
    "DeltaRule",
    "Embed",
    "EncoderAttention",
    "Experts",
    "Gate",
    "GatedMatmul",
    "Head",
    "Input",
    "LayerNorm",
    "Matmul",
    "Norm",
    "Positions",
    "Rope",
    "with_head",
]
