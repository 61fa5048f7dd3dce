#!/bin/sh
# Fetches llama.cpp and the small model that LOCAL_MODEL names: smollm2, or gpt2 for the tests. Safe to run again.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
cache=${CALLGATE_TEST_CACHE:-$HOME/.cache/callgate-test}
model=${LOCAL_MODEL:-smollm2}
mkdir -p "$cache"

if ! command -v llama-server >/dev/null && [ ! -x "$cache/llama/bin/llama-server" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "Put llama.cpp's llama-server on PATH, or install micromamba to have it fetched." >&2
        exit 1
    fi
    micromamba create -q -y -p "$cache/llama" -c conda-forge 'llama.cpp=*=cpu*'
fi

if [ ! -f "$cache/$model.gguf" ]; then
    # Built aside and then moved, so that an interrupted run leaves no half of a model.
    work=$(mktemp -d "$cache/convert.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    if command -v uv >/dev/null; then
        uv run -q --no-project --with gguf --with huggingface-hub python "$here/to_gguf.py" "$model" "$work/model.gguf"
    else
        python3 -m venv "$work/venv"
        "$work/venv/bin/pip" install -q gguf huggingface-hub
        "$work/venv/bin/python" "$here/to_gguf.py" "$model" "$work/model.gguf"
    fi
    mv "$work/model.gguf" "$cache/$model.gguf"
fi
