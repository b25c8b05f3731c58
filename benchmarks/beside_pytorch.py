"""What a call costs on PyTorch's tensors, and whether our threads and its threads get in each other's way."""

import statistics
import timeit

import torch

import opwright as ow


def compare(what, ours, theirs, number):
    times = [[timeit.timeit(call, number=number) / number for call in (ours, theirs)] for _ in range(9)]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"{what}: {ours * 1e6:.2f} µs, PyTorch {theirs * 1e6:.2f} µs, {ours / theirs:.2f} times as long")


def main():
    for label, x in ("", torch.randn(16)), (" with requires_grad", torch.randn(16, requires_grad=True)):
        compare(f"exp of 16{label}", lambda x=x: ow.exp(x), lambda x=x: torch.exp(x), 10_000)
        compare(f"add of 16{label}", lambda x=x: ow.add(x, x), lambda x=x: torch.add(x, x), 10_000)
        compare(f"softmax of 16{label}", lambda x=x: ow.softmax(x, 0), lambda x=x: torch.softmax(x, 0), 10_000)
    x = torch.randn(1 << 20)
    compare("our exp, then its sin, of 2^20", lambda: torch.sin(ow.exp(x)), lambda: torch.sin(torch.exp(x)), 100)
    compare("our relu, then its add, of 2^20", lambda: ow.relu(x) + x, lambda: torch.relu(x) + x, 100)


if __name__ == "__main__":
    main()
