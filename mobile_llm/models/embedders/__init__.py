"""Turns the GGUF file of an embedding model into a graph, and says how its result becomes one vector.

Each architecture has a file with `build(model: Source) -> Op`, which gives the last hidden state of every token.
"""

import importlib
from dataclasses import dataclass

from gguf import PoolingType

from mobile_llm.errors import MobileLLMError
from mobile_llm.graph import Floats, Graph
from mobile_llm.models import arithmetic_keys
from mobile_llm.models.source import ANOTHER_FILE, Source
from mobile_llm.weights.gguf_file import GGUFFile

# With the pooling of a file that names none. A qwen3 file that names none is a language model.
ARCHITECTURES = {
    "bert": PoolingType.MEAN,
    "nomic-bert": PoolingType.MEAN,
    "gemma-embedding": PoolingType.MEAN,
    "qwen3": PoolingType.NONE,
}
POOLINGS = (PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST)
DEFAULT_CONTEXT = 2048  # every layer holds a whole text, so a longer context costs memory
LEAST_BUCKET = 512  # tokens: room for many short texts
SEE_CATALOGUE = "Use an embedding model, such as all-minilm."


@dataclass(frozen=True)
class Model:
    graph: Graph  # its output is "hidden"
    architecture: str
    context: int
    trained_context: int
    vocabulary: int
    pooling: PoolingType
    dense: tuple[Floats, ...]  # [outputs, inputs] each, applied in turn to the pooled vector

    @property
    def width(self) -> int:
        return len(self.dense[-1]) if self.dense else self.graph.outputs["hidden"].width


def is_embedder(file: GGUFFile) -> bool:
    name = file.get("general.architecture", str)
    return name in ARCHITECTURES and _pooling(file, name) != PoolingType.NONE


def architecture_of(file: GGUFFile) -> str:
    """Refuses the models that give no embeddings. It needs only the metadata."""
    name = file.get("general.architecture", str)
    if not is_embedder(file):
        raise MobileLLMError(
            f"{file.path} ({name[:80]}) is not an embedding model of these architectures: {', '.join(ARCHITECTURES)}.\n"
            + SEE_CATALOGUE
        )
    if _pooling(file, name) not in POOLINGS or f"{name}.classifier.output_labels" in file.metadata:
        raise MobileLLMError(f"{file.path} is a reranker or a classifier, which gives no embeddings. {SEE_CATALOGUE}")
    arithmetic_keys.refuse_rotated(file)
    return name


def load(file: GGUFFile, context: int | None = None) -> Model:
    """Check the file and build its graph for texts of up to `context` tokens."""
    name = architecture_of(file)
    source = Source(file, name, context)
    if context and context > source.trained_context:
        raise source.refusal(f"was trained on texts of {source.trained_context} tokens", "Ask for no longer a context.")
    hidden = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").build(source)
    dense: list[Floats] = []
    for layer in filter(source.has, ("dense_2.weight", "dense_3.weight")):
        shape = source.tensor(layer, None, len(dense[-1]) if dense else hidden.width).shape
        dense.append(source.floats(layer, *shape))
    source.skip("output.weight")
    source.check_all_used()
    vocabulary = file.tensors["token_embd.weight"].rows
    if len(file.get("tokenizer.ggml.tokens", list, [])) > vocabulary:
        raise source.refusal(f"has more tokens than its {vocabulary} embeddings", ANOTHER_FILE)
    context = context or min(source.trained_context, DEFAULT_CONTEXT)
    graph = Graph({"hidden": hidden}, buckets=(-(-context // LEAST_BUCKET) * LEAST_BUCKET,))
    arithmetic_keys.refuse_unread(source, graph)
    return Model(
        graph, name, context, source.trained_context, vocabulary, PoolingType(_pooling(file, name)), tuple(dense)
    )


def _pooling(file: GGUFFile, name: str) -> int:
    return file.get(f"{name}.pooling_type", int, 0) or ARCHITECTURES[name]
