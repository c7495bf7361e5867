"""Gemma 3: the whole picture as one square through SigLIP, averaged down to 256 tokens."""

import numpy as np
from gguf import GGMLQuantizationType

from mobile_llm.compiler.ops import Input, Matmul
from mobile_llm.images.tiles import whole
from mobile_llm.models import vit
from mobile_llm.models.layers import norm
from mobile_llm.weights.tensor import Tensor

ARCHITECTURES = ("gemma3",)


def build(model: vit.VisionSource) -> vit.Projector:
    merge = model.merge(4)
    stored = model.tensor("mm.input_projection.weight", model.width, None)  # unlike all others, [inputs, outputs]
    values = np.ascontiguousarray(stored.floats().T)
    projection = Tensor.from_array(stored.name, GGMLQuantizationType.F32, values.shape, values)
    return vit.projector(
        model,
        encoder=vit.encoder(model, vit.embed_patches(model)),
        inputs=vit.fixed_positions(model, merge),
        join=vit.averaged,
        merger=Matmul(norm(model, "mm.soft_emb_norm", Input("merged", model.width)), (projection,)),
        layout=lambda size, detail: ["\n\n<start_of_image>", whole((model.side, model.side)), "<end_of_image>\n\n"],
        marker="<start_of_image>",
        placeholder="<image_soft_token>",
        merge=merge,
        filter="bilinear",
    )
