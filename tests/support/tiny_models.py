"""Tiny models that can chat, of any architecture, and ways to run and compare them."""

from pathlib import Path

import gguf
import numpy as np
from support.one_sequence import open_numpy
from support.vocabulary import add_vocabulary

from mobile_llm import models
from mobile_llm.weights.gguf_file import GGUFFile

FIXTURES = Path(__file__).parent.parent / "fixtures"
FIXTURE_NAMES = sorted(path.stem for path in FIXTURES.glob("*.gguf"))
VOCABULARY = 301


def fixture_tensors(architecture):
    """A fixture's tensors as float32 arrays, by name."""
    with GGUFFile(FIXTURES / f"{architecture}.gguf") as file:
        return {name: tensor.floats().reshape(tensor.shape) for name, tensor in file.tensors.items()}


def fixture_logits(architecture):
    """(tokens, the logits that transformers computes for them)."""
    with np.load(FIXTURES / f"{architecture}.npz") as saved:
        return saved["tokens"].tolist(), saved["logits"]


def write_model(path, architecture="llama", *, metadata=None, tensors=None, type="F16", **vocabulary):
    """Writes a fixture with the vocabulary of `add_vocabulary`, which takes the other keywords. Returns the path.

    `metadata` (by whole key) and `tensors` (float arrays, by name) add to or replace the fixture's; None removes one.
    `type` is that of the matrices: any that the gguf package can quantise to.
    """
    with GGUFFile(FIXTURES / f"{architecture}.gguf") as file:
        keys = {key: file.metadata[key] for key in file.metadata if key.startswith(f"{architecture}.")}
    writer = gguf.GGUFWriter(path, architecture)
    add_vocabulary(writer, VOCABULARY, **vocabulary)
    for key, value in (keys | (metadata or {})).items():
        writer.kv_data[0].pop(key, None)
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (fixture_tensors(architecture) | (tensors or {})).items():
        if values is not None:
            kind = gguf.GGMLQuantizationType[type if values.ndim > 1 and values.shape[-1] % 32 == 0 else "F32"]
            writer.add_tensor(name, gguf.quants.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def prompt_logits(backend, tokens):
    """The logits of all the tokens, fed in whole chunks from the backend's position."""
    starts = range(0, len(tokens), backend.chunk)
    return np.concatenate([rows for start in starts for rows in backend.score(tokens[start : start + backend.chunk])])


def reference_logits(path, tokens, *, context=None, kv="f32"):
    """What float32 arithmetic makes of a file's weights: [tokens, vocabulary]."""
    with GGUFFile(path) as file:
        return prompt_logits(open_numpy(models.load(file, context).graph, len(tokens), kv), tokens)


def relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
