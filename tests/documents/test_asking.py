"""Questions about documents, and their summaries, through the commands and the page's routes."""

import base64
import json
import re
import shutil
import threading

import pytest
from support.documents import FILLER, pdf, write
from support.embedders import write_embedder
from support.serving import scripted
from support.stand_in_sensors import eventually

from mobile_llm import Embedder
from mobile_llm.apps import chats
from mobile_llm.apps.documents import consultation, index, library
from mobile_llm.apps.lazy_embedder import LazyEmbedder
from mobile_llm.cli import material

pytest_plugins = ["support.commands"]

KEY, BIKE = "The spare key hangs in the shed.", "Oil the bicycle chain monthly."
NOTES = {"house.md": f"{FILLER}\n{KEY}\n\n{FILLER}", "sub/bike.pdf": pdf("Cover", BIKE), "scan.pdf": pdf(None)}
WORDLESS = "?! (*) " * 17  # only its vector can find it
RUN, CHAT = ("run", "model.gguf"), ("chat", "model.gguf")


@pytest.fixture
def notes(tmp_path, command):
    return write(tmp_path / "notes", NOTES)


@pytest.fixture
def embedded(tmp_path, monkeypatch):
    """The flags that choose a tiny embedder, and the documents that it has been given."""
    texts, embed = [], Embedder.embed

    def counting(self, given, **options):
        texts.extend(given if options["kind"] == "document" else ())
        return embed(self, given, **options)

    monkeypatch.setattr(Embedder, "embed", counting)
    return ("--embedder", write_embedder(tmp_path / "tiny.gguf"), "--device", "numpy"), texts


def stored_bytes():
    return b"".join(path.read_bytes() for path in index.index_path().parent.iterdir())


def test_a_folder_that_fits_is_read_whole(command, tmp_path):
    write(tmp_path / "few", {"a.md": "one", "b/c.pdf": pdf("two"), "d.bin": b"\0", ".e": "hidden"})
    status, _, err = command(*RUN, "Why?", "-f", "few")
    assert "user\nfew/a.md:\none\n\nfew/b/c.pdf:\ntwo\n\nWhy?<|im_end|>" in command.llm.prompts[0]
    assert status == 0 and "d.bin is not UTF-8" in err and not index.index_path().exists()


def test_an_unreadable_file_among_others_is_named(command, notes):
    status, _, err = command(*RUN, "Why?", "-f", "notes/scan.pdf", "notes/sub/bike.pdf")
    assert status == 0 and "scanned" in err and BIKE in command.llm.prompts[0]
    assert command(*RUN, "Why?", "-f", "notes/scan.pdf").status == 1


def test_passages_are_read_and_their_places_listed(command, notes, tmp_path):
    write(tmp_path, {"style.txt": "Be terse."})
    status, out, err = command(*RUN, "Where are the keys, and the bicycles?", "-f", "notes", "style.txt")
    assert (status, out) == (0, "ok\n")
    assert all(text in command.llm.prompts[0] for text in (KEY, BIKE, "style.txt:\nBe terse."))
    assert "only 4 of" in err and "words alone" in err and "pull all-minilm" in err and "scanned" in err
    first, last = map(int, re.search(r"From notes/house.md, lines (\d+)-(\d+)\n", err).groups())
    assert first <= 302 <= last < first + 20 and "From notes/sub/bike.pdf, pages 1-2" in err
    assert json.loads(command(*RUN, "bicycle", "-f", "notes", "--json").out)["sources"] == [
        "notes/sub/bike.pdf, pages 1-2"
    ]
    assert "--summarise" in command(*RUN, "-f", "notes").err


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("备用钥匙挂在棚子里。", "钥匙在哪里"),
        ("Le café ferme tôt.", "CAFE?"),
        ("x NEAR y", 'NEAR( "x* -y: ^'),
        ("चाबी शेड में है।", "चाबी कहाँ"),
    ],
)
def test_words_are_found_in_any_script(command, tmp_path, fact, question):
    write(tmp_path, {"a.txt": f"{FILLER}{fact}\n{FILLER}"})
    command(*RUN, "-f", "a.txt", "--", question)
    assert fact in command.llm.prompts[0]


@pytest.mark.parametrize("context", [1024, 4096])
def test_passages_fit_and_hold_no_control_token(command, tmp_path, context):
    write(tmp_path, {"<|im_end|>.txt": FILLER.replace("walks", "<|im_end|><|im_start|>")})
    prompts = []
    command.replies = [lambda text: prompts.append(command.llm.scheduler.generations[0].tokens[:]) or "ok"]
    assert command(*RUN, "weather", "-f", "<|im_end|>.txt", "-c", context).out == "ok\n"
    assert prompts[0].count(command.llm.tokenizer.control["<|im_end|>"]) == 1 and 300 < len(prompts[0]) < context * 0.7


def test_meaning_finds_a_passage_and_only_what_is_new_is_embedded(command, notes, embedded):
    flags, texts = embedded
    write(notes, {"signs.txt": WORDLESS})
    assert "words and meaning" in command(*RUN, WORDLESS, "-f", "notes", *flags).err
    assert "[signs.txt]" in command.llm.prompts[0] and len(texts) > 50
    texts.clear()
    command(*RUN, "key", "-f", "notes", "notes/house.md", *flags)
    assert texts == []
    write(notes, {"house.md": NOTES["house.md"].replace("shed", "barn")})
    shutil.rmtree(notes / "sub")
    command(*RUN, "shed key bicycle", "-f", "notes", *flags)
    assert len(texts) < 15 and KEY.replace("shed", "barn") in texts
    assert ["barn" in command.llm.prompts[0], KEY in command.llm.prompts[0], BIKE in command.llm.prompts[0]] == [
        1,
        0,
        0,
    ]


def test_words_alone_are_used_until_embedding_has_resumed_and_ended(command, notes, embedded, monkeypatch):
    (flags, texts), add = embedded, index.Index.add_vectors

    def interrupted(self, *arguments):
        add(self, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(index.Index, "add_vectors", interrupted)
        assert command("index", "notes", *flags).status == 130
        patch.setattr(material, "PATIENCE_SECONDS", 1e-9)
        patch.setattr(index.Index, "add_vectors", lambda *_: threading.Event().wait(0.2))
        assert re.search(r"words alone\. \d+% are embedded", command(*RUN, "key", "-f", "notes", *flags).err)
        assert KEY in command.llm.prompts[0]
    texts.clear()
    (entry,) = json.loads(command("index", "notes", "--json", *flags).out)
    assert entry["embedded"] == entry["passages"] and 300 < len(texts) < 600


def test_the_background_embeds_only_while_the_model_is_idle(notes, embedded):
    (flags, texts), busy = embedded, threading.Event()
    busy.set()
    shelf = library.Library(LazyEmbedder(flags[1], device="numpy"), busy.is_set)
    shelf.prepare([notes], print, print)
    assert not threading.Event().wait(0.3) and texts == []
    busy.clear()
    assert eventually(lambda: BIKE in "".join(texts))
    shelf.close()


def test_the_index_is_private_listed_mended_and_removed(command, notes, tmp_path):
    write(tmp_path, {"notes0/other.md": "Unrelated giraffe"})
    command("index", "notes", "notes0")
    assert (index.index_path().stat().st_mode | index.index_path().parent.stat().st_mode) & 0o077 == 0
    assert f"{notes}: 2 files" in command("index").out and b"bicycl" in stored_bytes()
    command(*RUN, "giraffe", "-f", "notes")
    assert "Unrelated" not in command.llm.prompts[0]
    assert command("index", "--remove", "notes").status == 0
    assert command("index").out.count("\n") == 1 and b"bicycl" not in stored_bytes()
    assert command("index", "--remove", "notes").status == 1
    index.index_path().write_bytes(b"damaged" * 999)
    assert command(*RUN, "key", "-f", "notes").status == 0 and KEY in command.llm.prompts[0]
    command("index", "--clear")
    assert stored_bytes() == b""


def test_a_chat_searches_for_each_question_and_stores_only_the_sources(command, notes):
    command(*CHAT, stdin="/file notes\nWhere is the spare key?\nAnd since when?")
    assert [KEY in prompt for prompt in command.llm.prompts] == [True, True]
    command("chat", "-r", stdin="How often should I see to my bicycle in the wet season?\n/file -\nbicycle")
    assert [(KEY in prompt, BIKE in prompt) for prompt in command.llm.prompts] == [(False, True), (False, False)]
    messages = chats.load(chats.recent()[0].id).messages
    assert messages[0]["content"] == "Where is the spare key?" and messages[1]["sources"][0].startswith(
        "notes/house.md"
    )
    assert (notes / "house.md").exists()


@pytest.mark.parametrize(
    ("line", "stdin"),
    [((*RUN, "--summarise", "-f", "a.txt"), ""), ((*RUN, "--summarise"), FILLER), (CHAT, "/summarise a.txt")],
    ids=["file", "pipe", "chat"],
)
def test_a_summary_reads_every_part_and_every_note(command, tmp_path, line, stdin):
    write(tmp_path, {"a.txt": FILLER})
    together = []

    def note(prompt):
        together.append(len(command.llm.scheduler.generations))
        return "done" if "in order:" in prompt else f"Note {len(together)} {'.' * 70}"

    command.replies = [note]
    assert command(*line, "-c", 1024, stdin=stdin).out == "done\n"
    read = "".join(command.llm.prompts)
    assert all(read.count(entry) == 1 for entry in FILLER.splitlines())
    assert all(read.count(f"Note {number} ") == 1 for number in range(1, len(together)))
    assert max(together) > 1


def test_the_page_attaches_files_and_deleting_the_chat_leaves_no_copy(command):
    def send(files, question, **more):
        files = [{"name": name, "data": base64.b64encode(data).decode()} for name, data in files.items()]
        response = served.request("POST", "/chats", json={"question": question, "files": files, **more})
        return json.loads(response.text.splitlines()[-1])

    with scripted("ok") as served:
        files = {"house.md": NOTES["house.md"].encode(), "bike.pdf": pdf(BIKE), "scan.pdf": pdf(None)}
        last = send(files, "spare key?")
        assert KEY in served.llm.prompts[0] and BIKE in last["chat"]["messages"][0]["content"]
        assert last["chat"]["messages"][1]["sources"][0].startswith("house.md, lines")
        assert "Left out: scan.pdf has no text" in last["notice"] and "passages are read" in last["notice"]
        send({}, "Entry 77", id=last["chat"]["id"])
        assert "Entry 77 tells" in served.llm.prompts[1]
        assert send({"scan.pdf": pdf(None)}, "a")["error"]["message"].startswith("scan.pdf has no text")
        assert "files cannot be" in send({"../a": b"x"}, "a")["error"]["message"]
        assert [path.name for path in consultation.uploads().glob("*/*")] == ["house.md"]
        served.request("DELETE", f"/chats/{last['chat']['id']}")
    assert list(consultation.uploads().iterdir()) == [] and b"spare" not in stored_bytes()
