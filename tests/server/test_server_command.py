"""`mobile-llm serve`, as a process and as a service."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from support.tiny_models import write_model

from mobile_llm.cli.main import execute
from mobile_llm.server import hosting
from mobile_llm.storage import config_dir

pytest_plugins = ["support.commands"]
SERVICE = Path(__file__).parents[2] / "termux" / "service"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_on_loopback_logs_no_prompt_and_stops_cleanly_in_mid_reply(tmp_path, stop):
    model = write_model(tmp_path / "tiny.gguf", metadata={"llama.context_length": 4096})
    command = [sys.executable, "-m", "mobile_llm", "serve", model, "--port=0", "--device=numpy", "--max-rate=20"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url, key = re.fullmatch(r"Chat: (http://127\.0\.0\.1:\d+)/#key=(\S+)\n", process.stdout.readline()).groups()
            assert key == (config_dir() / "api-key").read_text().strip()
            with openai.OpenAI(base_url=f"{url}/v1", api_key=key) as client:
                messages, endless = [{"role": "user", "content": "a secret"}], {"ignore_eos": True}
                stream = client.chat.completions.create(
                    model="tiny", messages=messages, stream=True, extra_body=endless
                )
                next(stream)
                process.send_signal(stop)
                with pytest.raises(openai.APIError, match="shutting down"):
                    list(stream)
            output, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode == 0
    assert "secret" not in output + errors
    assert errors.endswith("Ctrl-C stops it.\n")


def test_settings_and_flags_are_the_defaults_of_requests(command, monkeypatch):
    config_dir().mkdir(parents=True)
    (config_dir() / "config.toml").write_text(
        'model = "model.gguf"\ntemperature = 0\nseed = 1\nstop = ""\nthink = false'
    )
    servers = []
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(hosting.Server, "serve_until_stopped", lambda server: None)
    monkeypatch.setattr(hosting, "App", lambda models, jobs, defaults, library: servers.append(defaults))
    write_model(Path("model.gguf"))
    assert command("serve", "--port=0", "--seed=2").status == 0
    assert servers == [{"temperature": 0, "seed": 2, "stop": (), "think": False}]
    assert "stop cannot be" in command("serve", "--port=0", "--stop=").err


def test_a_busy_port_is_named_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert execute(["serve", "missing.gguf", f"--port={port}"]) == 1
    assert f"Port {port} is in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["m.gguf", "--api-key", ""], "--api-key"), (["m.gguf", "--host", ""], "--host"), ([], "No model")],
)
def test_bad_arguments(capsys, arguments, named):
    assert execute(["serve", *arguments]) == 1
    assert named in capsys.readouterr().err


def test_the_service_runs_the_server_and_stays_down_after_a_refusal(tmp_path):
    for name in ("mobile-llm", "sv"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >&2\n')
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}

    def output(*arguments):
        return subprocess.check_output(["sh", *arguments], cwd=SERVICE, env=environment, text=True)

    assert output("run") == "mobile-llm serve\n"
    assert output("finish", "1", "0") == output("finish", "127", "0") == f"sv down {SERVICE}\n"
    assert output("finish", "-1", "9") == output("finish", "0", "0") == ""
