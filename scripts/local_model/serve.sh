#!/bin/sh
# Serves the model that prepare.sh made, as "smollm2", on loopback. Usage: serve.sh PORT [OPTION...]
set -eu
port=${1:?Usage: serve.sh PORT}
shift
here=$(cd "$(dirname "$0")" && pwd)
cache=${CALLGATE_TEST_CACHE:-$HOME/.cache/callgate-test}
server=$(command -v llama-server || echo "$cache/llama/bin/llama-server")

if [ ! -x "$server" ] || [ ! -f "$cache/model.gguf" ]; then
    echo "llama-server or the model is missing. Run $here/prepare.sh first." >&2
    exit 1
fi
# The model's own chat template leaves tools out.
exec "$server" -m "$cache/model.gguf" --alias smollm2 --host 127.0.0.1 --port "$port" \
    --jinja --chat-template-file "$here/chat-template.jinja" -c 4096 -np 1 --temp 0 "$@"
