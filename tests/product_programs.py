"""Random products, and random programs with several. `python tests/product_programs.py KIND FIRST LAST` runs many."""

import math
import string
import sys
import traceback

import numpy as np
import torch
from layouts import TYPES, fenced, held_somehow, random_values

import opwright as ow

# Below, at and above the widths of vectors, blocks of registers and runs along the inner axis
EDGES = [n + step for n in (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024) for step in (-1, 0, 1)]
PRODUCT_TYPES = [*TYPES, *map(np.dtype, "FDffffdd")]


def _exact_values(random, shape, dtype):
    """Their products add up without rounding, so every order gives the same result."""
    if dtype.kind in "iu":
        return random_values(random, shape, dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.15)
    real, imaginary = random.integers(-3, 4, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def _laid_out(random, values):
    choice = random.random()
    if choice < 0.1 and values.size and values.ndim:
        axis = random.integers(values.ndim)
        return np.broadcast_to(held_somehow(values.take([0], axis), random), values.shape)
    return fenced(values, random.choice(["before", "after"])) if choice < 0.3 else held_somehow(values, random)


def _extents(random, most):
    """For the batch, the rows, the inner axes and the columns."""
    while True:
        sides = [random.choice([1, 2, 3, 5, 17, 40], random.choice([0, 0, 1, 1, 2]))]
        for count in random.choice([0, 1, 2, 3], 3, p=[0.04, 0.66, 0.22, 0.08]):
            sides.append(random.choice([*EDGES, 2, 2500] if count == 1 else [1, 2, 3, 5, 7, 8, 16, 17, 33], count))
        if math.prod(map(math.prod, sides)) <= most:
            if random.random() < 0.03:
                sides[random.integers(4)][:1] = 0
            return [side.tolist() for side in sides]


def check_product(seed, most=3_000_000):
    """One einsum of two arrays of any type and layout, perhaps with `out`, is exactly NumPy's."""
    random, letters = np.random.default_rng([1, seed]), iter(string.ascii_letters)
    batch, rows, inner, columns = sides = [{next(letters): n for n in side} for side in _extents(random, most)]
    extents, dtype = batch | rows | inner | columns, PRODUCT_TYPES[random.integers(len(PRODUCT_TYPES))]
    terms = [[*batch, *rows, *inner], [*batch, *inner, *columns], [*batch, *rows, *columns]]
    terms = ["".join(random.permutation(term) if random.random() < 0.4 else term) for term in terms]
    subscripts, shapes = "{},{}->{}".format(*terms), [[extents[label] for label in term] for term in terms]
    a, b, start = (_exact_values(random, shape, dtype) for shape in shapes)
    a, b = _laid_out(random, a), _laid_out(random, b)
    wide = np.dtype(complex if dtype.kind == "c" else float if dtype.kind in "fVb" else np.uint64)
    exact = np.einsum(subscripts, a.astype(wide), b.astype(wide), optimize=True)
    way = random.choice(["result", "result", "out", "accumulate"])
    try:
        if way == "result":
            found = ow.einsum(subscripts, a, b)
        else:
            found = fenced(start, "after") if random.random() < 0.3 else held_somehow(start, random)
            ow.einsum(subscripts, a, b, out=found, accumulate=way == "accumulate")
            exact = exact + start.astype(wide) if way == "accumulate" else exact
        assert found.dtype.newbyteorder("=") == dtype
        np.testing.assert_array_equal(found.astype(wide), np.asarray(exact).astype(dtype).astype(wide), strict=True)
    except Exception as error:
        error.add_note(f"{subscripts} {sides} {dtype} {way}, strides {a.strides} and {b.strides}")
        raise


_UNARY = ["xp.tanh({})", "xp.exp(-{} ** 2)", "({} * 0.5)", "xp.sigmoid({})", "xp.sin({})"]
_ALONG = ["xp.softmax({0}, {1})", "xp.log_softmax({0}, {1})", "({0} - {0}.mean({1}, keepdims=True))"]
_REDUCED = ["{0}.mean({1})", "xp.logsumexp({0}, {1})", "({0} ** 2).mean({1})"]
_MASKS = [
    "{j} <= {i}",
    "{j} > {i} + 5",
    "abs({i} - {j}) < 20",
    "({j} <= {i}) & ({i} - {j} < 70)",
    "{j} // 32 == {i} // 32",
]


class Program:
    """A function of arrays whose axes have names. Its text runs with our functions, or PyTorch's, as `xp`."""

    def __init__(self, seed):
        self.random = np.random.default_rng([2, seed])
        self.inputs, self.lines, self.values = {}, [], []  # The inputs and the values have the names of their axes.
        self.batch = "b" if self.random.random() < 0.3 else ""
        latest = self._product(self._input(self.batch + "md"))
        steps = [self._product] * 4 + [self._unary, self._along, self._along, self._combined, self._masked, self._moved]
        for _ in range(self.random.integers(1, 6)):
            latest = self._one_of(steps)(latest)
        name, axes = latest
        ending = self._one_of([*_REDUCED, "{0}", "{0}", "{0}"]).format(name, self.random.integers(len(axes)))
        results = [ending, self._one_of(self.values)[0]] if self.random.random() < 0.2 else [ending]
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return ({', '.join(results)},)"])
        self.text = f"def program({', '.join(self.inputs)}):\n{body}"

    def _one_of(self, items):
        return items[self.random.integers(len(items))]

    def _input(self, axes):
        self.inputs[name := f"x{len(self.inputs)}"] = axes
        self.values.append((name, axes))
        return name, axes

    def _made(self, expression, axes):
        self.lines.append(f"{(name := f'y{len(self.lines)}')} = {expression}")
        self.values.append((name, axes))
        return name, axes

    def _with_axes(self, axes):
        """An earlier value or a new input, perhaps transposed."""
        turned = axes[:-2] + axes[:-3:-1]
        earlier = [value for value in self.values if value[1] in (axes, turned)]
        is_new = not earlier or self.random.random() < 0.4
        name, found = self._input(self._one_of([axes, turned])) if is_new else self._one_of(earlier)
        return name if found == axes else f"{name}.mT"

    def _product(self, value):
        name, axes = value
        batch, new = self._one_of(["", self.batch]), self._one_of("mndde" if self.lines else "nnm")
        wrapped = self._one_of(["{}", "{}", "{}", *_UNARY])
        if self.random.random() < 0.75:
            other = wrapped.format(self._with_axes(batch + axes[-1] + new))
            return self._made(f"{name} @ {other} * {name}.shape[-1] ** -0.5", axes[:-1] + new)
        other = wrapped.format(self._with_axes(batch + new + axes[-2]))
        return self._made(f"{other} @ {name} / {name}.shape[-2]", axes[:-2] + new + axes[-1])

    def _unary(self, value):
        return self._made(self._one_of(_UNARY).format(value[0]), value[1])

    def _along(self, value):
        return self._made(self._one_of(_ALONG).format(value[0], self._one_of([-1, -1, -2])), value[1])

    def _combined(self, value):
        name, axes = value
        other = self._one_of([(axes, ""), (axes[-2:], ""), (axes[-1], ""), (axes[-2], "[:, None]")])
        return self._made(f"{name} {self._one_of('+*-')} {self._with_axes(other[0])}{other[1]}", axes)

    def _masked(self, value):
        name, axes = value
        i, j = f"host.arange({name}.shape[-2])[:, None]", f"host.arange({name}.shape[-1])"
        mask = self._one_of(_MASKS).format(i=i, j=j)
        if self.random.random() < 0.4:
            return self._made(f"xp.where({mask}, {name}, 0.0)", axes)
        return self._made(f"xp.softmax(xp.where(({mask}) | ({j} == 0), {name}, -math.inf), -1)", axes)

    def _moved(self, value):
        name, axes = value
        if self.random.random() < 0.5:
            return self._made(f"{name}.mT", axes[:-2] + axes[:-3:-1])
        rolled = f"xp.concatenate([{name}[..., 1:], {name}[..., :1]], -1)"
        return self._made(self._one_of([rolled, f"{name}[..., host.arange({name}.shape[-1]) // 2]"]), axes)

    def function(self, xp):
        names = {"xp": xp, "host": np if xp is ow else xp, "math": math}
        exec(self.text, names)
        return names["program"]

    def extents(self, longest):
        long, short = ([n for n in (1, 2, *EDGES, 1500) if n <= most] for most in (longest, 100))
        long = long[len(long) // 2 :] if self.random.random() < 0.7 else long
        return {"b": self._one_of([2, 3])} | {axis: self._one_of(long if axis in "mn" else short) for axis in "mnde"}

    def arrays(self, extents, dtype=np.float64):
        return [random_values(self.random, [extents[axis] for axis in axes], dtype) for axes in self.inputs.values()]


def _assert_near(found, expected):
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        ours, theirs = (x.detach().numpy() if torch.is_tensor(x) else x for x in (ours, theirs))
        tolerance = (1e-9 if ours.dtype == np.float64 else 2e-3) * max(abs(theirs).max(), 0.01)
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, 0, tolerance, err_msg=f"result {number}")


def transformed(way, function, xp):
    """A function that gives a tuple of arrays."""
    transforms = torch.func if xp is torch else ow
    whole = ow.op if xp is ow else lambda f: f

    def loss(*arrays):
        return sum(xp.sin(y).sum() for y in function(*arrays))

    def gradients(*arrays):
        return transforms.grad(whole(loss), tuple(range(len(arrays))))(*arrays)

    def second(*arrays):
        penalty = whole(lambda *given: (gradients(*given)[0] ** 2).sum())
        return transforms.grad(penalty, tuple(range(len(arrays))))(*arrays)

    def batched(first, *others):
        return transforms.vmap(whole(function), (0, *[None] * len(others)))(xp.stack([first, first / 2]), *others)

    def forward(*arrays):
        return transforms.jvp(whole(function), arrays, tuple([xp.cos(x) for x in arrays]))[1]

    return {"value": whole(function), "grad": gradients, "second": second, "vmap": batched, "jvp": forward}[way]


WAYS = ["value", "value", "grad", "autograd", "second", "vmap", "jvp"]


def _through_autograd(function, arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    results = function(*tensors)
    return *results, *torch.autograd.grad(sum(y.sin().sum() for y in results), tensors)


def check_program(seed, longest=400):
    """Its values or derivatives are PyTorch's."""
    program, way = Program(seed), WAYS[seed % len(WAYS)]
    extents, dtype = program.extents(longest), np.float32 if seed % 3 == 0 else np.float64
    arrays, reference = program.arrays(extents, dtype), program.function(torch)
    wide = [x.astype(float) for x in arrays]
    try:
        if way == "autograd":
            _assert_near(_through_autograd(ow.op(reference), arrays), _through_autograd(reference, wide))
        else:
            found = transformed(way, program.function(ow), ow)(*[held_somehow(x, program.random) for x in arrays])
            _assert_near(found, transformed(way, reference, torch)(*map(torch.from_numpy, wide)))
    except Exception as error:
        error.add_note(f"{way} {np.dtype(dtype)} {extents} {program.inputs}\n{program.text}")
        raise


def check_bits(seed, longest=400):
    """They depend neither on the sizes that came before nor on the number of threads."""
    program, way, usual = Program(seed), ["value", "grad"][seed % 2], ow.get_num_threads()
    extents, kept = program.extents(longest), transformed(way, program.function(ow), ow)
    kept = ow.op(kept) if way == "grad" else kept
    try:
        for _ in range(4):
            varied = {
                axis: max(n + int(program.random.integers(-n // 3, n // 3)), 17)
                for axis, n in extents.items()
                if n > 16
            }
            arrays = program.arrays(extents | varied, np.float32)
            found = [x.tobytes() for x in kept(*arrays)]
        for threads in 1, 5:
            ow.set_num_threads(threads)
            fresh = transformed(way, program.function(ow), ow)
            fresh = ow.op(fresh) if way == "grad" else fresh
            assert [x.tobytes() == y for x, y in zip(fresh(*arrays), found, strict=True)] == [True] * len(found), (
                threads
            )
    except Exception as error:
        error.add_note(f"{way} {extents} {varied} {program.inputs}\n{program.text}")
        raise
    finally:
        ow.set_num_threads(usual)


if __name__ == "__main__":
    import conftest  # noqa: F401  # It verifies each pass.

    kind, first, last, *limit = sys.argv[1:]
    for seed in range(int(first), int(last)):
        print(seed, end=" ", flush=True)  # in case the process dies
        try:
            globals()[f"check_{kind}"](seed, *map(int, limit))
        except Exception:
            print(f"\nFAILED {seed}\n{traceback.format_exc(-3)}")
