"""The attention kernels, specialised for a layer. cache.cl and ops/attention.cl explain the constants."""

from dataclasses import dataclass

from mobile_llm.kernels.abi import PAGE
from mobile_llm.kernels.config import AttentionShape, KernelConfig, round_up
from mobile_llm.kernels.library import simple
from mobile_llm.kernels.source import CL, Kernel, defines, read

KV_BITS = {"f16": 16, "q8_0": 8, "q4_0": 4}


@dataclass(frozen=True)
class Heads:
    """What the attention kernels of a layer are specialised for."""

    size: int
    sharing: int  # query heads to a KV head
    kv: str
    pairs: int
    neox: bool
    q_norm: bool
    k_norm: bool
    v_norm: bool
    softcap: bool


def padded_head(config: KernelConfig, size: int, kv: str) -> int:
    return round_up(size, max(32, 2 * config.vector) if kv == "q4_0" else 32)


def page_bytes(padded: int, kv: str) -> int:
    """Of one KV head."""
    return 2 * PAGE * (padded * KV_BITS[kv] // 8 + (0 if kv == "f16" else padded // 16))


def partial_floats(padded: int) -> int:
    return padded + 16


def _cache(config: KernelConfig, heads: Heads) -> str:
    constants = {
        "HEAD_SIZE": heads.size,
        "PADDED": padded_head(config, heads.size, heads.kv),
    }
    constants |= {"KV_BITS": KV_BITS[heads.kv], "PAIRS": heads.pairs, "NEOX": heads.neox}
    return defines(constants | {"K_NORM": heads.k_norm, "V_NORM": heads.v_norm}) + read(CL / "cache.cl")


def store(config: KernelConfig, heads: Heads) -> Kernel:
    return simple(config, "attention_store", _cache(config, heads), TOKENS=config.store_tokens)


def attention(config: KernelConfig, heads: Heads, shape: AttentionShape, *, stores: bool) -> Kernel:
    return simple(
        config,
        "attention",
        _cache(config, heads),
        shape.lanes,
        SHARING=heads.sharing,
        Q_NORM=heads.q_norm,
        SOFTCAP=heads.softcap,
        HEADS=shape.heads,
        TOKENS=shape.tokens,
        TOGETHER=-(-shape.heads * shape.tokens // shape.passes),
        CHUNK=shape.chunk,
        UNROLL=shape.unroll,
        MIX_UNROLL=shape.mix_unroll,
        STORES=stores,
        PARTIAL=partial_floats(padded_head(config, heads.size, heads.kv)),
    )
