"""Who is let in, the limits, and clients that misbehave."""

import contextlib
import gc
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.scripted import scripted_llm
from support.serving import KEY, scripted, serving
from support.stand_in_sensors import Scripted, eventually

from mobile_llm.engine.batching import MOST_SEQUENCES
from mobile_llm.errors import MobileLLMError
from mobile_llm.power.readings import Readings
from mobile_llm.power.sensors import Sensors
from mobile_llm.server import access, body, tools
from mobile_llm.server.jobs import MAX_WAITING, Job
from mobile_llm.storage import config_dir

ENDLESS = {"ignore_eos": True, "logit_bias": {"65": 100}}


@pytest.fixture(scope="module")
def served():
    with scripted("Hello.") as served:
        yield served


@pytest.mark.parametrize("path", ["/v1/models", "/v1/chat/completions", "/health", "/chats", "/chats/a", "/other"])
@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", KEY, "Bearer é"])
def test_all_but_the_page_needs_the_key(served, path, header):
    response = served.request("GET", path, {"Authorization": header})
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")


def test_the_page_is_open_holds_no_key_and_has_a_strict_policy(served):
    response = served.request("GET", "/", {"Authorization": None})
    assert "<textarea" in response.text
    assert KEY not in response.text
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "site.invalid"}, 403),
        ({"Host": "localhost.site.invalid"}, 403),
        ({"Host": "127.0.0.1@site.invalid"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "site.invalid", "Origin": "http://site.invalid"}, 403),
        ({"Host": "site.invalid", "Origin": "capacitor://localhost"}, 403),
    ],
)
def test_host_and_origin_headers(served, headers, status):
    for path in ("/", "/health"):
        response = served.request("GET", path, headers)
        assert response.status_code == status
        assert "access-control-allow-origin" not in response.headers


ORIGINS = ["capacitor://localhost", "app://obsidian.md", "moz-extension://1234", "https://site.invalid", "null"]
PREFLIGHT = {"Authorization": None, "Access-Control-Request-Method": "POST"}


@pytest.mark.parametrize("origin", ORIGINS)
def test_the_key_lets_any_origin_in(served, origin):
    asked = PREFLIGHT | {"Origin": origin, "Access-Control-Request-Headers": "authorization, x-api-key"}
    preflight = served.request("OPTIONS", "/v1/chat/completions", asked)
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (204, origin)
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-api-key"
    for headers in ({}, {"Authorization": None, "x-api-key": KEY}):
        response = served.request("GET", "/v1/models", {"Origin": origin} | headers)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)
    for path in ("/", "/v1/models", "/chats"):
        assert served.request("GET", path, {"Origin": origin, "Authorization": "Bearer wrong"}).status_code == 401


def test_without_a_key_apps_are_let_in_and_pages_are_not_and_there_are_no_chats():
    with serving(scripted_llm("Hello."), key=None) as served:
        assert served.chat().choices[0].message.content == "Hello."  # apps that must send some key
        assert served.request("GET", "/api/tags", {"Authorization": None}).status_code == 200
        assert served.request("GET", "/api/tags", {"Host": "site.invalid"}).status_code == 403
        for method in ("GET", "OPTIONS"):
            response = served.request(method, "/api/tags", PREFLIGHT | {"Origin": "http://localhost:9"})
            assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
        for method, path in (("GET", "/chats"), ("POST", "/chats"), ("GET", "/chats/a"), ("GET", "/chat.js")):
            assert served.request(method, path).status_code == 404
    with pytest.raises(MobileLLMError, match="--no-key"):
        access.Gate(None, None, "phone.invalid", loopback=False, open_paths=(), answer=None)


@pytest.mark.parametrize("sent", [b"", b"POST /v1/comp", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\nGET /"])
def test_a_connection_that_brings_no_request_is_closed(served, monkeypatch, sent):
    monkeypatch.setattr(body, "PATIENCE_SECONDS", 0.1)
    with socket.create_connection(served.address, timeout=4) as connection:
        connection.sendall(sent)
        while connection.recv(1 << 16):
            pass
        assert connection.recv(1) == b""


def test_beyond_loopback_addresses_are_ours_and_other_names_are_not():
    gate = access.Gate(None, KEY, "phone.invalid", loopback=False, open_paths=(), answer=None)
    assert [gate.is_ours(host) for host in ("192.0.2.1:80", "phone.invalid", "site.invalid")] == [True, True, False]


def test_the_key_is_private_and_stays():
    key, path = access.stored_key(), config_dir() / "api-key"
    assert len(key) >= 32
    assert path.stat().st_mode & 0o777 == 0o600
    assert access.stored_key() == key
    path.write_bytes(b"\xef\xbb\xbfmine\r\n")
    path.chmod(0o644)
    assert access.stored_key() == "mine"
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text("\n")
    with pytest.raises(MobileLLMError, match="api-key"):
        access.stored_key()
    path.unlink()
    path.mkdir(0o700)
    with pytest.raises(MobileLLMError, match="give --api-key"):
        access.stored_key()


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b'{"temperature": NaN}', 400),
        (b"[" * 200_000, 400),
        (b'{"\\ud800": 1, "messages": [{"role": "user", "content": "Hi"}]}', 400),
        (b'\xef\xbb\xbf{"messages": [{"role": "user", "content": "Hi"}]}', 200),
        (b" " * (body.MAX_BYTES + 1), 413),
        (iter([b" " * body.MAX_BYTES, b" "]), 413),
    ],
    ids=range(9),
)
def test_bodies(served, data, status):
    assert served.request("POST", "/v1/chat/completions", data=data).status_code == status


def test_half_a_surrogate_pair_in_a_prompt_is_no_crash(served):
    assert served.post(messages=[{"role": "user", "content": "\ud83d"}]).status_code in (200, 400)


def test_an_announced_large_body_is_refused_before_it_comes(served):
    with served.raw(missing=(size := body.MAX_BYTES_WITH_PICTURES), user="x" * size) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_that_never_ends_times_out(served, monkeypatch):
    monkeypatch.setattr(body, "PATIENCE_SECONDS", 0.1)
    with served.raw(missing=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize(("method", "path", "status"), [("GET", "/v1/other", 404), ("GET", "/v1/completions", 405)])
def test_wrong_routes_answer_in_the_same_shape(served, method, path, status):
    response = served.request(method, path)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")
    assert response.headers.get("allow") == {405: "POST"}.get(status)


@pytest.mark.parametrize(
    ("readings", "reason"),
    [(Readings(battery_temp=52, battery_percent=80), "52"), (Readings(battery_percent=3, plugged=False), "3%")],
)
def test_a_hot_or_flat_phone_gives_503(readings, reason):
    with scripted("Hello.", power="balanced") as served:
        served.llm.governor.sensors = Sensors([Scripted(readings)])
        response, health = served.post(), served.request("GET", "/health").json()
    assert response.status_code == 503
    assert reason in response.json()["error"]["message"]
    assert int(response.headers["retry-after"]) > 0
    assert (health["temperature"], health["battery"]) == (readings.temperature, readings.battery_percent)
    assert served.llm.prompts == []


def test_health_gives_the_device_and_the_speed(served):
    served.chat()
    health = served.request("GET", "/health").json()
    assert (health["device"]["backend"], health["model"], health["context"]) == ("numpy", "scripted", 4096)
    assert health["tokens_per_second"] > 0


def test_a_slow_schema_holds_up_nobody_else(served, monkeypatch):
    begun, answered = threading.Event(), threading.Event()
    monkeypatch.setattr(tools, "Schema", lambda schema: (begun.set(), answered.wait(5)))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(
            served.post, response_format={"type": "json_schema", "json_schema": {"schema": {"const": 1}}}
        )
        assert begun.wait(5)
        assert served.chat().choices[0].message.content == "Hello."
        assert not slow.done()
        answered.set()
        assert slow.result().json()["choices"][0]["message"]["content"] == "1"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_and_the_model(stream):
    with scripted("Hello.", delay=0.01, context=100_000) as served:
        jobs = served.jobs
        with served.raw(stream=stream, **ENDLESS):
            assert eventually(lambda: served.llm.prompts)
            reply = jobs.running[0].replies[0]
            waiting = [served.raw(stream=stream, **ENDLESS) for _ in range(MOST_SEQUENCES - 1 + MAX_WAITING)]
            assert eventually(lambda: jobs.waiting == MAX_WAITING)
            with pytest.raises(openai.RateLimitError) as caught:
                served.chat()
            assert int(caught.value.response.headers["retry-after"]) > 0
            assert served.request("GET", "/health").json()["waiting"] == MAX_WAITING
            for connection in waiting:
                connection.close()
            assert eventually(lambda: not jobs.waiting)
        assert eventually(lambda: not jobs.running)
        assert served.chat().choices[0].message.content == "Hello."
        assert reply.finish_reason == "cancelled"


def test_requests_are_decoded_together():
    with scripted("Hello.", delay=0.002, context=100_000, speculate=False) as served, contextlib.ExitStack() as others:
        for _ in range(MOST_SEQUENCES - 1):
            others.enter_context(served.raw(**ENDLESS))
        assert eventually(lambda: len(served.llm.prompts) == MOST_SEQUENCES - 1)
        assert served.chat().choices[0].message.content == "Hello."
        assert served.llm.executable.submissions.count(MOST_SEQUENCES) >= 3


def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(body, "PATIENCE_SECONDS", 0.2)
    with scripted("Hello.", delay=0.001, context=100_000) as served:
        served.server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with served.raw(stream=True, logprobs=True, top_logprobs=20, **ENDLESS):
            assert eventually(lambda: served.llm.prompts)
            reply = served.jobs.running[0].replies[0]
            assert served.chat().choices[0].message.content == "Hello."
            assert eventually(lambda: reply.finish_reason == "cancelled")


def test_a_shutdown_tells_the_clients():
    with scripted("", delay=0.01, context=100_000) as served, ThreadPoolExecutor() as pool:
        stream = served.chat(stream=True, extra_body=ENDLESS)
        waiting = pool.submit(served.post, **ENDLESS)
        assert eventually(lambda: len(served.jobs.running) == 2)
        served.server.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert waiting.result().status_code == 503


def test_twenty_clients_get_their_own_replies_and_leave_nothing_behind():
    def echo(prompt):
        return re.search(r"client \d+;", prompt)[0] * 4

    def client(number):
        messages = [{"role": "user", "content": f"client {number};"}]
        together.wait()
        if number % 5 == 0:  # leaves in the middle of its request, or of its reply
            with served.raw(missing=number % 2, messages=messages, stream=True):
                time.sleep(0.02)
            return None
        if number % 2:
            return served.chat(messages).choices[0].message.content
        text = ""
        for chunk in served.chat(messages, stream=True):
            time.sleep(0.005)
            text += chunk.choices[0].delta.content or ""
        return text

    together = threading.Barrier(20)
    with scripted(echo, delay=0.002, speculate=False) as served, ThreadPoolExecutor(20) as pool:
        for _ in range(2):
            texts = {number: text for number, text in enumerate(pool.map(client, range(20))) if text is not None}
            assert texts == {number: f"client {number};" * 4 for number in texts}
            assert len(texts) == 16

        def no_job_is_left():
            gc.collect()
            return not any(type(each) is Job and each.work.args[0] is served.llm for each in gc.get_objects())

        assert eventually(no_job_is_left)
