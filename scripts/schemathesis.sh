#!/bin/sh
# Installs schemathesis for the tests, in an environment of its own: it works only with an older jsonschema-rs than ours.
set -eu

home="${CALLGATE_TEST_CACHE:-$HOME/.cache/callgate-test}/schemathesis"
uv venv --quiet --no-project --allow-existing "$home"
uv pip install --quiet --python "$home" schemathesis==4.32.5
