# Each target installs what it needs into .venv on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.examples
	$(BIN)/python examples/kernel_density.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/opwright bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev: ALSO := --editable examples/plugin

$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]" $(ALSO)
	touch $@
