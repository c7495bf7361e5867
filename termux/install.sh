#!/usr/bin/env bash
# Takes a fresh Termux to a working `mobile-llm chat`. Run it again to update, to repair, or after Python was upgraded.
set -uo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
log=${XDG_CACHE_HOME:-$HOME/.cache}/mobile-llm/install.log
pyopencl='pyopencl>=2025.1,<2027' # as in pyproject.toml

# step TITLE COMMAND...
step() {
    title=$1
    shift
    printf '\n==> %s\n' "$title" | tee -a "$log"
    "$@" 2>&1 | tee -a "$log"
    return "${PIPESTATUS[0]}"
}

# explain ADVICE, for the step that has just failed
explain() {
    printf '\nThis step failed: %s.\n%s Then run this script again.\nThe output is in %s\n' "$title" "$1" "$log"
}

fail() {
    explain "$1" >&2
    exit 1
}

build_pyopencl() {
    local version
    version=$(python -c 'import sys; print("%d.%d" % sys.version_info[:2])') || return
    pip uninstall -y pyopencl # one that is there does not import
    # Android's linker does not let an extension borrow the interpreter's symbols. Two compilers at a time fit in a
    # small phone's RAM. Without isolation, the build uses Termux's numpy and does not fetch or compile another.
    LDFLAGS="${LDFLAGS:-} -Wl,--no-as-needed -lpython$version" CMAKE_BUILD_PARALLEL_LEVEL=2 \
        pip install --no-build-isolation --no-cache-dir "$pyopencl" && python -c 'import pyopencl'
}

# A failure leaves advice in no_gpu and the script goes on, since the CPU needs none of this.
install_pyopencl() {
    if ! step "Installing the OpenCL loader and build tools" \
        pkg install -y cmake ninja make pkg-config git ocl-icd opencl-headers; then
        no_gpu=$(explain "$mirror_advice")
    elif ! step "Installing what pyopencl builds with" pip install scikit-build-core nanobind pytools; then
        no_gpu=$(explain "siphash24 fetches its source from GitHub as it builds: check that you can reach it.")
    elif ! step "Building pyopencl (some minutes; keep Termux on the screen)" build_pyopencl; then
        no_gpu=$(explain "If the compiler was killed, close other apps; otherwise please report the output.")
    fi
}

# add_script SCRIPT TARGET
add_script() {
    [ -e "$2" ] || [ -L "$2" ] && return # it may have been edited, or be the user's own
    # Termux:Widget refuses a link that leads out of its folder.
    (umask 077 && mkdir -p "${2%/*}" && install -m 700 "$here/$1" "$2")
}

if [ -z "${PREFIX:-}" ] || ! command -v pkg >/dev/null; then
    echo "This installer is for Termux on Android. On a desktop, run \`make chat\`." >&2
    exit 1
fi
trap 'echo "Interrupted. Run this script again to go on." >&2; exit 130' INT
# With the screen off, Android would let the processor sleep in the middle of a build.
if termux-wake-lock </dev/null >/dev/null 2>&1; then
    trap 'termux-wake-unlock </dev/null >/dev/null 2>&1' EXIT
fi
{ mkdir -p "${log%/*}" && : >"$log"; } 2>/dev/null || log=/dev/null
mirror_advice="Check the network and free space, or pick another mirror with \`termux-change-repo\`."
no_gpu=

# Termux does not support installing new packages beside outdated ones.
step "Upgrading Termux's packages" pkg upgrade -y -o Dpkg::Options::=--force-confold || fail "$mirror_advice"
step "Installing Python, NumPy, Pillow and clang" \
    pkg install -y python python-pip python-numpy python-pillow python-psutil clang || fail "$mirror_advice"
python -c 'import pyopencl' 2>/dev/null || install_pyopencl
step "Installing mobile-llm" pip install "${here%/*}" || fail "Check the network and free space."
step "Checking the installation" python -P -c 'from mobile_llm import LLM, Tokenizer' ||
    fail "Run \`pkg reinstall python python-numpy\`, and unset LD_LIBRARY_PATH if your shell sets it."
step "Adding the Termux:Widget shortcut" add_script shortcut.sh "$HOME/.shortcuts/mobile-llm" ||
    explain "Only the widget needs it: check ~/.shortcuts." >&2
step "Adding the hook for shared files" add_script file-editor.sh "$HOME/bin/termux-file-editor" ||
    explain "Only the share sheet needs it: check ~/bin." >&2

if [ -n "$no_gpu" ]; then
    printf '%s\n\nmobile-llm is installed for the CPU only, without the GPU.\n' "$no_gpu"
else
    printf "\nmobile-llm is installed. \`mobile-llm doctor\` shows whether it reaches the GPU.\n"
fi
echo "Start with: mobile-llm chat"
