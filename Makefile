# On a desktop. Each target installs what it needs into .venv. On a phone, use termux/install.sh.
PYTHON ?= python3
MODEL ?= smollm2-360m
BIN := .venv/bin
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4
# The CPU's kernels need clang; where the system has none, one comes from pip.
EXTRAS := $(shell command -v clang >/dev/null || echo [clang])
# The standard streams are left to the chat, which may be in a pipe.
INSTALL := </dev/null >&2 $(BIN)/pip install --quiet --disable-pip-version-check --editable

.PHONY: chat test test-slow test-all lint

chat: .venv/installed
	@$(BIN)/mobile-llm chat $(MODEL)

test: .venv/installed-dev
	$(PYTEST)

test-slow: .venv/installed-dev
	$(INSTALL) '.[frameworks]'
	$(PYTEST) -m slow

test-all: test test-slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -m venv .venv </dev/null >&2

.venv/installed: pyproject.toml | $(BIN)/pip
	@echo "Installing into .venv" >&2
	@$(INSTALL) ".$(EXTRAS)"
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	@echo "Installing into .venv, with the test tools" >&2
	@$(INSTALL) ".[pocl,dev]"
	@$(BIN)/python -c 'from mobile_llm.device import driver; driver.find_devices()' 2>/dev/null || { \
		echo "The tests need OpenCL, and no driver works here: adding Intel's (0.8 GB) to .venv" >&2; \
		$(INSTALL) ".[intel]"; }
	@touch $@ .venv/installed
