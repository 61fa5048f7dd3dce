#!/bin/sh
# Serves the model that LOCAL_MODEL names, as prepare.sh made it, on loopback. Usage: serve.sh PORT [OPTION...]
set -eu
port=${1:?Usage: serve.sh PORT}
shift
here=$(cd "$(dirname "$0")" && pwd)
cache=${CALLGATE_TEST_CACHE:-$HOME/.cache/callgate-test}
model=${LOCAL_MODEL:-smollm2}
server=$(command -v llama-server || echo "$cache/llama/bin/llama-server")

if [ ! -x "$server" ] || [ ! -f "$cache/$model.gguf" ]; then
    echo "llama-server or the model is missing. Run LOCAL_MODEL=$model $here/prepare.sh first." >&2
    exit 1
fi
# Neither model has a chat template of its own that knows of tools.
exec "$server" -m "$cache/$model.gguf" --alias "$model" --host 127.0.0.1 --port "$port" \
    --jinja --chat-template-file "$here/$model.jinja" -c 4096 -np 1 --temp 0 "$@"
