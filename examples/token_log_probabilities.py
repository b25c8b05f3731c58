"""The log-probabilities of chosen tokens and their gradient, without a stored log-softmax. Needs PyTorch."""

import torch
from against_pytorch import compare

from opwright.recipes import token_log_probabilities


def with_pytorch(logits, tokens):
    return logits.float().log_softmax(1).gather(1, tokens[:, None])[:, 0]


def main(rows=256):
    torch.manual_seed(0)
    for vocabulary, dtype, rtol in (50_257, torch.float32, 1e-4), (128_256, torch.bfloat16, 2**-7):
        arguments = (3 * torch.randn(rows, vocabulary)).to(dtype), torch.randint(vocabulary, (rows,))
        compare(token_log_probabilities, token_log_probabilities, with_pytorch, arguments, rtol)


if __name__ == "__main__":
    main()
