#!/bin/sh
# Runs the blog example on a small real model, and shows the recorded run. Usage: blog.sh ["message"]
set -eu
here=$(cd "$(dirname "$0")" && pwd)
python=$here/../../.venv/bin/python
[ -x "$python" ] || python=$(command -v python3)
message=${1:-Show me post 7.}
model=${LOCAL_MODEL:-smollm2}

"$here/prepare.sh"

work=$(mktemp -d)
port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
"$here/serve.sh" "$port" >"$work/server.log" 2>&1 &
server=$!
trap 'kill "$server" 2>/dev/null || true; wait "$server" 2>/dev/null || true; rm -rf "$work"' EXIT
trap 'exit 130' INT TERM HUP
cd "$work"

echo "Starting llama.cpp with $model on port $port."
ready="import http.client as h; c = h.HTTPConnection('127.0.0.1', $port, timeout=2)
c.request('GET', '/health'); exit(c.getresponse().status != 200)"
tries=0
until "$python" -c "$ready" 2>/dev/null; do
    tries=$((tries + 1))
    if [ "$tries" -gt 180 ] || ! kill -0 "$server" 2>/dev/null; then
        echo "llama-server didn't start:" >&2
        tail -n 20 server.log >&2
        exit 1
    fi
    sleep 0.5
done

# Your own key and ledger have no part in this.
unset OPENAI_API_KEY CALLGATE_LEDGER
export OPENAI_BASE_URL="http://127.0.0.1:$port/v1" CALLGATE_MODEL="chat:$model"
status=0
printf '\n$ callgate run blog "%s"\n' "$message"
"$python" -m callgate run --run-id first blog -- "$message" || status=$?
printf '\n$ callgate show first\n'
"$python" -m callgate show first
exit "$status"
