#!/bin/sh
# Sets up all that the tests need, unless SKIP_SETUP is set, and runs them. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # images often set it, and the tests start Python thousands of times
# Huge pages, where glibc can have them, take a tenth off each import of torch.
export GLIBC_TUNABLES="${GLIBC_TUNABLES-glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216}"

# pyenv and the like build Python without optimisations. The system's is quicker, if it is whole and as new.
python_path() {
    version='import ensurepip, os, sys, sysconfig
os.stat(sysconfig.get_path("include") + "/Python.h")
print(sys.version_info[:2])'
    system=$(/usr/bin/python3 -c "$version" 2>/dev/null) || system=none
    if [ "$(uname -s)" = Linux ] && [ "$system" = "$(python3 -c "$version" 2>/dev/null)" ]; then printf /usr/bin:; fi
    printf %s "$PATH"
}

set_up() (
    # trainready itself finds the torch for the tests, and they reuse the wheels that it fetched.
    export TRAINREADY_HOME="$PWD/.test/home" TRAINREADY_BIN_DIR="$PWD/.test/bin"
    # Where a wheelhouse has it, its vendor is not asked.
    for wheel in "${PIP_FIND_LINKS:-/nowhere}"/torch-*+cpu-*.whl; do
        [ ! -e "$wheel" ] || mirror=$PWD/.test/empty-mirror
    done
    mkdir -p .test/empty-mirror
    PATH=$(python_path) TRAINREADY_MIRROR=${TRAINREADY_MIRROR:-${mirror:-}} sh install.sh --yes --backend cpu

    manager=$TRAINREADY_HOME/managers/$(sed -n 's/.*"manager": "\(.*\)".*/\1/p' "$TRAINREADY_HOME/manager.json")
    uv() { UV_CACHE_DIR="${UV_CACHE_DIR:-$TRAINREADY_HOME/uv-cache}" "$manager/bin/uv" --quiet "$@"; }
    uv venv --allow-existing --python "$TRAINREADY_HOME/current/bin/python" .venv
    "$manager/bin/python" -m tests.support.prepared lock
    uv pip install --python .venv --preview-features pylock -r .test/pylock.toml
    uv pip install --python .venv --editable . --group dev
    .venv/bin/python -m tests.support.prepared bytecode
)

[ -n "${SKIP_SETUP:-}" ] || set_up
unset TRAINREADY_HOME TRAINREADY_BIN_DIR
exec .venv/bin/python -m pytest "$@"
