"""Tiny embedding models with a vocabulary."""

import string

import gguf
import numpy as np
from support.tiny_models import FIXTURES, VOCABULARY
from support.vocabulary import add_vocabulary

from mobile_llm.weights.gguf_file import GGUFFile

NAMES = ["bert", "nomic-bert", "gemma-embedding", "qwen3"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
WORD_PIECES = [*SPECIAL, *CHARACTERS, *(f"##{each}" for each in CHARACTERS), "the", "cat", "##ing"]


def expected_vectors(name):
    """(each text's tokens, the vectors that transformers gives them)."""
    with np.load(FIXTURES / "embedders" / f"{name}.npz") as saved:
        texts = np.split(saved["tokens"], np.cumsum(saved["lengths"])[:-1])
        return [text.tolist() for text in texts], saved["vectors"]


def add_word_pieces(writer, pieces=WORD_PIECES):
    writer.add_tokenizer_model("bert")
    writer.add_token_list([p if p in SPECIAL else p[2:] if p.startswith("##") else f"▁{p}" for p in pieces])
    writer.add_token_types([3 if piece in SPECIAL else 1 for piece in pieces])


def write_embedder(path, name="bert", type="F16", **keys):
    """`keys` replace the fixture's, by their names after the architecture's."""
    writer = gguf.GGUFWriter(path, name)
    if name.endswith("bert"):
        add_word_pieces(writer)
    else:
        add_vocabulary(writer, VOCABULARY, template=None)
    with GGUFFile(FIXTURES / "embedders" / f"{name}.gguf") as file:
        own = {key: file.metadata[key] for key in file.metadata if key.startswith(f"{name}.")}
        for key, value in (own | {f"{name}.{key}": value for key, value in keys.items()}).items():
            value = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for tensor in file.tensors.values():
            kind = gguf.GGMLQuantizationType[type if tensor.type.name == "F16" else "F32"]
            values = tensor.floats().reshape(tensor.shape)
            writer.add_tensor(tensor.name, gguf.quants.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
