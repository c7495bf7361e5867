"""The routes behind the page: what is on disk, and when."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from support.serving import HI, scripted
from support.stand_in_sensors import eventually
from support.tiny_models import write_model

from mobile_llm.apps import chats
from mobile_llm.server import page_turn

pytest_plugins = ["support.commands"]
ENDLESS = "".join(f"w{number} " for number in range(700))
PROGRAM = f"""
from mobile_llm.cli import main, options
from support.scripted import scripted_llm

options.open_llm = lambda model, flags: scripted_llm({ENDLESS!r}, delay=0.01, speculate=False)
main.main()
"""


@pytest.fixture
def served(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with scripted("Hello.", context=8192, speculate=False) as served:
        yield served


def turn(served, **body):
    return map(json.loads, served.request("POST", "/chats", json=body, stream=True).iter_lines())


def finished(served, **body):
    return list(turn(served, **body))[-1]


def endless(served, **body):
    served.llm.replies, served.llm.executable.delay = [ENDLESS], 0.02
    events = turn(served, **body)
    chat_id = next(events)["chat"]["id"]
    assert next(events)["text"]
    return chat_id, events


def contents(chat_id):
    return [each["content"] for each in chats.load(chat_id).messages]


def test_the_terminal_resumes_a_chat_with_the_servers_file_and_context(served, command):
    finished(served, question="7" * 4500)
    assert command("chat", "--resume", stdin="b").status == 0
    assert command.opened == [(str(served.llm.path), {"context": 8192})]
    assert "7" * 4500 in command.llm.prompts[0]


def test_a_chat_from_the_terminal_keeps_its_settings_and_its_draft(served):
    chat = chats.Chat("other", list(HI), settings={"context": 9000, "stop": ["l"], "power": "cool"}, draft="later")
    chats.save(chat)
    finished(served, id=chat.id, retry=True)
    assert contents(chat.id) == ["Hi", "He"]
    assert (chats.load(chat.id).settings, chats.load(chat.id).draft) == (chat.settings, "later")


def test_a_chat_that_is_changed_during_a_reply_goes_on_as_a_copy(served):
    chat_id, events = endless(served, question="a")
    assert served.request("POST", "/chats", json={"id": chat_id, "question": "b"}).status_code == 409
    chats.path_of(chat_id).write_bytes(chats.encode(chats.Chat("other", list(HI))))
    served.request("POST", f"/chats/{chat_id}/stop")
    last = list(events)[-1]
    assert "copy" in last["notice"] and contents(chat_id) == ["Hi"] and contents(last["chat"]["id"])[0] == "a"


def test_a_reply_that_no_page_follows_is_stopped_and_marked(served, monkeypatch):
    served.llm.replies, served.llm.executable.delay = [ENDLESS], 0.02
    with served.request("POST", "/chats", json={"question": "a"}, stream=True) as response:
        events = map(json.loads, response.iter_lines())
        chat_id, _ = next(events)["chat"]["id"], next(events)
    monkeypatch.setattr(page_turn, "UNWATCHED_SECONDS", 0.1)
    assert eventually(lambda: not served.server.jobs.running)
    assert eventually(lambda: chats.load(chat_id).messages[-1].get("finish_reason") == "cancelled")


def test_a_chat_deleted_during_its_reply_stays_deleted_with_its_state(served):
    chat_id = finished(served, question="a")["chat"]["id"]
    served.llm.save_state(chat_id)
    assert served.llm.load_state(chat_id)
    _, events = endless(served, id=chat_id, question="b")
    served.request("DELETE", f"/chats/{chat_id}")
    list(events)
    assert not chats.recent() and not served.llm.load_state(chat_id)


def test_bad_turns_store_nothing(served, tmp_path):
    bad = [{"id": "../escape", "question": "a"}, {"id": "absent", "question": "a"}, {"question": 1}, {}]
    for body in [*bad, {"retry": True}, {"question": "a", "other": 1}, {"question": "7" * 9000}]:
        assert served.request("POST", "/chats", json=body).status_code == 400
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_server_that_is_ended_during_a_reply_keeps_the_question_and_what_was_shown(number, tmp_path):
    model = write_model(tmp_path / "tiny.gguf")
    line = [sys.executable, "-c", PROGRAM, "serve", model, "--port", "0", "--api-key", "k", "--system", "s"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            url = server.stdout.readline().split()[1].partition("#")[0] + "chats"
            response = requests.post(url, json={"question": "a"}, headers={"Authorization": "Bearer k"}, stream=True)
            events = map(json.loads, response.iter_lines())
            chat_id, shown = next(events)["chat"]["id"], next(events)["text"]
            if number == signal.SIGKILL:
                assert eventually(lambda: len(contents(chat_id)) == 3)
            server.send_signal(number)
            if number != signal.SIGKILL:
                shown += "".join(event.get("text", "") for event in events)
            server.wait(30)
        finally:
            server.kill()
    *asked, reply = chats.load(chat_id).messages
    assert [each["content"] for each in asked] == ["s", "a"]
    assert reply["content"].startswith(shown) and reply["finish_reason"] == "cancelled"


def test_a_chat_deleted_by_a_terminal_in_mid_reply_stays_deleted(served, monkeypatch):
    monkeypatch.setattr(page_turn, "CHECKPOINT_SECONDS", 0.05)
    chat_id = finished(served, question="a")["chat"]["id"]
    _, events = endless(served, id=chat_id, question="b")
    chats.delete(chat_id)
    assert "deleted elsewhere" in list(events)[-1]["notice"] and not chats.recent()
