"""The attention kernels, specialised for a layer and shaped for a device. cl/attention explains the constants."""

from dataclasses import dataclass

from mobile_llm.kernels.abi import PAGE
from mobile_llm.kernels.config import FEW_TOKENS, KernelConfig, largest_divisor, power_of_two_below, round_up
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.kernels.source import CL, Kernel, defines, read

KV_BITS = {"f16": 16, "q8_0": 8, "q4_0": 4}
WITHOUT_INT8 = ("portable", "neon", "float")  # forms of the dot product that are no faster than floats
JOINED_UNITS = 32  # blocks of 32 values that a group of attention_join takes
CPU_TILE_FLOATS = 16384  # of a tile's queries, which lie on the thread's stack
GPU_QUERIES = 8  # the most of a decode group


@dataclass(frozen=True, kw_only=True)
class Heads:
    """What the attention kernels of a layer are specialised for."""

    size: int
    sharing: int  # query heads to a KV head
    kv: str = "f16"
    encoder: bool = False  # its keys and values are of one batch, with no page table
    pairs: int = 0  # that are rotated
    pair_distance: int = 1
    given_rotation: bool = False  # cosines and sines come for each token, and not from a rope table
    rope_axes: bool = False
    q_norm: bool = False
    k_norm: bool = False
    v_norm: bool = False
    softcap: bool = False

    def padded(self, config: KernelConfig) -> int:
        return round_up(self.size, max(32, 2 * config.vector) if self.kv == "q4_0" else 32)

    def position_bytes(self, config: KernelConfig) -> int:
        """Of one KV head's key and value."""
        padded = self.padded(config)
        return 2 * (padded * KV_BITS[self.kv] // 8 + (0 if self.kv == "f16" else padded // 16))

    def packed_words(self, config: KernelConfig) -> int:
        """Of one KV head's page as int8."""
        return (PAGE // 2 + 2) * self.padded(config) + 2 * PAGE + 16

    def partial_floats(self, config: KernelConfig) -> int:
        return self.padded(config) + 16


@dataclass(frozen=True)
class DecodeShape:
    """The constants of decode.cl."""

    lanes: int
    heads: int
    tokens: int
    chunk: int  # a multiple of the cache's page
    unroll: int
    passes: int = 1  # over each chunk, among which the queries are shared out


def has_int8(config: KernelConfig) -> bool:
    return config.dot not in WITHOUT_INT8 and not config.in_groups


def store_tokens(config: KernelConfig) -> int:
    """How many tokens' keys and values one group stores."""
    return 1 if config.in_groups else PAGE


def tile_tokens(config: KernelConfig, heads: Heads) -> int:
    """The queries of a group in prefill."""
    return max(config.vector, min(PAGE, power_of_two_below(CPU_TILE_FLOATS // heads.padded(config))))


def decode_shape(config: KernelConfig, heads: Heads, bucket: int) -> DecodeShape:
    """Buckets up to FEW_TOKENS must agree on all that fixes the order of the sums."""
    if not isinstance(config, GPUConfig):
        return DecodeShape(1, largest_divisor(heads.sharing, 4 if config.dot == "portable" else 12), 1, 256, 2)
    padded, in_registers = heads.padded(config), 4 if config.family == "mali" else GPU_QUERIES
    chunk = max(64, config.lanes * config.vector)
    query_bytes = 4 * (padded + max(padded, config.lanes * config.vector) + chunk + 3)
    queries = min(GPU_QUERIES, (config.local_bytes - 8 * padded) // query_bytes)
    if queries > in_registers:  # two passes pad an odd number
        queries -= queries % 2
    together = largest_divisor(heads.sharing, queries)
    tokens = power_of_two_below(queries // together) if bucket > FEW_TOKENS else 1
    passes = -(-together * tokens // in_registers)
    return DecodeShape(config.lanes, together, tokens, chunk, config.loads_ahead, passes)


def _kernel(
    config: KernelConfig, heads: Heads, name: str, files: list[str], lanes: int = 0, **own: int | str
) -> Kernel:
    constants: dict[str, int | str] = {
        "HEAD_SIZE": heads.size,
        "PADDED": heads.padded(config),
        "KV_BITS": KV_BITS[heads.kv],
        "ENCODER": heads.encoder,
        "PAIRS": heads.pairs,
        "PAIR_DISTANCE": heads.pair_distance,
        "GIVEN_ROTATION": heads.given_rotation,
        "ROPE_AXES": heads.rope_axes,
        "K_NORM": heads.k_norm,
        "V_NORM": heads.v_norm,
    }
    text = defines(constants | own) + "".join(read(CL / f"attention/{file}.cl") for file in files)
    return Kernel(name, text, config.vector, lanes or config.lanes)


def _layout(heads: Heads) -> Heads:
    """Without what only the reading of new queries, keys and values depends on, so that layers share a kernel."""
    return Heads(size=heads.size, sharing=1, kv=heads.kv, encoder=heads.encoder)


def store(config: KernelConfig, heads: Heads) -> Kernel:
    return _kernel(config, heads, "attention_store", ["cache", "store"], TOKENS=store_tokens(config))


def _prefill_constants(config: KernelConfig, heads: Heads, int8: bool) -> dict[str, int | str]:
    dims = round_up(heads.size, 32 if heads.kv == "q4_0" else 8)
    return {
        "TOKENS": tile_tokens(config, heads),
        "INT8": int8,
        "DIMS": dims,
        "ROOT_OF_DIMS": f"{dims**0.5:.3f}f",
        "SPREAD": 1 if heads.kv == "q4_0" else 8 if dims % 32 else 32,  # 4-bit keys are stored rotated
        "PACKED_WORDS": heads.packed_words(config),
    }


def pack(config: KernelConfig, heads: Heads) -> Kernel:
    files = ["cache", "prefill", "cpu_products", "cpu_pack"]
    return _kernel(config, _layout(heads), "attention_pack", files, 0, **_prefill_constants(config, heads, True))


def prefill(config: KernelConfig, heads: Heads, forms: int, *, int8: bool) -> Kernel:
    constants = _prefill_constants(config, heads, int8)
    constants |= {"SHARING": heads.sharing, "Q_NORM": heads.q_norm, "SOFTCAP": heads.softcap, "FORMS": forms}
    files = ["cache", "prefill", "cpu_products", "cpu_prefill"]
    return _kernel(config, heads, "attention_prefill", files, 0, **constants)


def decode(config: KernelConfig, heads: Heads, shape: DecodeShape, *, stores: bool) -> Kernel:
    return _kernel(
        config,
        heads,
        "attention",
        ["cache", "decode"],
        shape.lanes,
        SHARING=heads.sharing,
        Q_NORM=heads.q_norm,
        SOFTCAP=heads.softcap,
        HEADS=shape.heads,
        TOKENS=shape.tokens,
        TOGETHER=-(-shape.heads * shape.tokens // shape.passes),
        CHUNK=shape.chunk,
        UNROLL=shape.unroll,
        MIX_UNROLL=shape.unroll,
        STORES=stores,
        PARTIAL=heads.partial_floats(config),
    )


def merge(config: KernelConfig, heads: Heads, forms: int, prefill: bool) -> tuple[Kernel, int]:
    """The kernel that joins decode's KV splits, and the blocks of 32 values that each of its groups takes."""
    sizes = {"PARTIAL": heads.partial_floats(config), "FORMS": forms}
    if config.in_groups and not prefill:
        lanes = config.lanes_for(config.most_splits)
        return _kernel(config, _layout(heads), "attention_merge", ["merge"], lanes, **sizes), 1
    sizes |= {"UNITS": JOINED_UNITS, "ONE_SPLIT": config.in_groups}
    return _kernel(config, _layout(heads), "attention_join", ["join"], 0, **sizes), JOINED_UNITS
