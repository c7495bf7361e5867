"""Requests with the fields and default values that each app's source code builds them from."""

import pytest
from support.serving import HI

pytest_plugins = ["support.says"]
CHAT = {"model": "scripted", "messages": [{"role": "system", "content": "Be brief."}, *HI], "stream": True}
PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0}
CHATTER = {"temperature": 1, "top_p": 1, "seed": -1, **PENALTIES}
CHATTER_MORE = {"top_k": 100, "mirostat": 0, "mirostat_tau": 0, "mirostat_eta": 0}
CHATTER_TEXT = {"min_p": 0, "top_a": 0, "smoothing_factor": 0, "tfs": 1, "typical": 1, "repetition_penalty": 1}
CHATTER_TEXT |= {"repetition_penalty_range": 1, "grammar": "", "ignore_eos": False, "dynatemp_range": 1}
CHATTER_TEXT |= {"skip_special_tokens": False, "max_tokens": 256, "stream": True, "stop": ["User:"]}
TAVERN = {"num_predict": 300, "num_ctx": 8192, "stop": ["\nUser:"], "temperature": 0.7, "repeat_penalty": 1.2}
TAVERN |= {"top_k": 40, "top_p": 0.5, "tfs_z": 1, "typical_p": 1, "seed": -1, "repeat_last_n": 0, "min_p": 0}
TAVERN |= {"mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, **PENALTIES}
RAW = {"model": "scripted", "prompt": "Hi", "raw": True, "stream": True}
USAGE = {"stream_options": {"include_usage": True}}
REQUESTS = {
    "ChatterUI, chat": ("/v1/chat/completions", CHAT | CHATTER | {"max_tokens": 256, "stop": []}),
    "ChatterUI, text": ("/v1/completions", {"prompt": "Hi"} | CHATTER | CHATTER_MORE | CHATTER_TEXT),
    "ChatterUI, Ollama": (
        "/api/generate",
        RAW | {"keep_alive": "5m", "options": CHATTER | CHATTER_MORE | {"num_predict": 256, "typical_p": 1}},
    ),
    "ChatterUI, Claude": (
        "/v1/messages",
        CHAT | {"messages": HI, "system": "", "max_tokens": 256, "temperature": 1, "top_k": 100, "stop_sequences": []},
    ),
    "Two spellings": ("/v1/chat/completions", CHAT | {"repetition_penalty": 1, "repeat_penalty": 1.2}),
    "RikkaHub": ("/v1/chat/completions", CHAT | USAGE),
    "RikkaHub, reasoning": ("/v1/chat/completions", CHAT | USAGE | {"reasoning_effort": "low"}),
    "Chatbox": ("/v1/chat/completions", CHAT | {"temperature": 0.7, "top_p": 1, "max_tokens": 4096}),
    "SillyTavern, chat": (
        "/v1/chat/completions",
        CHAT | PENALTIES | {"temperature": 1, "max_tokens": 300, "top_p": 1, "top_k": 0, "logit_bias": {}},
    ),
    "SillyTavern, Ollama": ("/api/generate", RAW | {"keep_alive": -1, "options": TAVERN}),
    "Open WebUI": ("/v1/chat/completions", CHAT),
    "Open WebUI, Ollama": ("/api/chat", CHAT | {"stream": False, "num_predict": 1000, "options": {}, "metadata": {}}),
}


@pytest.mark.parametrize("app", REQUESTS)
def test_an_apps_usual_request_is_answered(says, app):
    path, body = REQUESTS[app]
    response = says("~").request("POST", path, json=body)
    assert (response.status_code, response.text.count('"~"')) == (200, 1), response.text
