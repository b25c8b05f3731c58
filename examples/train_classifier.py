"""Trains a small PyTorch model on handwritten digits twice: with PyTorch's activation and loss, and with ours."""

import statistics
import timeit

import torch
from sklearn.datasets import load_digits
from torch.nn import functional

import opwright as ow

SMOOTHING = 0.1


@ow.op
def our_activation(hidden):
    return hidden * ow.tanh(ow.softplus(hidden))  # Mish


@ow.op
def our_loss(logits, labels):
    picked = ow.take_along_axis(logits, labels[:, None], 1)[:, 0]
    return (ow.logsumexp(logits, 1) - (1 - SMOOTHING) * picked - SMOOTHING * logits.mean(1)).mean()


def their_loss(logits, labels):
    return functional.cross_entropy(logits, labels, label_smoothing=SMOOTHING)


def train(activation, loss_of, pixels, labels, width=256, steps=60):
    torch.manual_seed(0)
    first, second = torch.nn.Linear(64, width), torch.nn.Linear(width, 10)
    optimiser, curve = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.3, momentum=0.9), []
    for _ in range(steps):
        loss = loss_of(second(activation(first(pixels))), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return curve


def seconds(activation, loss_of, labels, width=256):
    """For the activation and the loss alone, forward and backward."""
    hidden, logits = (torch.randn(len(labels), columns, requires_grad=True) for columns in (width, 10))
    cotangent = torch.randn_like(hidden)

    def step():
        torch.autograd.grad([activation(hidden), loss_of(logits, labels)], [hidden, logits], [cotangent, None])

    return statistics.median(timeit.repeat(step, number=20, repeat=9)) / 20


def curves(steps=60):
    digits = load_digits()
    data = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    ours, theirs = (
        train(our_activation, our_loss, *data, steps=steps),
        train(functional.mish, their_loss, *data, steps=steps),
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    return ours, theirs, data[1]


def main():
    ours, theirs, labels = curves()
    for step in range(0, len(ours), 10):
        print(f"step {step:2}: loss {ours[step]:.6f} with ours, {theirs[step]:.6f} with PyTorch's")
    for name, parts in ("ours", (our_activation, our_loss)), ("PyTorch's", (functional.mish, their_loss)):
        print(f"activation and loss, forward and backward, with {name}: {seconds(*parts, labels) * 1e6:.0f} µs")


if __name__ == "__main__":
    main()
