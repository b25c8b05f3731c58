"""PyTorch code, traced where PyTorch has resolved it into ATen operators."""
