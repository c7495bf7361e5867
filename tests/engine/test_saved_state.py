import errno
import os
import shutil
import signal

import pytest
from watched_llm import DEVICES, KINDS, assert_as_if_cold, assistant, tiny_opener, user

from mobile_llm.engine import saved

open_tiny = pytest.fixture(tiny_opener)

QUESTION = [user("A question that is longer than any of the windows.")]


@pytest.fixture(autouse=True)
def states(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "cache_dir", lambda: tmp_path / "cache")
    monkeypatch.setattr(saved, "SPARE_BYTES", 0)
    return tmp_path / "cache" / "states"


def saved_chat(llm, name="chat", messages=QUESTION):
    reply = llm.chat(messages, max_tokens=30, seed=0, logit_bias=dict.fromkeys(b"bcdfg", 100))
    reply.read()
    llm.save_state(name)
    saved.wait()
    return [*messages, reply.message, user("Go on.")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", KINDS)
def test_a_restart_reads_only_what_is_new(open_tiny, architecture, device):
    first, llm = (open_tiny(architecture, device=device) for _ in range(2))
    messages = saved_chat(first)
    for chat, unread in ((messages, 28), (QUESTION, 12)):  # the next turn, and a retry
        assert llm.load_state("chat")
        reply = llm.chat(chat, max_tokens=3, logprobs=5)
        assert_as_if_cold(reply, llm.prompt_tokens(chat), first)
        assert reply.prompt_tokens - reply.cached_tokens <= unread


def test_a_restart_keeps_the_place_where_old_turns_were_cut(open_tiny):
    first, llm = (open_tiny(context=400) for _ in range(2))
    messages = saved_chat(first, messages=[user("One"), assistant("Two")] * 20 + QUESTION)
    assert llm.load_state("chat")
    reply = llm.chat(messages, max_tokens=1)
    reply.read()
    assert reply.dropped_messages
    assert reply.prompt_tokens - reply.cached_tokens < 30


def test_a_state_of_other_settings_or_weights_is_not_used(open_tiny):
    saved_chat(open_tiny())
    assert open_tiny().load_state("chat")
    assert not open_tiny().load_state("another")
    assert not open_tiny(kv="q8_0").load_state("chat")
    assert not open_tiny(context=256).load_state("chat")
    other_path = open_tiny()
    other_path.executable.state_format = "other"
    assert not other_path.load_state("chat")
    assert not open_tiny(file={"type": "Q8_0"}).load_state("chat")


def test_a_damaged_state_is_not_used(open_tiny, states):
    llm = open_tiny()
    saved_chat(llm)
    (path,) = states.iterdir()
    whole = path.read_bytes()
    assert path.stat().st_mode & 0o077 == 0
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 33, 60, len(whole) // 2)]
    for damaged in (b"", whole[:32], whole[:-1], whole + b"\0", whole[:32] + bytes(len(whole) - 32), *flipped):
        path.write_bytes(damaged)
        assert not llm.load_state("chat")


def test_the_least_recently_used_states_make_room(open_tiny, states, monkeypatch):
    llm = open_tiny()
    saved_chat(llm, "a")
    monkeypatch.setattr(saved, "TOTAL_BYTES", saved.path_of("a").stat().st_size * 5 // 2)
    saved_chat(llm, "../b")
    (states / ".killed.tmp").touch()
    for path in states.iterdir():
        os.utime(path, (0, 0))
    assert llm.load_state("a")
    saved_chat(llm, "c")
    assert set(states.iterdir()) == {saved.path_of("a"), saved.path_of("c")}
    saved.remove("a")
    assert not llm.load_state("a")


def test_a_full_or_unusable_disk_is_harmless(open_tiny, states, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    llm = open_tiny()
    saved_chat(llm)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        saved_chat(llm)
    assert list(states.iterdir()) == [saved.path_of("chat")]
    assert llm.load_state("chat")

    monkeypatch.setattr(saved, "SPARE_BYTES", 1 << 60)
    saved_chat(llm, "other")
    assert not llm.load_state("other")
    shutil.rmtree(states)
    states.touch()
    saved_chat(llm)
    assert not llm.load_state("chat")


def test_a_forked_child_can_save_and_close(open_tiny):
    llm = open_tiny()
    saved_chat(llm)
    llm.save_state("parent")
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            llm.save_state("child")
            llm.close()
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert llm.load_state("child")
