"""What each embedding model was trained to find before a query and before a document. GGUF has no keys for these."""

import re
from typing import NamedTuple

from mobile_llm.weights.convert.bert import DOCUMENT_KEY, QUERY_KEY
from mobile_llm.weights.gguf_file import GGUFFile


class Prefixes(NamedTuple):
    query: str = ""
    document: str = ""


SEARCH = "Represent this sentence for searching relevant passages: "
INSTRUCT = "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery:"
BY_ARCHITECTURE = {
    "nomic-bert": Prefixes("search_query: ", "search_document: "),
    "gemma-embedding": Prefixes("task: search result | query: ", "title: none | text: "),
    "qwen3": Prefixes(INSTRUCT),
}
# By the words of a model's name, for the families that share an architecture with others.
BY_NAME = [
    ({"e5"}, Prefixes("query: ", "passage: ")),
    ({"bge", "en"}, Prefixes(SEARCH)),
    ({"bge", "zh"}, Prefixes("为这个句子生成表示以用于检索相关文章：")),
    ({"mxbai", "large"}, Prefixes(SEARCH)),
    ({"arctic", "embed"}, Prefixes(SEARCH)),
]


def prefixes_of(file: GGUFFile) -> Prefixes:
    """The file's name comes last: llama.cpp's conversions of E5 have no other."""
    if QUERY_KEY in file.metadata or DOCUMENT_KEY in file.metadata:
        return Prefixes(file.get(QUERY_KEY, str, ""), file.get(DOCUMENT_KEY, str, ""))
    for name in (file.get("general.name", str, ""), file.path.stem):
        words = set(re.split(r"[\W_]+", name.lower()))
        if found := next((prefixes for family, prefixes in BY_NAME if family <= words), None):
            return found
    return BY_ARCHITECTURE.get(file.get("general.architecture", str), Prefixes())
