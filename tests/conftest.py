import os
import signal
from pathlib import Path

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin, and the tests run side by side
# A shell's background job ignores Ctrl-C, and so would every command that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # likewise under nohup
pytest.register_assert_rewrite("support.browser")  # a plugin that is imported for its helpers too
FIXTURES = Path(__file__).parent / "fixtures"
# Kernel builds and downloaded models are slow to make, so they are kept between runs, apart from the user's own.
TEST_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "mobile-llm-tests"


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """No test sees the user's models, chats or settings."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(TEST_CACHE))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    for variable in ("HF_HOME", "HF_HUB_CACHE", "LLAMA_CACHE"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="session")
def peer():
    if "MOBILE_LLM_PEER" not in os.environ:
        pytest.skip("MOBILE_LLM_PEER is not set")
    return Path(os.environ["MOBILE_LLM_PEER"])
