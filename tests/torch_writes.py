"""Random PyTorch programs with views and writes, beside eager mode.

As a script it runs the seeds in a range and prints those that differ: `python tests/torch_writes.py FIRST LAST`.
"""

import collections
import random
import sys
import warnings

import torch
from torch.testing import assert_close

import opwright as ow

SHAPES = [(4, 6), (6,), (3, 3), (2, 3, 4), (20, 3)]
PARAMETERS = "a, b, c, n"
STEPS = 24  # enough for a loop to be rolled

# In these, x is a tensor, i an index along its first axis, and n the run-time integer 1.
VIEWS = """
{x}[{i}] | {x}[{i}:] | {x}[::2] | {x}[..., 1:] | {x}[..., -1] | {x}[None] | {x}.t() | {x}.mT | {x}.movedim(0, -1)
{x}.view(-1) | {x}.reshape(-1, 2) | {x}.flatten() | {x}.contiguous() | {x}.diagonal() | {x}.unbind(-1)[0]
{x}.split(2)[-1] | {x}.chunk(2, -1)[0] | {x}.unsqueeze(1) | {x}.squeeze() | {x}.double() | {x}.detach() | {x}.data
{x}[n] | {x}[:, n] | {x}[..., n:n + 2] | {x}.select(-1, n) | {x}.narrow(0, n, 2) | {x}.unfold(0, 1, 2)
"""
MADE = """
torch.zeros({shape}) | torch.ones({shape}) | torch.full({shape}, 0.5) | torch.empty({shape}).fill_(2) | torch.eye(3)
torch.arange(24.0).view(4, 6) | torch.tensor([1.0, -2.0, 3.0]) | torch.arange(24).view(6, 4).double()
{x}.new_zeros({shape}) | torch.ones_like({x}) | {x}.clone() | {x}.sin() | {x} * {x}.mean() | {x}[[0, -1]]
"""
# v and w are new tensors of the shape of x, and m is a mask of that shape.
WRITES = """
{x}.add_({v}) | {x}.sub_({v}, alpha=n) | {x}.mul_({v}) | {x} *= 0.5 | {x} += {v} | {x}.copy_({v}) | {x}.zero_()
{x}.fill_(n) | {x}.fill_({v}.mean()) | {x}.lerp_({v}, 0.25) | {x}.addcmul_({v}, {w}, value=0.5) | {x}.tanh_()
{x}.addcdiv_({v}, {w} + 3) | {x}.clamp_(-0.45, 0.55) | {x}.masked_fill_({m}, 0.25) | {x}.neg_() | {x}.tril_()
{x}[{i}] = {v}[0] | {x}[{i}:] += {v}[{i}:] | {x}[..., ::2] = 1.5 | {x}[n] = {v}[0] | {x}[n] *= {v}[-1]
{x}[..., n:n + 1] -= {v}[..., :1] | {x}[{m}] = 0.75 | {x}[{m}] *= 2 | m = {m}; {x}[m] = {v}[m] + {w}[m].exp()
{x}[[-1, 0]] = {v}[:2] | {x}[:, [1, 0]] += {v}[:, :2] | {x}.index_add_(0, torch.tensor([0, 0]), {v}[:2])
{x}.index_copy_(-1, torch.tensor([1, 0]), {v}[..., :2]) | {x}.index_fill_(0, torch.tensor([-1]), 0.5)
{x}.scatter_(-1, {w}.argmax(-1, True), {v}[..., :1]) | {x}.scatter_add_(0, {w}.argmin(0, True), {v}[:1])
{x}.index_put_((torch.tensor([1, 1]),), {v}[:2], accumulate=True) | torch.add({v}, {w}, out={x})
torch._foreach_mul_([{x}], [{v}]) | {x}.fill_diagonal_(0.5) | {x}.data -= {v}.detach() | {x} += {v}[{m}].sum() / 8
"""


def _choices(table):
    return [form.strip() for line in table.strip().splitlines() for form in line.split("|")]


def _copying():
    """Eager mode can then differentiate through a write to a tensor that it has saved, as an op can."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)


def _function(lines, results):
    space = {"torch": torch}
    body = "".join(f"    {line}\n" for line in [*lines, f"return {results}"])
    exec(compile(f"def program({PARAMETERS}):\n{body}", __file__, "exec"), space)
    return space["program"]


class Program:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.shapes = self.random.choices(SHAPES, k=3)
        self.flags = [self.random.random() < 0.7 for _ in range(3)] if seed % 4 else [False] * 3
        self.layouts = self.random.choices(["plain", "plain", "transposed", "slice"], k=3)
        self.lines, self.names = [], ["a", "b", "c"]
        for _ in range(self.random.randint(4, 12)):
            self._add_line()
        self.results = ", ".join(f"{name} * 2" for name in self.random.sample(self.names, 3))
        self.function = _function(self.lines, self.results)

    def __str__(self):
        return "\n".join([f"# {self.seed}: {self.shapes} {self.flags} {self.layouts}", *self.lines, self.results])

    def arguments(self):
        """The leaves, the tensors that own the memory, and the arguments."""
        generator = torch.Generator().manual_seed(self.seed)
        leaves, owners, arguments = [], [], []
        for shape, flag, layout in zip(self.shapes, self.flags, self.layouts, strict=True):
            whole = {"plain": shape, "transposed": shape[::-1], "slice": (2, *shape)}[layout]
            leaves.append(torch.randn(whole, generator=generator).requires_grad_(flag))
            owners.append(x := leaves[-1].clone())
            arguments.append({"plain": x, "transposed": x.permute(*range(x.ndim)[::-1]), "slice": x[-1]}[layout])
        return [x for x in leaves if x.requires_grad], owners, [*arguments, 1]

    def _values(self, lines, names):
        with _copying():
            return _function(lines, f"[{' * 2, '.join(names)} * 2]")(*self.arguments()[2])

    def _add_line(self):
        """A line that eager mode rejects is drawn again."""
        chooser, values = self.random, dict(zip(self.names, self._values(self.lines, self.names), strict=True))
        table = chooser.choices([VIEWS, MADE, WRITES], [3, 1.5, 5])[0]
        for _ in range(20):
            x = chooser.choice(self.names[-3:] if chooser.random() < 0.6 else self.names)
            shape = tuple(values[x].shape)

            def new(shape=shape):
                like = chooser.choice([name for name in self.names if values[name].shape == shape])
                ramp = f"torch.linspace({chooser.uniform(-2, 0):.3f}, 1.7, {torch.Size(shape).numel()}).view({shape})"
                return f"({like} + {ramp} + {chooser.choice(self.names)}.mean()).sin()"

            form = chooser.choice(_choices(table))
            line = form.format(
                x=x, i=chooser.randrange(2), shape=chooser.choice(SHAPES), v=new(), w=new(), m=f"({new()} > 0.1)"
            )
            if "{m}" in form and not shape:  # PyTorch reads the value of such a mask
                continue
            name = f"t{len(self.names)}"
            if table is not WRITES:
                line = f"{name} = {line}"
            elif chooser.random() < 0.15:
                line = f"with torch.no_grad(): {line}"
            elif chooser.random() < 0.15:
                line = f"for _ in range({STEPS}): {line}"
            names = self.names if table is WRITES else [*self.names, name]
            try:
                if all(value.numel() for value in self._values([*self.lines, line], names)):
                    self.lines, self.names = [*self.lines, line], names
                    return
            except (RuntimeError, IndexError):
                continue

    def run(self, function):
        """The results, the memory of the arguments, which of them have a new version, and the gradients."""
        leaves, owners, arguments = self.arguments()
        versions = [x._version for x in owners]
        outputs = [*function(*arguments), *owners]
        is_bumped = [x._version > version for x, version in zip(owners, versions, strict=True)]
        loss = sum((y * torch.arange(y.numel()).cos().view(y.shape)).sum() for y in outputs)
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else ()
        return outputs, is_bumped, gradients or [*map(torch.zeros_like, leaves)]


def check(seed):
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = Program(seed)
            with _copying():
                values, is_bumped, gradients = program.run(program.function)
            fused = ow.op(program.function)
            for _ in range(2):
                found = program.run(fused)
                assert_close(found[::2], (values, gradients))
                # Eager mode does not count a write through `.data`, and an op does.
                assert found[1] == is_bumped or (".data" in str(program) and found[1] > is_bumped)
    except Exception as error:
        error.add_note(str(program))
        raise
    finally:
        torch.set_default_dtype(default)


def main(first, last):
    counts = collections.Counter()
    for seed in range(int(first), int(last)):
        try:
            check(seed)
            counts["agree"] += 1
        except Exception as error:
            counts[type(error).__name__] += 1
            print(repr(error)[:400], *error.__notes__, "", sep="\n", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
