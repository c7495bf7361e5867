"""The attention kernels, specialised for a layer and shaped for a device. cl/attention explains the constants."""

from collections.abc import Hashable
from dataclasses import dataclass

from mobile_llm.kernels import library
from mobile_llm.kernels.abi import PAGE
from mobile_llm.kernels.config import KernelConfig, largest_divisor, power_of_two_below, round_up
from mobile_llm.kernels.cpu import CPUConfig
from mobile_llm.kernels.gpu import GPUConfig
from mobile_llm.kernels.source import Kernel

KV_BITS = {"f16": 16, "q8_0": 8, "q4_0": 4}
NO_SCORE = "-1e30f"  # a softmax's maximum before any key; above LOWEST, so that a masked key weighs nothing even then
WITHOUT_INT8 = ("portable", "neon", "float")  # forms of the dot product that are no faster than floats

CPU_TILE_FLOATS = 16384  # of a tile's queries in prefill, which lie on the thread's stack
CPU_SUMS = 12  # vectors that decode keeps in registers
CPU_MERGED_BLOCKS = 32  # of 32 values, that one group merges
GPU_TILE = 32  # queries in prefill; a group has two lanes for each
GPU_DECODE_LANES = 128
GPU_TILE_QUERIES = 4  # tokens share a decode group up to this; more would take the local memory of other groups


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

    @property
    def dims(self) -> int:
        """The values of a head that products run over. Rotating 4-bit keys fills their last block."""
        return round_up(self.size, 32 if self.kv == "q4_0" else 8)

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
        return self.padded(config) * (2 if is_baseline(config) else 1) + 16


@dataclass(frozen=True)
class DecodeShape:
    """What one group of decode attention takes. Buckets differ only in `tokens`, which leaves each sum its order."""

    heads: int
    tokens: int
    lanes: int = 1


def is_baseline(config: KernelConfig) -> bool:
    return config.family == "baseline"


def has_int8(config: KernelConfig) -> bool:
    return config.dot not in WITHOUT_INT8


def store_tokens(config: KernelConfig) -> int:
    """How many tokens' keys and values one group stores."""
    return 1 if config.in_groups else PAGE


def store(config: KernelConfig, heads: Heads) -> Kernel:
    return _kernel(config, heads, "store", TOKENS=store_tokens(config))


def tile_tokens(config: KernelConfig, heads: Heads) -> int:
    """The queries of a group in prefill."""
    if not isinstance(config, GPUConfig):
        return max(config.vector, min(PAGE, power_of_two_below(CPU_TILE_FLOATS // heads.padded(config))))
    mixed = 0 if _mixes_in_registers(config, heads) else 4 * round_up(heads.dims, 64)
    query_bytes = 4 * PAGE + 88 + heads.dims + mixed  # of local memory: weights, the softmax's terms, codes, sums
    return max(4, power_of_two_below(min(GPU_TILE, config.most_lanes // 2, config.local_bytes // query_bytes)))


def pack(config: KernelConfig, heads: Heads) -> Kernel:
    lanes = config.lanes_for(PAGE // 2 + 1)
    return _kernel(config, heads, _own(config, "pack"), lanes, **_prefill_constants(config, heads, int8=True))


def prefill(config: KernelConfig, heads: Heads, forms: int, *, int8: bool) -> Kernel:
    constants, tokens = _prefill_constants(config, heads, int8=int8), tile_tokens(config, heads)
    lanes = 2 * tokens if config.in_groups else 1
    constants |= {"TOKENS": tokens, "FORMS": forms, "IN_REGISTERS": _mixes_in_registers(config, heads)}
    return _kernel(config, heads, _own(config, "prefill"), lanes, **constants)


def decode_shape(config: KernelConfig, heads: Heads, bucket: int) -> DecodeShape:
    """As many of a KV head's query heads as there is room for, and then of a sequence's tokens."""

    def together(most: int) -> int:
        return -(-heads.sharing // -(-heads.sharing // most))

    if not isinstance(config, GPUConfig):
        most = 4 if config.dot == "portable" else CPU_SUMS
        return DecodeShape(together(most), power_of_two_below(min(bucket, 8, most // together(most))))

    def room(lanes: int) -> int:
        """For how many queries a group has registers and local memory."""
        columns, vectors = heads.padded(config) // 4, config.split // 4
        key_slices, value_slices = _slices(config, heads, lanes)
        query_bytes = 16 * (columns + vectors + max(key_slices * vectors, value_slices * columns)) + 8 * vectors + 12
        if config.family == "mali":
            in_registers, query_bytes = 4, query_bytes + 16 * round_up(columns, lanes)
        else:
            in_registers = 8 // -(-columns // lanes)
        return max(1, min(in_registers, (config.local_bytes - 32 * columns) // query_bytes))

    widths = [min(config.most_lanes, GPU_DECODE_LANES // narrower) for narrower in (1, 2, 4)]
    lanes = max(widths, key=lambda lanes: together(room(lanes)))
    most_tokens = min(GPU_TILE_QUERIES, room(lanes)) // together(room(lanes))
    return DecodeShape(together(room(lanes)), power_of_two_below(min(bucket, most_tokens)), lanes)


def decode(config: KernelConfig, heads: Heads, shape: DecodeShape, *, stores: bool) -> Kernel:
    constants: dict[str, Hashable] = {"HEADS": shape.heads, "TOKENS": shape.tokens, "STORES": stores}
    if isinstance(config, GPUConfig):
        key_slices, value_slices = _slices(config, heads, shape.lanes)
        keys_ahead = 4 * largest_divisor(heads.padded(config) // key_slices // 4, config.loads_ahead // 4)
        constants |= {"KEY_SLICES": key_slices, "KEYS_AHEAD": keys_ahead}
        constants |= {"VALUE_SLICES": value_slices, "VALUES_AHEAD": config.loads_ahead}
        constants["IN_REGISTERS"] = config.family != "mali"
    else:
        counts = [shape.heads << doubling for doubling in range(shape.tokens.bit_length())]
        constants["VARIANTS"] = tuple((count, *_vectors_in_flight(config, heads, count)) for count in counts)
    return _kernel(config, heads, _own(config, "decode"), shape.lanes, NAME="attention", **constants)


def merge(config: KernelConfig, heads: Heads, forms: int) -> tuple[Kernel, int]:
    """The kernel that merges decode's KV splits, and the blocks of 32 values that each of its groups takes."""
    blocks = 1 if config.in_groups else CPU_MERGED_BLOCKS
    return _kernel(config, heads, _own(config, "merge"), config.lanes_for(64 + 1), FORMS=forms, UNITS=blocks), blocks


def baseline(config: KernelConfig, heads: Heads) -> tuple[Kernel, Kernel]:
    """That family attends and merges with the same two kernels in every bucket."""
    return _kernel(config, heads, "attend", NAME="attention"), _kernel(config, heads, "merge")


def _own(config: KernelConfig, job: str) -> str:
    return f"{'gpu' if config.in_groups else 'cpu'}_{job}"


def _kernel(config: KernelConfig, heads: Heads, file: str, lanes: int = 0, /, **own: Hashable) -> Kernel:
    """A kernel's text has only the constants that it uses, so layers that differ in the others share it."""
    constants: dict[str, Hashable] = {
        "NAME": f"attention_{file.rpartition('_')[2]}",
        "HEAD_SIZE": heads.size,
        "DIMS": heads.dims,
        "PADDED": heads.padded(config),
        "SHARING": heads.sharing,
        "KV_BITS": KV_BITS[heads.kv],
        "ENCODER": heads.encoder,
        "PAIRS": heads.pairs,
        "PAIR_DISTANCE": heads.pair_distance,
        "GIVEN_ROTATION": heads.given_rotation,
        "ROPE_AXES": heads.rope_axes,
        "Q_NORM": heads.q_norm,
        "K_NORM": heads.k_norm,
        "V_NORM": heads.v_norm,
        "SOFTCAP": heads.softcap,
        "NO_SCORE": NO_SCORE,
        "CHUNK": config.split,
        "PARTIAL": heads.partial_floats(config),
    }
    return library.kernel(config, f"attention/{file}", lanes, **(constants | own))


def _prefill_constants(config: KernelConfig, heads: Heads, *, int8: bool) -> dict[str, Hashable]:
    return {
        "INT8": int8,
        "SPREAD": 1 if heads.kv == "q4_0" else 8 if heads.dims % 32 else 32,  # 4-bit keys are stored rotated
        "PACKED_WORDS": heads.packed_words(config),
        "SIGNED_VECTORS": not (isinstance(config, CPUConfig) and "VNNI" in dict(config.macros)),
    }


def _mixes_in_registers(config: KernelConfig, heads: Heads) -> bool:
    """That takes a register for every two values of a head, and Mali has 64 in all."""
    return config.family != "mali" and heads.dims <= 128


def _slices(config: KernelConfig, heads: Heads, lanes: int) -> tuple[int, int]:
    """Among how many lanes a GPU's decode shares out one score, and one mixed value."""
    return max(1, lanes // (config.split // 4)), power_of_two_below(lanes // (heads.padded(config) // 4))


def _vectors_in_flight(config: KernelConfig, heads: Heads, queries: int) -> tuple[int, int]:
    """For each of a CPU's queries in decode: vectors of keys, and of values."""
    most = power_of_two_below(min(4, (4 if config.dot == "portable" else 8) // queries))
    return min(most, PAGE // config.vector), largest_divisor(-(-heads.dims // config.vector), most)
