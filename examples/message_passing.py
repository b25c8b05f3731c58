"""One round of message passing on a graph and its gradient, with no message stored. Needs PyTorch."""

import torch
from against_pytorch import compare

from opwright.recipes import pass_messages


def with_pytorch(nodes, weights, sources, targets):
    return torch.zeros_like(nodes).index_add(0, targets, (nodes.index_select(0, sources) * weights[:, None]).relu())


def main(nodes=20_000, edges=300_000, features=64):
    torch.manual_seed(0)
    arguments = torch.randn(nodes, features), torch.randn(edges), *torch.randint(nodes, (2, edges))
    compare(pass_messages, pass_messages, with_pytorch, arguments)


if __name__ == "__main__":
    main()
