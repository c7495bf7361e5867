#!/usr/bin/env bash
# Chats on the phone, with the arguments of `mobile-llm chat`. It installs first if that is needed, as it is on a fresh
# Termux and after each upgrade to a new version of Python.
set -eu

if ! python -P -c 'import mobile_llm' 2>/dev/null; then
    bash "$(dirname "${BASH_SOURCE[0]}")/install.sh" </dev/null >&2
fi
exec mobile-llm chat "$@"
