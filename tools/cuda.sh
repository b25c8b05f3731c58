#!/usr/bin/env bash
# On a machine with an NVIDIA GPU, PyTorch and CuPy: checks the CUDA backend, then times it beside PyTorch.
set -euo pipefail
cd "$(dirname "$0")/.."
python -m opwright check cuda
python -m pytest -q -n 4 tests/test_cuda.py
python -m opwright bench --device cuda "$@"
