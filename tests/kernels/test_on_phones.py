"""The vendors' families under tools/as_phone.py, which runs this file's other half and the other tests as a phone."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import TEST_CACHE
from support.backends import decoded_logits, open_path, opencl_device
from support.programs import need
from support.tiny_models import fixture_logits, prompt_logits, reference_logits, relative_error, write_model

from mobile_llm import models
from mobile_llm.weights.gguf_file import GGUFFile
from tools.as_phone import COUNTERS, PHONES

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="as_phone.py needs x86-64")]


def run_as(phone, selection, folder, *options, paths="gpu", under="tests/kernels"):
    need("cc")
    tool = [
        sys.executable,
        ROOT / "tools/as_phone.py",
        phone,
        "--report",
        folder / "counts.json",
        "--verbose",
        *options,
    ]
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "", "--tb=short", "-pno:cacheprovider", "-k", selection]
    env = os.environ | {"MOBILE_LLM_TEST_PATHS": paths, "XDG_CACHE_HOME": str(TEST_CACHE.parent)}
    env["MOBILE_LLM_TEST_DEVICE"] = "gpu"
    env["CL_CONFIG_USE_VECTORIZER"] = "False"  # these tests spend their time building, and it is most of that
    done = subprocess.run([*tool, "--", *tests, under], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]
    assert json.loads((folder / "counts.json").read_text())["refusals"] == 0, done.stderr[-2000:]


def counts():
    return dict(zip(COUNTERS, np.fromfile(os.environ["PHONE_COUNTERS"], np.int64).tolist(), strict=False))


@pytest.mark.skipif("PHONE_COUNTERS" not in os.environ, reason="the other tests here run it as a phone")
@pytest.mark.filterwarnings("error")
def test_decoding_inside_a_phone(tmp_path):
    file, (tokens, _) = (
        write_model(tmp_path / "m.gguf", tensors={"output.weight": None}, type="Q4_0"),
        fixture_logits("llama"),
    )
    model = GGUFFile(file)
    backend, expected = open_path(models.load(model).graph, "gpu"), reference_logits(file, tokens)
    vendor = opencl_device()[0].vendor
    assert backend.config.family == (vendor if vendor in ("adreno", "mali") else "generic")
    assert relative_error(prompt_logits(backend, tokens), expected) < 4e-2
    backend.rewind(0)
    assert relative_error(decoded_logits(backend, tokens), expected) < 4e-2

    backend.submit([1], 1)
    backend.candidates()
    for token in range(50):
        before = counts()
        backend.submit([token], 1)
        backend.candidates()
        used = {name: count - before[name] for name, count in counts().items()}
        assert 0 < used["launches"] <= 8 * model.metadata["llama.block_count"] + 8
        assert used["waits"] == 1
        assert used["copied_bytes"] + used["mapped_bytes"] <= 4096
        assert used["allocations"] == used["kernels_created"] == used["source_builds"] == 0


@pytest.mark.parametrize("phone", PHONES)
def test_a_token_is_right_and_cheap_on_every_phone(phone, tmp_path):
    run_as(phone, "inside_a_phone", tmp_path)


@pytest.mark.parametrize(("phone", "limit"), [("adreno-740", "32"), ("mali-g715", "64"), ("mali-g715", "32")])
def test_kernels_that_allow_only_small_groups(phone, limit, tmp_path):
    run_as(phone, "inside_a_phone", tmp_path, "--kernel-group", limit)


@pytest.mark.parametrize("phone", ["adreno-740", "mali-g715"])
@pytest.mark.parametrize(
    "selection",
    [
        "(test_tensor_types and not every_shape) or test_gpu_prefill",
        "test_kernel_ops or test_small_allocations or test_top_candidates",
        "test_fixture or (test_executables and gemma4)",
        "test_experts",
    ],
    ids=["types", "operations", "models", "experts"],
)
def test_the_vendor_families(phone, selection, tmp_path):
    run_as(phone, f"on_path and ({selection})", tmp_path)


@pytest.mark.parametrize("phone", ["adreno-740", "mali-g715"])
def test_a_reply_is_the_same_alone_and_in_company(phone, tmp_path):
    """With sliding windows and shared caches, and with recurrent state."""
    run_as(phone, "alone_and_in_company and (gemma4 or qwen35)", tmp_path, under="tests/engine/test_batches.py")


@pytest.mark.parametrize("phone", ["adreno-740", "mali-g715"])
def test_draft_models_leave_a_reply_as_it_is(phone, tmp_path):
    run_as(
        phone,
        "trained or (itself and llama) or (small and qwen35)",
        tmp_path,
        under="tests/engine/test_draft_models.py",
    )


def test_the_generic_family(tmp_path):
    """With the float products of a GPU that has no others, and 4 KiB of local memory."""
    run_as("powervr", "on_path and (every_type or test_fixture or quantised_caches)", tmp_path)
