"""/v1/embeddings, through OpenAI's own client."""

import contextlib

import numpy as np
import pytest
from support.embedders import write_embedder
from support.scripted import scripted_llm
from support.serving import scripted, serving

from mobile_llm.apps.lazy_embedder import LazyEmbedder

TEXTS = ["the cat", "sitting"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    embedder = LazyEmbedder(str(write_embedder(tmp_path_factory.mktemp("model") / "e5-tiny.gguf")), device="numpy")
    with contextlib.closing(embedder), serving(scripted_llm(), embedder=embedder) as served:
        served.embedder = embedder.get()
        yield served


def vectors(served, input, model="e5-tiny", **parameters):
    reply = served.client.embeddings.create(model=model, input=input, **parameters)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.float32([each.embedding for each in reply.data]), reply.usage.prompt_tokens


def test_every_form_of_input_and_output_gives_the_vectors_of_embedder(served):
    embed, ids = served.embedder.embed, served.embedder.tokenize(TEXTS)
    for form in ({}, {"encoding_format": "float"}):  # the client asks for base64 by itself
        for given, texts in ((TEXTS, ids), (ids, ids), (TEXTS[0], ids[:1]), (ids[0], ids[:1])):
            found, tokens = vectors(served, given, **form)
            np.testing.assert_array_equal(found, embed(texts))
            assert tokens == sum(map(len, texts))
    found, _ = vectors(served, TEXTS, "text-embedding-3-small", dimensions=5, extra_body={"input_type": "query"})
    np.testing.assert_array_equal(found, embed(TEXTS, dimensions=5, kind="query"))
    assert vectors(served, "cat " * 200, extra_body={"truncate": True})[1] == 128


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"input": []}, 400, "input cannot be"),
        ({"input": ["a"] * 2049}, 400, "2048"),
        ({"input": [1, "a"]}, 400, "not a token id"),
        ({"input": ["a", {}]}, 400, "Text 2 of 2"),
        ({"input": ["a", "cat " * 200]}, 400, "context_length_exceeded"),
        ({"input": "a", "dimensions": 65}, 400, "from 1 to 64"),
        ({"input": "a", "normalize": False}, 400, "normalize is not supported"),
        ({"input": "a", "model": "another"}, 404, "model_not_found"),
    ],
)
def test_a_bad_request_is_refused_by_name(served, body, status, words):
    response = served.request("POST", "/v1/embeddings", json=body)
    assert (response.status_code, words in response.text) == (status, True)


def test_without_an_embedder_the_default_is_offered():
    with scripted() as served:
        response = served.request("POST", "/v1/embeddings", json={"input": "a"})
    assert response.status_code == 404 and "pull all-minilm" in response.text and "MB" in response.text
