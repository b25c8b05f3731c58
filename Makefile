# Each target installs what it needs into .venv on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo demo-gpt2 test lint bench bench-avx2

demo: $(VENV)/.examples
	$(BIN)/python examples/kernel_density.py

demo-gpt2: $(VENV)/.models
	$(BIN)/python examples/generate_text.py

# Many tests start a process, and each would compile the whole package again if Python kept no bytecode.
test: $(VENV)/.dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/opwright bench $(ARGS)

# Each library reads its limit when it is imported.
bench-avx2: $(VENV)/.dev
	OPWRIGHT_CPU=avx2 NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR" OPENBLAS_CORETYPE=Haswell \
	ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 ONEDNN_MAX_CPU_ISA=AVX2 XLA_FLAGS=--xla_cpu_max_isa=AVX2 \
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES= $(BIN)/opwright bench $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev: ALSO := --editable examples/plugin

$(VENV)/.examples $(VENV)/.models $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]" $(ALSO)
	touch $@
