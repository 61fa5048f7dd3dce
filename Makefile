# Each target makes the virtual environment that it needs. Python 3.11 or newer is all that it takes.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint requirements.lock

.PHONY: demo test lint real-model faults bench lock

demo: .venv/core.stamp
	@$(BIN)/callgate demo

test: .venv/dev.stamp
	$(BIN)/pytest -q -n 3 --dist worksteal $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

real-model: .venv/dev.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" bash scripts/local_model/blog.sh

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml --output-file requirements.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit("callgate needs Python 3.11 or newer. Try: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

.venv/core.stamp: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

.venv/dev.stamp: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --editable '.[all,openai-agents,pydantic-ai,langchain]' --group dev
	@touch $@
