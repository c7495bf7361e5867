"""Metadata that changes what a model computes. A file is refused if it sets a key that its architecture never read."""

import numpy as np

from mobile_llm.compiler.ops import Experts, Gate, GatedMatmul
from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Graph
from mobile_llm.models.source import ANOTHER_FILE, ANOTHER_MODEL, Source
from mobile_llm.weights.gguf_file import GGUFFile

# Keys after the architecture's name, by the values with which they change nothing.
NEUTRAL: dict[tuple[object, ...], str] = {
    (0,): """attention.clamp_kqv attention.max_alibi_bias attention.qk_clip attention.scale attention.temperature_scale
        attention.shared_kv_layers attention.kv_lora_rank attention.q_lora_rank attention.value_expert_count
        attention.xsa_epsilon attention.log_scale_alpha attn_logit_softcapping final_logit_softcapping
        final_logit_sigmoid_capping router_logit_softcapping swiglu_clamp swiglu_clamp_exp swiglu_clamp_shexp swin_norm
        use_parallel_residual rescale_every_n_layers expert_latent_length moe_latent_size expert_group_scale
        attn_res.block_size""",
    (0, 1): """attention.output_scale attention.value_scale embedding_scale residual_scale logit_scale num_loops
        loop.count expert_group_count hyper_connection.count rope.scaling.alpha""",
    (1,): "attention.rope_pattern",
    (-1, 1): "rope.scaling.yarn_ext_factor",
}
NEUTRAL_VALUES = {key: values for values, keys in NEUTRAL.items() for key in keys.split()}
ACTIVATIONS = dict.fromkeys(["silu", "swish", "swiglu"], "silu")
ACTIVATIONS |= dict.fromkeys(["gelu", "geglu", "gelu_new", "gelu_pytorch_tanh"], "gelu")


def refuse_rotated(file: GGUFFile) -> None:
    """PrismML's keys describe transforms that were folded into the weights."""
    if key := next((key for key in file.metadata if key.startswith("prism.hadamard.")), None):
        raise MobileLLMError(
            f"{file.path} has Hadamard-rotated weights ({key[:80]!r}), which are not supported. {ANOTHER_FILE}"
        )


def refuse_unread(model: Source, graph: Graph) -> None:
    for key, neutral in NEUTRAL_VALUES.items():
        if key not in model.keys_read:
            value = model.get(key, (bool, int, float, np.ndarray), neutral[0])
            if not np.isin(value, np.array(neutral)).all():
                raise model.refusal(
                    f"sets {model.architecture}.{key}, which changes the arithmetic in a way that is not supported",
                    ANOTHER_MODEL,
                )
    activation = model.get("hidden_activation", str, None)
    computed = {op.activation for op in graph.ops if isinstance(op, Experts | Gate | GatedMatmul)}
    if activation and ACTIVATIONS.get(activation) not in computed:
        raise model.refusal(f"uses the activation {activation[:80]!r}, which is not supported here", ANOTHER_MODEL)
