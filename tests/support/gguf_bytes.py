"""GGUF files put together byte by byte from the specification, so that any field can be wrong."""

import struct

import numpy as np

U32, I32, F32, BOOL, STRING, ARRAY, U64 = 4, 5, 6, 7, 8, 9, 10


def string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


def key(name, type, payload):
    return string(name) + struct.pack("<I", type) + payload


def number(name, value):
    return key(name, U32, struct.pack("<I", value))


def text(name, value):
    return key(name, STRING, string(value))


def array(type, count, payload=b""):
    return struct.pack("<IQ", type, count) + payload


def tensor(name, sizes=(8,), type=0, offset=0):
    """`sizes` are in GGUF's order: the contiguous axis first."""
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type, offset)


def gguf(keys=(), tensors=(), data=b"", version=3, counts=None, alignment=32):
    counts = counts or (len(tensors), len(keys))
    header = b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join(keys) + b"".join(tensors)
    return header + bytes(-len(header) % alignment) + data


def tiny_model(weights=8, seed=0):
    """One tensor of random floats."""
    data = np.random.default_rng(seed).random(weights, np.float32).tobytes()
    return gguf([text("general.architecture", "llama")], [tensor("weight", (weights,))], data)


def split_model(count=3):
    """The parts, by name. Part `index` holds the tensor t{index}, filled with that index."""
    parts = {}
    for index in range(count):
        keys = [number("split.no", index), number("split.count", count), number("split.tensors.count", count)]
        keys += [text("general.architecture", "llama")] * (index == 0)
        data = np.full(8, index, np.float32).tobytes()
        parts[f"tiny-Q4_0-{index + 1:05}-of-{count:05}.gguf"] = gguf(keys, [tensor(f"t{index}")], data)
    return parts
