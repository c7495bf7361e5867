import os
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf as reference
import numpy as np
import pytest
from support.checkpoints import safetensors, save, weights
from support.gguf_bytes import (
    ARRAY,
    F32,
    STRING,
    U32,
    array,
    gguf,
    key,
    number,
    split_model,
    string,
    tensor,
    text,
    tiny_model,
)
from support.tiny_models import fixture_logits, reference_logits, relative_error

from mobile_llm.errors import MobileLLMError
from mobile_llm.weights import gguf_header
from mobile_llm.weights.gguf_file import GGUFFile

FIXTURES = Path(__file__).parents[1] / "fixtures"
FLOATS = bytes(64)


@pytest.fixture
def opened(tmp_path):
    def open(data):
        (tmp_path / "model.gguf").write_bytes(data)
        return GGUFFile(tmp_path / "model.gguf")

    return open


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.gguf")), ids=lambda path: path.stem)
def test_agrees_with_the_gguf_package(path):
    file, expected = GGUFFile(path), reference.GGUFReader(path)
    fields = {name: field.contents() for name, field in expected.fields.items() if not name.startswith("GGUF.")}
    assert {name: np.asarray(value, object).tolist() for name, value in file.metadata.items()} == fields
    assert list(file.tensors) == [each.name for each in expected.tensors]
    for each in expected.tensors:
        ours = file.tensors[each.name]
        assert (ours.type, ours.shape) == (each.tensor_type, tuple(each.shape[::-1]))
        assert ours.read(0, ours.rows).tobytes() == each.data.tobytes()


REFUSALS = {
    "empty": (b"", "is empty"),
    "html": (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "web page"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
    "ggml": (b"tjgg" + bytes(40), "old GGML format"),
    "zip": (b"PK\x03\x04" + bytes(40), "zip archive"),
    "safetensors": (safetensors(weights()), "safetensors file"),
    "noise": (bytes(100), "not a GGUF file"),
    "version 1": (gguf(version=1), "version 1.*newer file"),
    "version 4": (gguf(version=4), "version 4.*Upgrade"),
    "big-endian": (gguf(version=3 << 24), "big-endian"),
    "cut in the header": (tiny_model()[:50], "truncated: it ends inside its header"),
    "cut in the data": (tiny_model()[:-1], "truncated: it has 159 of 160 bytes"),
    "many tensors": (gguf(counts=(1 << 60, 0)), "absurd number of tensors"),
    "many keys": (gguf(counts=(0, 1 << 60)), "absurd number of keys"),
    "many strings": (gguf([key("a", ARRAY, array(STRING, 1 << 40))]), "absurd number of strings"),
    "many numbers": (gguf([key("a", ARRAY, array(U32, 1 << 62))]), "absurd number of array items"),
    "many arrays": (gguf([key("a", ARRAY, array(ARRAY, 1 << 20))]), "absurd number of arrays"),
    "long string": (gguf([key("a", STRING, b"\xff" * 8)]), "longer than 128 MiB"),
    "long string in an array": (gguf([key("a", ARRAY, array(STRING, 2, b"\xff" * 8))]), "longer than 128 MiB"),
    "long last string": (gguf([key("a", ARRAY, array(STRING, 1, b"\xff" * 8))]), "longer than 128 MiB"),
    "deep nesting": (gguf([key("a", ARRAY, array(ARRAY, 1) * 5000)]), "nested more than 4 deep"),
    "value type": (gguf([key("a", 77, b"")]), "unknown type 77"),
    "repeated key": (gguf([number("a", 1), number("a", 2)]), "'a' appears twice"),
    "zero alignment": (gguf([number("general.alignment", 0)]), "general.alignment"),
    "array alignment": (gguf([key("general.alignment", ARRAY, array(U32, 2, bytes(8)))]), "general.alignment"),
    "tensor type": (gguf([], [tensor("t", type=999)], FLOATS), "'t' in the unknown tensor type 999"),
    "withdrawn tensor type": (gguf([], [tensor("t", (32,), type=31)], FLOATS), "unknown tensor type 31"),
    "integer tensor": (gguf([], [tensor("t", type=26)], FLOATS), "unknown tensor type I32"),
    "dimensions": (gguf([], [tensor("t", (1,) * 5)], FLOATS), "5 dimensions"),
    "empty tensor": (gguf([], [tensor("t", (0, 1 << 60))], FLOATS), "impossible for F32"),
    "size that wraps": (gguf([], [tensor("t", (1 << 32, 1 << 32))], FLOATS), "impossible for F32"),
    "part of a block": (gguf([], [tensor("t", (33,), type=2)], FLOATS), "impossible for Q4_0"),
    "offset that wraps": (gguf([], [tensor("t", offset=2**64 - 32)], FLOATS), "absurd offset"),
    "odd offset": (gguf([], [tensor("t", offset=1)], FLOATS), "absurd offset"),
    "overlap": (gguf([], [tensor("a", (16,)), tensor("b", offset=32)], FLOATS), "'a' and 'b' overlap"),
    "repeated tensor": (gguf([], [tensor("a"), tensor("a", offset=32)], FLOATS), "repeats the tensor 'a'"),
    "projector": (gguf([text("general.architecture", "clip")]), "vision projector"),
    "adapter": (gguf([text("general.type", "adapter")]), "LoRA adapter"),
    "renamed part": (next(iter(split_model().values())), "one of 3 parts, but is not named as one"),
}


@pytest.mark.parametrize(("data", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusal_names_its_cause_and_leaves_nothing_open(opened, data, message):
    handles = set(os.listdir("/proc/self/fd"))
    with pytest.raises(MobileLLMError, match=message) as refusal:
        opened(data)
    assert "model.gguf" in str(refusal.value)
    assert len(os.listdir("/proc/self/fd")) <= len(handles)


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    cases = {"": "is a directory", "pipe": "not a regular file", "absent": "does not exist", "a" * 300: "Cannot read"}
    for name, message in cases.items():
        with pytest.raises(MobileLLMError, match=message):
            GGUFFile(tmp_path / name)


def test_names_from_the_file_cannot_drive_the_terminal(opened):
    with pytest.raises(MobileLLMError) as refusal:
        opened(gguf([], [tensor("\x1b[2J\n" * 1000, type=999)]))
    assert str(refusal.value).isprintable() and len(str(refusal.value)) < 500


def test_a_mutated_header_opens_whole_or_is_refused(opened):
    nested = array(ARRAY, 2, array(U32, 1, bytes(4)) + array(STRING, 1, string("x")))
    keys = [text("general.architecture", "llama"), number("general.alignment", 32), number("split.count", 1)]
    keys += [key("words", ARRAY, array(STRING, 2, string("a") + string("bc"))), key("nested", ARRAY, nested)]
    original = gguf(keys, [tensor("a", (32, 2), type=2), tensor("b", offset=64)], bytes(96))
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(1500):
        data = bytearray(original)
        for at in random.integers(0, len(data) - 96, random.integers(1, 3)):
            data[at] = random.choice([0, 1, 8, 9, 255, random.integers(256)])
        try:
            with opened(data) as file:
                dict(file.metadata)
                assert all(each.floats().shape == (each.rows, each.cols) for each in file.tensors.values())
            outcomes.add("opened")
        except MobileLLMError:
            outcomes.add("refused")
    assert outcomes == {"opened", "refused"}


def test_each_tensor_type_is_tried_once(opened, monkeypatch):
    tried = []
    monkeypatch.setattr(gguf_header, "is_supported", lambda type: tried.append(type) or True)
    file = opened(gguf([], [tensor(f"t{index}", offset=32 * index) for index in range(100)], bytes(3200)))
    assert (len(file.tensors), tried) == (100, [0])


def test_typed_access(opened):
    nan, nested = struct.pack("<f", np.nan), array(ARRAY, 1, array(U32, 0))
    file = opened(gguf([number("n", 3), key("flag", 7, b"\1"), key("nan", F32, nan), key("nested", ARRAY, nested)]))
    assert (file.get("n", int), file.get("flag", bool), file.get("absent", str, None)) == (3, True, None)
    assert type(file.get("n", float)) is float and type(file.get("n", (int, np.ndarray))) is int
    for name, kind in [("n", str), ("n", bool), ("flag", int), ("nan", float), ("nested", list)]:
        with pytest.raises(MobileLLMError, match=f"{name} is not"):
            file.get(name, kind, None)
    with pytest.raises(MobileLLMError, match="lacks the key absent"):
        file.get("absent", int)


def test_version_2_and_other_alignments(opened):
    data = np.arange(8, dtype=np.float32).tobytes()
    file = opened(gguf([number("general.alignment", 256)], [tensor("t")], data, version=2, alignment=256))
    assert file.tensors["t"].floats().tolist() == [list(range(8))]


def test_a_vocabulary_is_held_packed(opened):
    tokens = [f"é{index}" * (index % 5) for index in range(150_000)]  # spans several reads
    data = gguf([key("tokens", ARRAY, array(STRING, len(tokens), b"".join(map(string, tokens)))), number("last", 7)])
    tracemalloc.start()
    file = opened(data)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.2 * len(data)
    assert (file.get("tokens", list), file.get("last", int)) == (tokens, 7)


def test_offsets_past_4_gib_and_no_mapping(tmp_path):
    path, header = tmp_path / "sparse.gguf", gguf([], [tensor("big", (1 << 15, 5 << 13)), tensor("t", offset=5 << 30)])
    with path.open("wb") as output:
        output.write(header)
        output.seek(len(header) + (5 << 30) - 4)
        output.write(np.arange(1, 10, dtype=np.float32).tobytes())
    file = GGUFFile(path)
    assert file.tensors["big"].lookup([(5 << 13) - 1])[0, -2:].tolist() == [0, 1]
    assert file.tensors["t"].floats().tolist() == [list(range(2, 10))]
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_threads_read_at_once():
    embedding = GGUFFile(FIXTURES / "llama.gguf").tensors["token_embd.weight"]  # outlives its GGUFFile
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda row: embedding.read(row, row + 1), range(embedding.rows)))
    assert np.array_equal(np.concatenate(rows), embedding.read(0, embedding.rows))


def test_a_file_that_changes_is_not_read(opened):
    file = opened(tiny_model())
    assert GGUFFile(file.path).identity == file.identity
    file.path.write_bytes(tiny_model(seed=1))
    os.utime(file.path, ns=(1, 1))
    rewritten = GGUFFile(file.path)
    assert rewritten.identity != file.identity
    with pytest.raises(MobileLLMError, match="changed while it was in use"):
        file.tensors["weight"].floats()
    os.truncate(file.path, 10)
    with pytest.raises(MobileLLMError, match="changed while it was in use"):
        rewritten.tensors["weight"].floats()
    file.close()
    with pytest.raises(MobileLLMError, match="closed"):
        file.tensors["weight"].floats()


def test_a_deleted_file_stays_readable(opened):
    file = opened(tiny_model())
    file.path.unlink()
    assert file.tensors["weight"].read(0, 1).tobytes() == tiny_model()[-32:]


def test_a_model_split_in_three_opens_from_any_part(tmp_path):
    whole = GGUFFile(FIXTURES / "llama.gguf")
    writer = reference.GGUFWriter(tmp_path / "llama.gguf", "llama", split_max_tensors=-(-len(whole.tensors) // 3))
    for name, value in whole.metadata.items():
        if name.startswith("llama."):
            writer.add_key_value(name, value, reference.GGUFValueType.get_type(value))
    for name, each in whole.tensors.items():
        writer.add_tensor(name, each.floats().reshape(each.shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    parts = sorted(tmp_path.glob("llama-*-of-00003.gguf"))
    files = [GGUFFile(part) for part in parts]
    assert len(files) == 3 and len({file.identity for file in files}) == 1
    for file in files:
        assert (file.path, file.get("general.architecture", str)) == (parts[0], "llama")
        assert list(file.tensors) == list(whole.tensors)
    tokens, expected = fixture_logits("llama")
    assert relative_error(reference_logits(parts[1], tokens), expected) < 1e-4


def test_missing_and_wrong_parts(tmp_path):
    first, second, third = (save(tmp_path, split_model()) / name for name in split_model())
    for data, message in [(second.read_bytes(), "repeats the tensor"), (tiny_model(), "does not hold part 3 of 3")]:
        third.write_bytes(data)
        with pytest.raises(MobileLLMError, match=message):
            GGUFFile(first)
    third.write_bytes(gguf([number("split.no", 2)]))
    with pytest.raises(MobileLLMError, match="hold 2 tensors, not 3"):
        GGUFFile(first)
    third.unlink()
    with pytest.raises(MobileLLMError, match=f"Part 3 of 3 is missing: .*{third.name}"):
        GGUFFile(second)
