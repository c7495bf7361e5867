import errno
import json
import os
import random
import shutil
import threading
from pathlib import Path

import pytest

from mobile_llm.apps import chats
from mobile_llm.apps.turn import Turn, last_question
from mobile_llm.engine import saved
from mobile_llm.errors import MobileLLMError
from mobile_llm.storage import data_dir

pytest_plugins = ["support.commands"]
WRITTEN_BY_0_1_0 = Path(__file__).parents[1] / "fixtures" / "data-0.1.0"  # by its terminal chat and its server

FORMAT_1 = """{
 "format": 1,
 "model": "smollm2-135m",
 "messages": [
  {"role": "system", "content": "Be brief."},
  {"role": "user", "content": "Où est\\nParis ?"},
  {"role": "assistant", "content": "En France.", "reasoning_content": "Easy."}
 ]
}
"""


def chat_of(question):
    return chats.Chat("tiny", [{"role": "user", "content": question}, {"role": "assistant", "content": "ok"}])


def put(name, data):
    chats.folder().mkdir(parents=True, exist_ok=True)
    chats.path_of(name).write_bytes(data)


@pytest.mark.parametrize("data", [FORMAT_1.encode(), FORMAT_1.replace("\n", "\r\n").encode("utf-8-sig")])
def test_format_1_opens_whole(data):
    put("old", data)
    chat = chats.load("old")
    assert (chat.model, chat.title) == ("smollm2-135m", "Où est Paris ?")
    assert chat.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Où est\nParis ?"},
        {"role": "assistant", "content": "En France.", "reasoning_content": "Easy."},
    ]


@pytest.mark.parametrize("name", ["terminal", "page"])
def test_chats_of_release_0_1_0_open_whole_and_go_on(command, name):
    shutil.copytree(WRITTEN_BY_0_1_0, data_dir())
    data = chats.path_of(name).read_bytes()
    assert chats.encode(chats.load(name)) == data
    assert command("chat", "model.gguf", "--id", name, stdin="more").status == 0
    more = [{"role": "user", "content": "more"}, {"role": "assistant", "content": "ok"}]
    assert chats.load(name).messages == json.loads(data)["messages"] + more


def test_deleting_a_chat_takes_its_text_from_the_history_and_the_caches(tmp_path):
    shutil.copytree(WRITTEN_BY_0_1_0, data_dir())
    chats.remember_line("/file secret.txt", "terminal")
    chats.remember_line("of\n# another", "page")
    state = saved.path_of("terminal")
    state.parent.mkdir(parents=True)
    for path in (state, state.with_name(".abcdefgh.tmp"), chats.folder() / ".abcdefgh.tmp"):
        path.write_text("secret")
    assert "Où est\nmon secret ?" in chats.remembered_lines()
    chats.delete("terminal")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]
    assert chats.remembered_lines() == ["/file note.txt", "/new", "Unrelated", "of\n# another"]

    chats.path_of("page").unlink()
    assert chats.remembered_lines() == ["/file note.txt", "/new", "Unrelated"]
    assert "another" not in (data_dir() / "history").read_text()


def test_unknown_keys_are_kept():
    record = {"format": 1, "model": "m", "title": "T", "messages": [{"role": "user", "content": "a", "images": ["x"]}]}
    put("later", json.dumps(record).encode())
    chats.save(chats.load("later"))
    assert json.loads(chats.path_of("later").read_text()) == record


def test_no_run_of_turns_loses_a_text_or_a_finished_answer():
    chance = random.Random(1)
    for _ in range(200):
        messages, texts = [], set()
        for step in range(8):
            questions = [each["content"] for each in messages if each["role"] == "user"]
            retry = questions and chance.random() < 0.4
            question = questions[-1] if retry else f"q{step}"
            reply = {"role": "assistant", "content": f"r{step}" * chance.randrange(3)}
            reason = chance.choice(["stop", "length", "cancelled", "error", "battery", None])
            finished = {each["content"] for each in messages if "finish_reason" not in each and each["role"] != "user"}
            at = last_question(messages) if retry or chance.random() < 0.4 else None
            messages = Turn(messages, question, at=at).transcript(reply, reason)
            texts |= {question, reply["content"]}
            assert {each["content"] for each in chats.all_messages(messages)} | {""} == texts | {""}
            if reason in ("stop", "length"):
                assert [each["content"] for each in messages[-2:]] == [question, reply["content"]]
            else:
                assert {each["content"] for each in messages} >= finished | {question}


def test_files_are_readable_private_and_exact():
    chat = chat_of("你好 \udc80 \x1b")
    chats.save(chat)
    assert chats.load(chat.id) == chat
    assert "你好" in chats.path_of(chat.id).read_text()
    assert chats.path_of(chat.id).stat().st_mode & 0o777 == 0o600
    assert chats.folder().stat().st_mode & 0o777 == 0o700


def test_writers_of_one_transcript_all_keep_their_turns():
    first = chat_of("start")
    chats.save(first)
    copies = [chats.load(first.id) for _ in range(6)]

    def go_on(chat, name):
        for turn in range(3):
            chat.messages.append({"role": "user", "content": f"{name}.{turn}"})
            chats.save(chat)

    threads = [threading.Thread(target=go_on, args=(chat, name)) for name, chat in enumerate(copies)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    found = sorted([each["content"] for each in chats.load(summary.id).messages] for summary in chats.recent())
    assert found == [["start", "ok", f"{name}.0", f"{name}.1", f"{name}.2"] for name in range(6)]


@pytest.fixture(autouse=True)
def private_cache(private_folders, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("spent", [False, True])
def test_a_disk_that_fills_gives_up_the_reserve_and_the_saved_states(monkeypatch, tmp_path, spent):
    def used():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    def fsync(_):
        if used() > capacity:
            raise OSError(errno.ENOSPC, "No space left on device")

    chat = chat_of("one")
    chats.save(chat)
    if spent:
        saved.path_of("other").parent.mkdir(parents=True)
        (chats.folder().parent / "reserve").rename(saved.path_of("other"))
    capacity = used()
    monkeypatch.setattr(os, "fsync", fsync)
    for _ in range(3):
        chat.messages.append({"role": "user", "content": "x" * 100_000})
        chats.save(chat)
    assert chats.load(chat.id).messages == chat.messages


def test_a_full_disk_leaves_the_old_file(monkeypatch):
    chat = chat_of("one")
    chats.save(chat)
    chat.messages.append({"role": "user", "content": "two"})

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(MobileLLMError, match="No space left"):
        patch.setattr(os, "fsync", full)
        chats.save(chat)
    assert len(chats.load(chat.id).messages) == 2
    chats.save(chat)
    assert os.listdir(chats.folder()) == [f"{chat.id}.json"]
    assert len(chats.load(chat.id).messages) == 3


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "cannot be read"),
        (b"\xff\xfe", "cannot be read"),
        (b"[" * 100_000, "cannot be read"),
        (b"[]", "not a saved chat"),
        (b'{"format": 1, "model": "m", "messages": [{"role": "user"}]}', "not a saved chat"),
        (b'{"format": 2}', "newer release"),
    ],
    ids=range(6),
)
def test_a_damaged_file_hides_no_other(data, cause):
    chats.save(chat_of("fine"))
    put("bad", data)
    found = {summary.id: summary for summary in chats.recent()}
    assert cause in found.pop("bad").error
    assert [(summary.title, summary.turns) for summary in found.values()] == [("fine", 1)]


def test_listing_opens_only_the_page_asked_for(monkeypatch):
    for number in range(100):
        put(f"c{number}", FORMAT_1.encode())
        os.utime(chats.path_of(f"c{number}"), (number, number))
    opened, load = [], chats.load
    monkeypatch.setattr(chats, "load", lambda name: opened.append(name) or load(name))
    assert [summary.id for summary in chats.recent(3, offset=2)] == opened == ["c97", "c96", "c95"]


@pytest.mark.parametrize("name", ["../x", "", ".", "a/b", "a\n"])
def test_an_id_cannot_leave_the_folder(name):
    with pytest.raises(MobileLLMError, match="not the id"):
        chats.load(name)


@pytest.mark.parametrize("as_escapes", [False, True])
def test_a_search_finds_words_however_the_file_spells_them(as_escapes):
    record = json.loads(chats.encode(chat_of('Straße\n"a/b\\c" ÉTÉ')))
    put("a", json.dumps(record, ensure_ascii=as_escapes).replace("/", "\\/").encode())
    found = {words: len(chats.recent(words=words)) for words in ("STRASSE été", '"a/b\\c"', "a/c", "content", "été x")}
    assert list(found.values()) == [1, 1, 0, 0, 0], found
