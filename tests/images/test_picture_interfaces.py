"""Pictures through the commands, the server and the store, which must show a model the tiles that Python would."""

import base64
import json
import os
import shutil

import pytest
from support.fake_hub import FakeHub
from support.pictures import drawn, mmproj_path, model_path, opened, saved
from support.serving import serving

from mobile_llm import LLM, MobileLLMError
from mobile_llm.apps import chat_pictures, chats
from mobile_llm.cli import options
from mobile_llm.engine import vision
from mobile_llm.images.sources import data_url, with_pictures
from mobile_llm.server import body
from mobile_llm.weights import companions, store

NAME = "gemma3"
MODEL = model_path(NAME)
FLAGS = ("--device", "numpy", "--temperature", "0", "-n", "12")
OPTIONS = {"temperature": 0, "max_tokens": 12}
OPEN_LLM = options.open_llm
pytest_plugins = ["support.commands"]
FIRST, SECOND = saved(drawn((90, 60), 1), "JPEG"), saved(drawn((60, 90), 5))


@pytest.fixture
def command(command, monkeypatch, tmp_path):
    """With real models."""
    monkeypatch.setattr(options, "open_llm", OPEN_LLM)
    (tmp_path / "FIRST.JPG").write_bytes(FIRST)
    (tmp_path / "second").write_bytes(SECOND)
    return command


@pytest.fixture
def read(monkeypatch):
    """The keys of the tiles in each prompt that is answered."""
    prompts, in_prompt = [], vision.Vision.in_prompt

    def noting(self, prompt):
        pictures = in_prompt(self, prompt)
        prompts.append([span.encoding.key for span in pictures.spans])
        return pictures

    monkeypatch.setattr(vision.Vision, "in_prompt", noting)
    return prompts


@pytest.fixture
def first_and_second(read):
    reply_to("", FIRST, SECOND)
    return read.pop()


def asking(text, *sources):
    return [{"role": "user", "content": with_pictures(text, sources)}]


def reply_to(text, *sources):
    with opened(NAME) as llm:
        return llm.chat(asking(text, *sources), **OPTIONS).read()


def stored():
    return sorted(path.read_bytes() for path in chat_pictures.folder().iterdir())


def test_run_takes_pictures_beside_text(command, tmp_path, read):
    (tmp_path / "note.txt").write_text("A note")
    result = command("run", MODEL, "-f", "FIRST.JPG", "note.txt", "second", *FLAGS, "--json", "--", "Why?")
    assert json.loads(result.out)["text"] == reply_to("note.txt:\nA note\n\nWhy?", FIRST, SECOND)
    assert read[0] == read[1] and len(set(read[0])) == 2


def test_run_refuses_a_damaged_picture_and_a_model_that_cannot_see(command, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(FIRST[:-300])
    result = command("run", "absent.gguf", "-f", "cut.jpg", "second", *FLAGS, "--", "Why?")
    assert result.status == 1 and "cut.jpg is a damaged JPEG" in result.err
    blind = shutil.copy(MODEL, "blind.gguf")
    assert "has no vision projector" in command("run", blind, "-f", "second", *FLAGS).err
    assert command("run", blind, "-f", "second", "--mmproj", mmproj_path(NAME), *FLAGS).status == 0


def test_a_batch_finds_pictures_beside_its_file_and_answers_a_changed_one_again(
    command, tmp_path, read, first_and_second
):
    first, second = first_and_second
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.jpg").write_bytes(FIRST)
    lines = [{"prompt": "A", "image": "a.jpg"}, {"prompt": "B", "images": [data_url(SECOND), "a.jpg"]}]
    lines.append({"messages": asking("C", "../second")})
    (tmp_path / "set/in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    arguments = "run", MODEL, "--batch", "set/in.jsonl", "-o", "out.jsonl", *FLAGS
    assert command(*arguments).status == 0
    assert list(filter(None, read)) == [[first], [second, first], [second]]
    read.clear()
    (tmp_path / "second").write_bytes(FIRST)
    assert command(*arguments).status == 0 and list(filter(None, read)) == [[first]]
    (tmp_path / "second").unlink()
    assert "line 3: Cannot read" in command(*arguments).err


def test_a_chat_keeps_its_pictures_through_retries_edits_and_restarts(
    command, tmp_path, read, first_and_second, monkeypatch
):
    first, second = first_and_second
    assert command("chat", MODEL, "-f", "FIRST.JPG", *FLAGS, stdin="A\n/retry\n/edit B\n/file second\nC").status == 0
    assert read == [[first]] * 3 + [[first, second]]
    (tmp_path / "FIRST.JPG").unlink()
    monkeypatch.setattr(vision.Vision, "encode", None)
    assert command("chat", "--resume", stdin="/retry\nD").status == 0
    assert read[4:] == [[first, second]] * 2 and stored() == sorted([FIRST, SECOND])


def test_deleting_a_chat_removes_the_pictures_that_no_other_has(command):
    command("chat", MODEL, *FLAGS, stdin="/file second\nA")
    (older,) = chats.recent()
    command("chat", MODEL, *FLAGS, stdin="/file second\n/file FIRST.JPG\nB")
    chats.delete(next(each.id for each in chats.recent() if each.id != older.id))
    assert stored() == [SECOND]
    chats.delete(older.id)
    assert stored() == []


def test_a_refused_picture_waits_for_a_model_that_can_see(command, read, first_and_second):
    blind = shutil.copy(MODEL, "blind.gguf")
    result = command("chat", blind, *FLAGS, stdin="/file second\nA")
    assert "has no vision projector" in result.err and stored() == []
    command("chat", blind, *FLAGS, stdin=f"/file second\nA\n/model {MODEL}\n/retry")
    assert read == [first_and_second[1:]]


def test_a_projector_is_not_passed_on_to_the_next_model(command):
    other = model_path("idefics3")
    result = command("chat", MODEL, "--mmproj", mmproj_path(NAME), *FLAGS, stdin=f"/model {other}\n/file second\nA")
    assert result.status == 0, result.err


def test_a_transcript_cannot_name_a_file_outside_the_store():
    with pytest.raises(MobileLLMError):
        chats.save(chats.Chat("m", [{"role": "user", "content": "", "pictures": ["../../key"]}]))


@pytest.mark.parametrize("script", ['cp FIRST.JPG "$3"', ': >"$3"', None])
def test_photo_uses_the_camera_or_says_how_to_set_it_up(command, tmp_path, monkeypatch, read, first_and_second, script):
    if script:
        (tmp_path / "termux-camera-photo").write_text(f"#!/bin/sh\ncd {tmp_path}; {script}\n")
        (tmp_path / "termux-camera-photo").chmod(0o700)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    result = command("chat", MODEL, *FLAGS, stdin="/photo\nA")
    works = script and "cp" in script
    assert read == [first_and_second[:1] if works else []] and ("Termux:API" in result.err) != bool(works)


def test_the_server_takes_a_large_photo_and_opens_nothing(tmp_path, read):
    large = FIRST + bytes(4 * body.MAX_BYTES)
    (tmp_path / "a.jpg").write_bytes(FIRST)
    with serving(opened(NAME)) as served:
        reply = served.chat(asking("Why?", data_url(large)), **OPTIONS)
        assert reply.choices[0].message.content == reply_to("Why?", large) and read[0] == read[1] != []
        for url in (str(tmp_path / "a.jpg"), (tmp_path / "a.jpg").as_uri(), f"{served.url}/style.css"):
            response = served.post(messages=asking("Why?", url))
            assert response.status_code == 400 and "not a base64 data: URL" in response.text
        response = served.post(messages=asking("Why?", data_url(FIRST[:-300])), stream=True)
        assert response.status_code == 400 and "damaged JPEG" in response.text
        assert served.post(messages=asking("a b" * body.MAX_BYTES)).status_code == 413


def test_the_pages_turn_stores_its_picture_and_shows_it_small(read, first_and_second):
    def turn(**given):
        return json.loads(served.request("POST", "/chats", json=given).text.splitlines()[-1])["chat"]

    with serving(opened(NAME), **OPTIONS) as served:
        chat = turn(question="A", files=[{"name": "IMG.JPG", "data": base64.b64encode(FIRST).decode()}])
        turn(id=chat["id"], retry=True)
        (name,) = chat["messages"][0]["pictures"]
        assert served.request("GET", f"/pictures/{name}").json()["url"].startswith("data:image/jpeg;base64,/9j/")
        assert served.request("GET", f"/pictures/{name}", {"Authorization": ""}).status_code == 401
        assert served.request("GET", "/pictures/key").status_code == 404
    assert read == [first_and_second[:1]] * 2 and stored() == [FIRST]


@pytest.fixture
def hub(monkeypatch):
    server, projector = FakeHub(), mmproj_path(NAME).read_bytes()
    server.repos["me/eye"] = {"eye-F16.gguf": MODEL.read_bytes(), "mmproj-F32.gguf": b"", "mmproj-F16.gguf": projector}
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("no_proxy", "*")
    yield server
    server.close()


def test_the_projector_is_fetched_at_the_first_picture_and_removed_with_its_model(hub):
    for downloads in (1, 2):
        with LLM("me/eye", device="numpy") as llm:
            llm.chat(asking("Hi"), **OPTIONS).read()
            assert len(hub.downloads) == downloads
            assert llm.chat(asking("Why?", FIRST), **OPTIONS).prompt_tokens > 100
    assert len(hub.downloads) == 2 and not store.unfinished()
    assert store.remove("me/eye") == MODEL.stat().st_size + mmproj_path(NAME).stat().st_size


def test_pull_fetches_the_projector_on_request_and_keeps_no_bad_one(hub, command):
    good, hub.repos["me/eye"]["mmproj-F16.gguf"] = hub.repos["me/eye"]["mmproj-F16.gguf"], MODEL.read_bytes()
    assert "vision projector was not kept" in command("pull", "me/eye", "--mmproj").err
    hub.repos["me/eye"]["mmproj-F16.gguf"] = good
    path = command("pull", "me/eye", "--mmproj").out.strip()
    assert sorted(os.listdir(os.path.dirname(path))) == ["eye-F16.gguf", "mmproj-F16.gguf", "model.json"]


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("Gem-3-4B-Q4_0 Gem-3-4B-UD-Q4_K_XL mmproj-BF16 mmproj-F16", "mmproj-F16"),
        ("Gem-3-4B-Q4_0 mmproj-model-f16", "mmproj-model-f16"),
        ("Gem-3-4B-Q4_0 Other-Q4_0 mmproj-Gem-3-4B-F16 mmproj-gem-3-4b-Q8_0", "mmproj-gem-3-4b-Q8_0"),
        ("Gem-3-4B.Q4_K_M Gem-3-4B.mmproj-f16", "Gem-3-4B.mmproj-f16"),
        ("Gem-3-4B-Q4_0-00001-of-00002 mmproj-Gem-3-4B-F16", "mmproj-Gem-3-4B-F16"),
        ("Gem-3-4B-it-Q4_0 mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("Gem-3-4B-Q4_0 Other-Q4_0 mmproj-F16", None),
        ("Gem-3-4B-Q4_0 mmproj-Gem-3-12B-F16", None),
    ],
)
def test_a_projector_is_paired_only_where_the_names_leave_no_doubt(files, chosen):
    names = [f"{name}.gguf" for name in files.split()]
    assert companions.choose(names[0], names, companions.MMPROJ) == (chosen and f"{chosen}.gguf")
