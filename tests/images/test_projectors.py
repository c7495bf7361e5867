"""Each projector, and the model that reads its pictures, against transformers' processor and model."""

import os
import zlib

import gguf
import numpy as np
import pytest
from PIL import Image
from support import pictures
from support.pictures import PROJECTORS, SIZES, drawn, expected, opened, part_of
from support.tiny_models import relative_error

from mobile_llm import LLM, MobileLLMError
from mobile_llm.engine import vision
from mobile_llm.engine.picture_tokens import spans_of
from mobile_llm.graph import Graph
from mobile_llm.models import projectors
from mobile_llm.weights.companions import ProjectorFile
from mobile_llm.weights.narrowing import narrowed
from mobile_llm.weights.tensor import Tensor

DEVICE = os.environ.get("MOBILE_LLM_TEST_DEVICE", "cpu")
each_projector = pytest.mark.parametrize("name", PROJECTORS)
on_devices = pytest.mark.parametrize("device", ["numpy", pytest.param(DEVICE, marks=pytest.mark.slow)])


def alone(image):
    return [{"role": "user", "content": [part_of(image)]}]


@each_projector
@on_devices
def test_embeddings_and_logits_are_those_of_transformers(name, device):
    errors = pictures.errors(name, device=device)
    assert max(errors) < 5e-3, errors


@pytest.mark.parametrize("name", ["idefics3", "qwen3vl_merger"])
def test_beside_a_quantised_model_the_layers_take_int8(name, monkeypatch):
    """Their feed-forward layers are not whole blocks wide."""
    monkeypatch.setattr(vision, "FLOAT_TYPES", ())
    with opened(name) as llm:
        error = relative_error(pictures.embeddings(llm, SIZES[1]), expected(name)["embeddings1"])
        matrices = Graph({"hidden": llm.vision.open()[1].encoder}).matrices
    assert error < 0.02 and {each.type.name for each in matrices if ".blk." in each.name} == {"Q8_0"}


@pytest.mark.parametrize("type", ["F16", "Q8_0", "Q4_0"])
def test_a_narrowed_matrix_is_its_values_and_zeros(type):
    kind, values = gguf.GGMLQuantizationType[type], np.random.default_rng(0).standard_normal((5, 64), np.float32)
    stored = Tensor.from_array("m", kind, values.shape, gguf.quants.quantize(values, kind))
    wide = narrowed(stored, 9, 96)
    found = np.concatenate([wide.floats(start, start + 3) for start in (0, 3, 6)])
    assert found == pytest.approx(np.pad(stored.floats(), [(0, 4), (0, 32)]), abs=float(np.abs(values).max()) / 240)


@each_projector
def test_tokens_are_laid_out_as_the_processor_does(name):
    with opened(name) as llm:
        layouts = [llm.prompt_tokens(alone(Image.new("1", size))) for size in pictures.layout_sizes()]
    found = [[len(ids), zlib.crc32(str(list(map(int, ids))).encode())] for ids in layouts]
    assert found == expected(name)["layouts"].tolist()


@each_projector
def test_detail_trades_tokens_and_small_pictures_stay_small(name):
    def tokens(size, detail):
        with opened(name, detail=detail) as llm:
            return sum(span.encoding.size for span in spans_of(llm.prompt_tokens(alone(Image.new("1", size)))))

    low, auto, high = (tokens((3000, 2000), detail) for detail in ("low", "auto", "high"))
    assert low == auto == high if name == "gemma3" else low < auto <= high
    assert tokens((60, 40), "auto") == tokens((60, 40), "low") <= 100


@each_projector
@pytest.mark.parametrize("size", [(1, 1), (1, 30000), (30000, 1), (2, 3)])
def test_any_shape_has_a_layout_within_the_encoders_room(name, size):
    projector = projectors.load(ProjectorFile(pictures.mmproj_path(name)))
    for detail in ("low", "auto", "high"):
        grids = [projector.grid(part) for part in projector.layout(size, detail) if not isinstance(part, str)]
        assert grids and all(0 < rows * columns <= 1024 for rows, columns in grids)


def rewritten(name, path, keys=None, rename=lambda name: name):
    with ProjectorFile(pictures.mmproj_path(name)) as file:
        writer = gguf.GGUFWriter(path, "clip")
        for key, value in ({key: file.metadata[key] for key in file.metadata if "clip." in key} | (keys or {})).items():
            value = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for old, tensor in file.tensors.items():
            writer.add_tensor(rename(old), tensor.floats().reshape(tensor.shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_an_old_file_with_its_feed_forward_names_swapped_is_read(tmp_path):
    def swap(name):
        return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")

    with opened("idefics3", mmproj=rewritten("idefics3", tmp_path / "old.gguf", rename=swap)) as llm:
        assert relative_error(pictures.embeddings(llm, SIZES[0]), expected("idefics3")["embeddings0"]) < 1e-4


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"clip.projector_type": "pixtral"}, "projector type 'pixtral'"),
        ({"clip.has_vision_encoder": False}, "not a vision projector"),
        ({"clip.vision.block_count": 1}, "v.blk.1.*does not use"),
        ({"clip.vision.patch_size": 0}, "patch_size as 0"),
        ({"clip.vision.image_size": 72}, "tiles of 72 pixels"),
        ({"clip.vision.attention.head_count": 3}, "head_count as 3"),
        ({"clip.vision.image_std": [0.0, 1.0, 1.0]}, "image_std"),
    ],
)
def test_a_projector_that_is_not_understood_is_refused(tmp_path, keys, cause):
    with pytest.raises(MobileLLMError, match=cause):
        opened("idefics3", mmproj=rewritten("idefics3", tmp_path / "bad.gguf", keys))


def test_another_models_projector_is_refused():
    with pytest.raises(MobileLLMError, match="is for a gemma3 model"):
        opened("idefics3", mmproj=pictures.mmproj_path("gemma3"))


def test_a_model_without_a_projector_says_so(tmp_path):
    (path := tmp_path / "alone.gguf").symlink_to(pictures.model_path("idefics3"))
    with LLM(path, device="numpy") as llm, pytest.raises(MobileLLMError, match="has no vision projector"):
        llm.chat(alone(drawn((8, 8))))
