#!/bin/sh
# Installs the official git and filesystem MCP servers and the TypeScript client for the tests.
# Running it again changes nothing.
set -eu

GIT=2026.10.19
FILESYSTEM=2026.8.31
CLIENT=2.6.0
home="${CALLGATE_TEST_CACHE:-$HOME/.cache/callgate-test}/mcp"
mkdir -p "$home"

# The marks are written last, so an install that was cut short is done again.
if [ ! -e "$home/git/installed-$GIT" ]; then
    rm -rf "$home/git"
    uv venv --quiet --no-project "$home/git"
    uv pip install --quiet --python "$home/git" "mcp-server-git==$GIT"
    touch "$home/git/installed-$GIT"
fi

if [ ! -e "$home/filesystem/installed-$FILESYSTEM" ]; then
    rm -rf "$home/filesystem"
    npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$home/filesystem" \
        "@modelcontextprotocol/server-filesystem@$FILESYSTEM"
    touch "$home/filesystem/installed-$FILESYSTEM"
fi

if [ ! -e "$home/client/installed-$CLIENT" ]; then
    rm -rf "$home/client"
    npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$home/client" \
        "@modelcontextprotocol/client@$CLIENT"
    touch "$home/client/installed-$CLIENT"
fi
