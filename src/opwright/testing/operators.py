"""Checks one op on given arguments: its values, layouts, `out=` and gradients."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright import dtypes
from opwright.interop.host import Host
from opwright.ir import trees
from opwright.placement import host_for, to_numpy
from opwright.transforms.pullback import vjp
from opwright.transforms.record import array_parameters, record_of

# Relative to the element itself plus the typical size of its array's elements
TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}
TOLERANCES |= {"complex64": TOLERANCES["float32"], "complex128": TOLERANCES["float64"]}
_STEP = 1e-6  # of a central difference in float64, whose error is then near 1e-9
_DIFFERENCE_TOLERANCE = 1e-6


def _is_floating(thing: Any) -> bool:
    return isinstance(thing, np.ndarray | np.generic) and thing.dtype.name in TOLERANCES


def _wide(thing: Any) -> Any:
    return thing.astype(complex if thing.dtype.kind == "c" else float) if _is_floating(thing) else thing


def _normal(random: np.random.Generator, model: Any) -> Any:
    """Random numbers in the shape of an array, complex if it is."""
    values = np.asarray(random.standard_normal(model.shape))
    return values + 1j * random.standard_normal(model.shape) if model.dtype.kind == "c" else values


def _arrays(result: Any) -> list[Any]:
    return [to_numpy(leaf) for leaf in trees.flatten(result)[0] if leaf is not None]


def assert_close(what: str, got: Any, expected: Any, tolerance: float) -> None:
    """Infinities, NaN and integers must match exactly."""
    if got.shape != expected.shape:
        raise AssertionError(f"{what}: the shape is {got.shape}, but it should be {expected.shape}")
    with np.errstate(all="ignore"):
        ours, right = _wide(got), _wide(expected)
        agrees = (ours == right) | ((ours != ours) & (right != right))
        if _is_floating(got):
            sizes = abs(right[np.isfinite(right)]).astype(np.float64)
            agrees |= ours == _wide(right.astype(got.dtype))  # it may overflow or underflow
            agrees |= np.isfinite(right) & (
                abs(ours - right) <= tolerance * (abs(right) + sizes.sum() / max(sizes.size, 1))
            )
    if not agrees.all():
        at = np.unravel_index(np.argmin(agrees), agrees.shape)
        raise AssertionError(f"{what}: at {[*map(int, at)]} it is {ours[at]}, but it should be {right[at]}")


def _stepped(host: Host, x: Any) -> Any:
    return host.adopt("check_op", np.repeat(x, 2, -1))[..., ::2]


def _shifted(host: Host, x: Any) -> Any:
    return host.adopt("check_op", np.concatenate([x[..., :1], x], -1))[..., 1:]


def _transposed(host: Host, x: Any) -> Any:
    return host.adopt("check_op", x.T.copy()).T if x.ndim == 2 else host.adopt("check_op", x)


def _reversed(host: Host, x: Any) -> Any:
    if host.destination.library != "numpy":  # the others have no negative strides
        return host.adopt("check_op", x)
    return host.adopt("check_op", x[..., ::-1].copy())[..., ::-1]


_LAYOUTS = {"stepped": _stepped, "shifted": _shifted, "transposed": _transposed, "reversed": _reversed}


class _Check:
    def __init__(self, f: Callable[..., Any], args: Sequence[Any], attributes: dict[str, Any], host: Host) -> None:
        self.f, self.args, self.attributes, self.host = f, args, attributes, host
        self.name = getattr(f, "__name__", "the function")

    def placed(self, layout: Callable[[Host, Any], Any] | None = None) -> list[Any]:
        def place(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            return layout(self.host, leaf) if layout and leaf.ndim and leaf.size else self.host.adopt("check_op", leaf)

        return [trees.mapped(place, arg) for arg in self.args]

    def call(self, args: Sequence[Any], **options: Any) -> Any:
        return self.f(*args, **self.attributes, **options)

    def compare(self, how: str, result: Any, expected: Sequence[Any], tolerance: float | None) -> None:
        found = _arrays(result)
        if len(found) != len(expected):
            raise AssertionError(f"{self.name}: it gives {len(found)} arrays, but the reference gives {len(expected)}")
        for got, right in zip(found, expected, strict=True):
            assert_close(f"{self.name}, {how}", got, right, tolerance or TOLERANCES.get(got.dtype.name, 0))

    def writes(self, model: Any, expected: Any, layouts: bool, tolerance: float | None) -> None:
        before = (np.arange(model.size) % 3).reshape(model.shape).astype(model.dtype)
        for accumulate in (False, True):
            has_steps = layouts and accumulate and model.ndim and model.size
            out = _stepped(self.host, before) if has_steps else self.host.adopt("check_op", before.copy())
            if self.call(self.placed(), out=out, accumulate=accumulate) is not out:
                raise AssertionError(f"{self.name}: it does not return its out")
            total = _wide(before) + (expected if _is_floating(model) else model) if accumulate else expected
            self.compare("with accumulate=True" if accumulate else "with out=", out, [total], tolerance)

    def gradients(self, reference: Callable[..., Any], results: Any, tolerance: float | None) -> None:
        """In a random direction for each argument, against a central difference of the reference."""
        random, (leaves, structure) = np.random.default_rng(0), trees.flatten(results)
        floating = [_is_floating(to_numpy(leaf)) for leaf in leaves]
        seeds = [np.asarray(_normal(random, y), y.dtype) for y in _arrays(results)]
        placed = [self.host.adopt("check_op", seed) if f else None for seed, f in zip(seeds, floating, strict=True)]
        given = dict(enumerate(self.placed()))
        wanted = [position for position, arg in enumerate(self.args) if _is_floating(arg)]
        chosen = [given[position] for position in wanted]
        pullback = vjp(lambda *args: self.call([*(given | dict(zip(wanted, args, strict=True))).values()]), *chosen)[1]
        for position, gradient in zip(wanted, pullback(trees.unflatten(structure, placed)), strict=True):
            arg = self.args[position]
            direction, gradient = _normal(random, arg), to_numpy(gradient)
            if (gradient.shape, gradient.dtype) != (arg.shape, arg.dtype):
                raise AssertionError(f"{self.name}: the gradient of argument {position} has another shape or type")
            sides = []
            for step in (_STEP, -_STEP):
                moved = [trees.mapped(_wide, each) for each in self.args]
                moved[position] = moved[position] + step * direction
                sides.append(_arrays(reference(*moved, **self.attributes)))
            pairs = zip(seeds, *sides, floating, strict=True)
            terms = [(_wide(seed).conj() * (up - down)).real for seed, up, down, f in pairs if f]
            slope, shares = sum(term.sum() for term in terms) / (2 * _STEP), (_wide(gradient).conj() * direction).real
            size = np.linalg.norm(shares) + sum(np.linalg.norm(term) for term in terms) / (2 * _STEP)
            noise = 1e-15 / _STEP * sum(np.linalg.norm(_wide(side)) for side in sides[0])
            allowed = max(_DIFFERENCE_TOLERANCE, tolerance or 4 * TOLERANCES[arg.dtype.name]) * size + noise
            if not abs(shares.sum() - slope) <= allowed:
                raise AssertionError(
                    f"{self.name}: along a random direction, the gradient of argument {position} gives "
                    f"{shares.sum():.9g}, but finite differences give {slope:.9g}"
                )


def check_op(
    f: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    device: Any = "cpu",
    tolerance: float | None = None,
    checks: Sequence[str] = ("layouts", "out", "gradients"),
    **attributes: Any,
) -> None:
    """Raise AssertionError unless f(*args) is right. The arguments are NumPy arrays, away from any kink of f.

    The reference gets them in float64 or complex128. By default it is a user's op without its decorator, or a
    built-in op on the CPU. Besides the values, `checks` names what is checked.
    """
    if unknown := set(checks) - {"layouts", "out", "gradients"}:
        raise ValueError(f"check_op: there is no check named {unknown.pop()!r}; use layouts, out and gradients")
    check = _Check(f, args, attributes, host_for("check_op", device))
    reference = reference or inspect.unwrap(f)
    with np.errstate(all="ignore"):
        expected = _arrays(reference(*[trees.mapped(_wide, arg) for arg in args], **attributes))
    results = check.call(check.placed())
    check.compare("its value", results, expected, tolerance)
    has_views = "layouts" in checks and hasattr(
        check.host.adopt("check_op", np.zeros(1, dtypes.UINT8.numpy)), "__getitem__"
    )
    for name, layout in _LAYOUTS.items() if has_views else ():
        check.compare(f"on {name} arrays", check.call(check.placed(layout)), expected, tolerance)
    is_users_op = record_of(f) is not None and array_parameters(f) is None
    takes_out = is_users_op or "accumulate" in inspect.signature(f).parameters
    if "out" in checks and takes_out and trees.flatten(results)[1] is None:
        check.writes(to_numpy(results), expected[0], has_views, tolerance)
    if "gradients" in checks and any(map(_is_floating, args)) and any(map(_is_floating, _arrays(results))):
        check.gradients(reference, results, tolerance)
