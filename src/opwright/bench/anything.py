"""Random cases from everything that exists: any op, gradient, type, size, axes, layout, values and interface."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from opwright import dtypes
from opwright.bench import chains
from opwright.bench.case import Case, Function, Random, Spellings, between, new_seed, one_of, weighted
from opwright.bench.operands import LAYOUTS, TYPES, Operand, made, spelled
from opwright.bench.spellings import has_reference, spellings
from opwright.bench.works import FAMILIES, Draw, Family, Work
from opwright.ir.node import OPS
from opwright.registry.named import kernel_names, supported_types

VIEWS = "random views"  # the peers compute nothing for these
_VIEWING = ("slice", "strided_slice", "real", "imag")
_FUSED_CHANCE = 0.1
_MOST_BYTES = 1 << 28  # of an operand; the peers and the check hold a dozen such

_INTERFACES = {"NumPy": 6, "PyTorch": 3, "out=": 2, "@ow.op": 2, "ow.grad": 1, "by name": 1}
_GRADIENT_CHANCE = {"out=": 0, "ow.grad": 1, "by name": 0.7}
_EXTREMES = {
    "huge": "sin cos tan atan asinh acosh log log2 log1p sqrt rsqrt tanh norm",
    "tiny": "sin tan asin atan sinh tanh asinh atanh log log1p expm1 sqrt square multiply norm sum",
    "underflowing": "exp exp2 sigmoid silu softplus logaddexp logsumexp softmax log_softmax",
    "-inf": "exp sigmoid relu maximum logaddexp max argmax logsumexp softmax log_softmax",
}
_COMPLEX = {"complex64", "complex128"}
# Types on which an op only copies, or which it or NumPy refuses
_LEFT_OUT = {"positive": {"bool"}} | dict.fromkeys(("conj", "imag"), set(TYPES) - _COMPLEX) | {"scatter max": _COMPLEX}


def _summed(spelled_op: Spellings) -> Spellings:
    def loss(spelling: Callable[[Any], Function], library: Any) -> Function:
        function = spelling(library)
        return lambda *args: function(*args).sum()

    return {peer: functools.partial(loss, spelling) for peer, spelling in spelled_op.items()}


def _interface(random: Random, op: str, work: Work, draw: Draw) -> tuple[str, tuple[int, ...]]:
    """And the arguments to differentiate."""
    name = op if op in OPS else "scatter_reduce"
    arrays = [i for i, x in enumerate(work.operands) if isinstance(x, Operand) and x.dtype == draw.dtype]
    has_gradient = f"{name}_grad" in kernel_names() or op in ("concatenate", "stack")
    has_gradient &= dtypes.BY_NAME[draw.dtype].is_inexact
    has_gradient &= op != "astype" or dtypes.BY_NAME[work.attributes[0]].is_inexact
    barred = {
        "PyTorch": draw.layout == "reversed" or not arrays,
        "out=": op in ("nonzero", "argwhere"),
        "@ow.op": op in ("nonzero", "argwhere", "full"),
        "ow.grad": not has_gradient or draw.dtype in _COMPLEX,
        "by name": op in ("concatenate", "stack", "scatter max"),
    }
    interface = weighted(random, {key: weight for key, weight in _INTERFACES.items() if not barred.get(key)})
    if not has_gradient or random.random() >= _GRADIENT_CHANCE.get(interface, 0.25):
        return interface, ()
    if interface == "NumPy" and op in ("concatenate", "stack", "scatter max"):
        interface = "@ow.op"  # as it is spelled here, it is a plain function, which would be traced on every call
    return interface, tuple(arrays)


def _single(random: Random, family: Family, size: int, layout: str) -> Case:
    op = one_of(random, [*filter(has_reference, family.ops)])
    types = {*map(str, supported_types(op if op in OPS else "scatter_reduce"))} - _LEFT_OUT.get(op, set())
    dtype = weighted(random, {name: weight for name, weight in TYPES.items() if name in types})
    extremes = [kind for kind, names in _EXTREMES.items() if op in names.split() and "float" in dtype]
    values = one_of(random, extremes) if extremes and random.random() < 0.35 else "usual"
    draw = Draw(random, op, min(size, _MOST_BYTES // dtypes.BY_NAME[dtype].itemsize), dtype, values, layout)
    work = family.work(draw)
    interface, gradient = _interface(random, op, work, draw)
    shape = next((spelled(x.shape) for x in work.operands if isinstance(x, Operand)), "")
    words = [f"{op}{' gradient' if gradient else ''} {dtype} {shape}", *map(str, work.attributes), work.details]
    words += ["" if layout == "packed" else layout, "" if values == "usual" else values, interface]
    return Case(
        VIEWS if op in _VIEWING else f"random {family.group}",
        ", ".join(filter(None, words)),
        functools.partial(made, work.operands, new_seed(random)),
        _summed(spellings(op)) if interface == "ow.grad" else spellings(op),
        work.attributes,
        gradient,
        interface,
    )


def case(random: Random, most_elements: int = 1 << 26) -> Case:
    size, layout = between(random, 1, most_elements), weighted(random, LAYOUTS)
    if random.random() < _FUSED_CHANCE:
        return chains.case(random, size, layout)
    return _single(random, weighted(random, FAMILIES), size, layout)
