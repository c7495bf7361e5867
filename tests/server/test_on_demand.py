"""Loading and freeing models, other programs' caches, and the commands that show them."""

import hashlib
import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import pytest
from support.embedders import write_embedder
from support.scripted import ScriptedLLM
from support.serving import HI, KEY, serving
from support.stand_in_sensors import eventually
from support.tiny_models import write_model

from mobile_llm import LLM, Embedder, MobileLLMError
from mobile_llm.apps.lazy_embedder import LazyEmbedder
from mobile_llm.cli.main import execute
from mobile_llm.device import heap
from mobile_llm.selection.budget import TooLarge
from mobile_llm.server import hosting, models
from mobile_llm.storage import config_dir
from mobile_llm.weights import store

HUB, FLAT, OLLAMA = NAMES = ["me/Tiny-GGUF:Q4_0", "you/Org_Tiny-GGUF:Q8_0", "tiny:latest"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """One model in each program's cache, beside what is unfinished or damaged."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(heap, "trim", lambda: None)  # a collection takes long in a process of many tests
    model = write_model(tmp_path / "tiny.gguf", metadata={"llama.context_length": 512})
    digest = hashlib.sha256(model.read_bytes()).hexdigest()
    places = {
        HUB: "huggingface/hub/models--me--Tiny-GGUF/snapshots/abc/tiny-Q4_0.gguf",
        FLAT: "llama.cpp/you_Org_Tiny-GGUF_Org_Tiny-Q8_0.gguf",
        OLLAMA: f"ollama/blobs/sha256-{digest}",
    }
    files = {name: tmp_path / place for name, place in places.items()}
    for path in files.values():
        path.parent.mkdir(parents=True)
        shutil.copy(model, path)
    files[HUB].with_name("tiny-Q8_0.gguf").symlink_to("unfinished")
    (manifests := tmp_path / "ollama/manifests/registry.ollama.ai/library/tiny").mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    (manifests / "latest").write_text(json.dumps({"layers": [layer]}))
    (manifests / "damaged").write_text("{")
    return files


@pytest.fixture
def opened():
    return []


@pytest.fixture
def served(files, opened):
    """Each model says its own name."""

    def open_llm(path, is_own, context):
        opened.append(name := next(name for name in files if files[name] == path))
        return ScriptedLLM(path, [name], delay=0.001, power="fast")

    with serving(None, LazyEmbedder(device="numpy"), open_llm=open_llm) as served:
        served.ollama = ollama.Client(served.url, headers={"Authorization": f"Bearer {KEY}"})
        served.ask = lambda name, **more: served.ollama.chat(name, HI, **more).message.content
        served.loaded = lambda: [each.model for each in served.ollama.ps().models]
        yield served


def test_other_programs_models_are_found_listed_and_never_deleted(files, capsys):
    spellings = {"ME/tiny-gguf": HUB, "you/Org_Tiny-GGUF:q8_0": FLAT, "tiny": OLLAMA, OLLAMA: OLLAMA}
    with store.no_downloads():
        assert [store.resolve(each) for each in spellings] == [files[name] for name in spellings.values()]
        with pytest.raises(MobileLLMError, match="pull me/Tiny-GGUF:Q8_0"):
            store.resolve("me/Tiny-GGUF:Q8_0")
    (states := files[FLAT].parents[1] / "mobile-llm" / "states").mkdir(parents=True)
    (states / "a").write_bytes(bytes(2_000_000))
    assert execute(["list"]) == 0
    listed = capsys.readouterr()
    assert [line.split()[0] for line in listed.out.splitlines()] == sorted(NAMES) and "states 2 MB" in listed.err
    assert [execute(["rm", name]) for name in NAMES] == [1] * 3 and all(path.exists() for path in files.values())
    assert execute(["show", "tiny", "--json"]) == 0 and json.loads(capsys.readouterr().out)["context"] == 512
    assert execute(["show", "smollm2-135m"]) == 1


def test_the_named_model_is_loaded_once_and_nothing_else_is_opened(served, opened, files, capsys):
    assert [each.model for each in served.ollama.list().models] == sorted(NAMES)
    assert served.ollama.show("tiny").modelinfo["llama.context_length"] == 512
    assert served.request("GET", "/health").json()["device"] is None and opened == []
    assert [served.ask(name) for name in (HUB, "tiny", "me/tiny-gguf", "local-model")] == [HUB, OLLAMA, HUB, HUB]
    for name in ("smollm2-135m", "me/Other", "me/Tiny-GGUF:Q8_0", str(files[FLAT].parents[1] / "tiny.gguf"), "../x"):
        assert served.post(model=name).status_code == 404
    assert opened == [HUB, OLLAMA]
    assert execute(["ps", "--port", str(served.address[1]), "--api-key", KEY]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [OLLAMA, HUB]
    turn = served.request("POST", "/chats", json={"question": "Hi", "model": FLAT}).text.splitlines()[-1]
    assert json.loads(turn)["chat"]["messages"][-1]["content"] == FLAT


def test_keep_alive_and_scarce_memory_free_a_model(served, monkeypatch):
    served.ask(HUB, keep_alive=-1), served.ask(FLAT, keep_alive="50ms"), served.ask(OLLAMA)
    assert eventually(lambda: served.loaded() == [HUB, OLLAMA])
    assert served.ollama.generate(OLLAMA, keep_alive=0).done_reason == "unload"
    assert served.loaded() == [HUB]
    monkeypatch.setattr(models, "LOW_BYTES", 1 << 60)
    monkeypatch.setattr(models, "LOW_IDLE_SECONDS", 0)
    served.ask(HUB, keep_alive=-1)
    assert eventually(lambda: served.loaded() == [])


def test_twenty_clients_take_turns_where_only_one_model_fits(served, opened, monkeypatch):
    def client(number):
        names = [NAMES[(number + turn) % 2] for turn in range(3)]
        return [(served.ask(name), len(served.server.models.loaded) <= 1) for name in names] == [
            (n, True) for n in names
        ]

    monkeypatch.setattr(models, "SPARE_BYTES", 1 << 60)
    with ThreadPoolExecutor(20) as pool:
        assert all(pool.map(client, range(20)))
    assert 2 <= len(opened) < 40  # those who wait for the same model share its loading


def test_after_the_idle_time_a_reply_starts_from_the_saved_prompt_cache_unless_a_chat_was_deleted():
    def ask():
        reply = served.post(model=HUB, max_tokens=3, temperature=0).json()
        assert eventually(lambda: not served.server.models.loaded and not served.server.models._changing.locked())
        return (
            reply["choices"],
            reply["usage"]["prompt_tokens_details"]["cached_tokens"],
            reply["usage"]["prompt_tokens"],
        )

    with serving(None, open_llm=lambda path, *_: LLM(path, device="numpy"), idle_seconds=0.05) as served:
        reply, cached, tokens = ask()
        assert (cached, ask()) == (0, (reply, tokens - 1, tokens))
        served.request("DELETE", "/chats/20270101-000000-abcd")
        assert ask()[1] == 0


def test_an_embedder_is_loaded_by_its_name(served, files):
    path = write_embedder(files[FLAT].with_name("me_Vectors_e5-F16.gguf"))
    with Embedder(path, device="numpy") as embedder:
        expected = embedder.embed(["the cat", "cat " * 200], truncate=True)
        alone = embedder.embed(["the cat"])[0]
    found = served.ollama.embed("me/Vectors", ["the cat", "cat " * 200], options={"temperature": 1}).embeddings
    np.testing.assert_array_equal(np.float32(found), expected)
    np.testing.assert_array_equal(np.float32(served.ollama.embeddings("me/Vectors", "the cat").embedding), alone)
    cut = served.ollama.embed("me/Vectors", "cat " * 200, options={"num_ctx": 12})
    assert cut.prompt_eval_count == 12
    assert "is an embedding model" in served.post(model="me/Vectors").text


def test_the_command_takes_its_address_and_idle_time_from_the_settings_and_cannot_download(monkeypatch):
    def serve(server):
        with pytest.raises(MobileLLMError, match="no request starts"), store.writing("me/Other"):
            pass
        seen.append((server.url, server.models.idle_seconds, server.models.loaded))

    with socket.create_server(("127.0.0.1", 0)) as free:
        port, seen = free.getsockname()[1], []
    config_dir().mkdir(parents=True)
    (config_dir() / "config.toml").write_text(f'host = "localhost"\nport = {port}\nidle-minutes = 0.5')
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(hosting.Server, "serve_until_stopped", serve)
    assert execute(["serve"]) == 0
    assert seen == [(f"http://127.0.0.1:{port}", 30, [])]


def test_num_ctx_sets_the_context_as_far_as_training_and_memory_allow(files, monkeypatch):
    def open_llm(path, is_own, context):
        if context > 300:
            raise TooLarge("It does not fit.")
        contexts.append(max(context, 100))
        return ScriptedLLM(path, ["x" * 600], power="fast", context=contexts[-1])

    def ask(num_ctx, turns=0):
        """The tokens held at the end, and the messages dropped; or the error."""
        messages = [*HI, {"role": "assistant", "content": "y" * 10}] * turns + HI
        body = {"model": HUB, "messages": messages, "stream": False, "options": {"num_ctx": num_ctx}}
        reply = served.request("POST", "/api/chat", json=body).json()
        return reply.get("error") or (reply["prompt_eval_count"] + reply["eval_count"], "dropped_messages" in reply)

    contexts = []
    monkeypatch.setattr(models, "DEFAULT_CONTEXT", 100)
    with serving(None, open_llm=open_llm) as served:
        assert [ask(None), ask(0), ask(60), ask(60, 4)] == [(100, False), (100, False), (60, False), (60, True)]
        assert "raise num_ctx" in ask(5) and contexts == [100]
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(ask, [240] * 4, [4] * 4)) == {(240, False)} and contexts == [100, 240]
        # The model was trained on 512, and half of that fits.
        assert [ask(131072), ask(131072)] == [(256, False)] * 2 and contexts == [100, 240, 256]
        assert "num_ctx 131072 gives room for 256" in ask(131072, 10)
        served.request("POST", "/api/chat", json={"model": HUB, "keep_alive": 0})
        assert ask(None) == (100, False)
