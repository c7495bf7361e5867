"""Models with random weights in the shapes of real ones."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.one_sequence import open_numpy
from support.tiny_models import reference_logits

from mobile_llm import models
from mobile_llm.errors import MobileLLMError
from mobile_llm.models.shapes import TYPES, RandomFile
from mobile_llm.text.tokenizer import Tokenizer
from mobile_llm.weights.gguf_file import GGUFFile

TOOL = Path(__file__).parents[2] / "tools/random_model.py"


def logits_of(file):
    backend = open_numpy(models.load(file).graph, 8, "f32")
    return np.concatenate(list(backend.score([1, 2, 299])))


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ("360M", 361_821_120),
        ("1B", 1_235_814_400),
        ("3B", 3_212_749_824),
        ("7B", 6_738_415_616),
        ("8B", 8_030_261_248),
        ("30B-A3B", 30_532_122_624),
    ],
)
def test_each_shape_has_the_parameters_of_its_model(shape, parameters):
    file = RandomFile(shape)
    assert models.load(file).graph.vocabulary == len(file.metadata["tokenizer.ggml.tokens"])
    assert sum(math.prod(tensor.shape) for tensor in file.tensors.values()) == parameters


@pytest.mark.parametrize("type", TYPES)
def test_logits_have_a_sane_size(type):
    assert 0.5 < logits_of(RandomFile("360M", type, layers=1, vocabulary=300)).std() < 2


def test_the_q4_k_m_mix():
    types = {name: tensor.type.name for name, tensor in RandomFile("1b", "q4_k_m").tensors.items()}
    assert [layer for layer in range(16) if types[f"blk.{layer}.ffn_down.weight"] == "Q6_K"] == [
        0,
        1,
        4,
        7,
        10,
        13,
        14,
        15,
    ]
    assert (types["token_embd.weight"], types["blk.0.ffn_up.weight"]) == ("Q6_K", "Q4_K")


def test_rows_differ_and_do_not_depend_on_how_they_are_read():
    tensor = RandomFile("1B").tensors["blk.0.attn_k.weight"]
    whole = tensor.read(0, tensor.rows)
    assert len({row.tobytes() for row in whole}) == tensor.rows
    for start, stop in ((0, 1), (127, 129), (100, 400), (511, 600)):
        np.testing.assert_array_equal(tensor.read(start, stop), whole[start:stop])


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"shape": "2B"}, "1B, 3B"), ({"type": "Q9"}, "Q4_K_M"), ({"layers": 0}, "small"), ({"vocabulary": 9}, "small")],
)
def test_refusals(options, cause):
    with pytest.raises(MobileLLMError, match=cause):
        RandomFile(**{"shape": "1B"} | options)


def test_the_tool_writes_the_same_model_and_never_over_a_file(tmp_path):
    path = tmp_path / "random.gguf"
    command = [sys.executable, TOOL, "360M", path, "--type=Q4_K_M", "--layers=1", "--vocabulary=301"]
    subprocess.run(command, check=True)
    assert subprocess.run(command, capture_output=True).returncode == 1
    expected = logits_of(RandomFile("360M", "Q4_K_M", layers=1, vocabulary=301))
    np.testing.assert_array_equal(reference_logits(path, [1, 2, 299]), expected)
    tokenizer = Tokenizer(GGUFFile(path))
    assert tokenizer.decode(tokenizer.encode("é, hello")).strip() == "é, hello"
