"""The program in `stored/version_1.pt2`. Run this file with a path to save it in the present version of the format."""

import sys

import torch

import opwright as ow


def exported(function, *args, dims=None, **parts):
    """`dims` has the dynamic axes of the first argument, and `parts` become the module's attributes."""

    class Module(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    module = Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return torch.export.export(module, args, dynamic_shapes=dims and ((dims, *[None] * (len(args) - 1)),))


def every_kind(x, index):
    """Saved files are compared with it, so its results must never change."""
    gram = x.T @ x + torch.tensor([[2.0, 0, 0], [0, 3, 0], [0, 0, 4]])
    last, rows = ow.scan(lambda h, row: (h * 0.5 + row, h), x[0], x)
    halved = ow.while_loop(lambda y: y.abs().sum() > 1, lambda y: y * 0.5, last)
    chosen = ow.cond(x.sum() > 0, lambda y: y.cumsum(0), lambda y: -y, rows)
    ordered = x.sort(1).values
    positions = torch.searchsorted(ordered, chosen) + x.argsort(1) + torch.arange(x.shape[0])[:, None]
    joined = torch.cat([x[:, index].reshape(-1), halved]) / x.shape[0]
    wide = torch.cat([x, x * x], 1)
    return torch.linalg.solve(gram, x.T) @ x, wide @ wide.T, x.topk(2, 1).values, positions, joined


def inputs_for(rows):
    return torch.arange(3.0 * rows, dtype=torch.float64).reshape(rows, 3).sin(), torch.tensor([2, 0])


if __name__ == "__main__":
    program = exported(ow.op(every_kind), *inputs_for(5), dims={0: torch.export.Dim.DYNAMIC})
    program.example_inputs = None  # They would be pickled.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has this machine's paths.
    torch.export.save(program, sys.argv[1])
