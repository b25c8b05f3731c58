"""Matrix products and einsum, as one pair of arrays after another."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

from opwright.dispatch.entry import builtin, entry
from opwright.ir import context, shapes
from opwright.ir.elementwise import cast
from opwright.ir.node import Node, Pick
from opwright.ops.define import Array
from opwright.ops.matrices import summed_product
from opwright.ops.reduction import total

Labels = Sequence[int | str]


def _contracted(op: str, operands: Sequence[tuple[Node, Labels]], kept: Labels) -> Node:
    """Multiply from the left, and sum over each label as soon as nothing later has it."""
    extents: dict[int | str, int] = {}
    for node, labels in operands:
        for label, extent in zip(labels, node.shape, strict=True):
            if extent != 1 and extents.get(label, 1) not in (1, extent):
                listed = " and ".join(str(node.shape) for node, _ in operands)
                raise ValueError(f"{op}: the shapes {listed} do not match: {extents[label]} is not {extent}")
            extents[label] = extents.get(label, 1) if extent == 1 else extent
    order = list(dict.fromkeys([*kept, *extents]))
    dtype = context.promotion().common([node for node, _ in operands])
    result = None
    for position, (node, labels) in enumerate(operands):
        picks = [Pick(0, None if n == 1 else order.index(label)) for label, n in zip(labels, node.shape, strict=True)]
        aligned = shapes.view(
            cast(node, dtype), picks, tuple(extents[label] if label in labels else 1 for label in order)
        )
        later = {*kept, *[label for _, labels in operands[position + 1 :] for label in labels]}
        factors = [aligned] if result is None else [result, aligned]
        done = tuple(i for i, label in enumerate(order) if label not in later and any(x.shape[i] != 1 for x in factors))
        if result is None:
            result = cast(total(aligned, done), dtype) if done else aligned
        else:
            result = cast(summed_product(result, aligned, done), dtype)
    assert result is not None
    return context.promotion().promoted(
        shapes.reshape(result, result.shape[: len(kept)]), [node for node, _ in operands]
    )


def _require_matching(op: str, a: Node, b: Node) -> None:
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"{op}: the shapes {a.shape} and {b.shape} do not match along the contracted axis")


@entry
def _matmul(a: Node, b: Node) -> Node:
    _require_matching("matmul", a, b)
    batch = range(2 - max(a.ndim, b.ndim), 0)
    rows, columns = ["i"] if a.ndim > 1 else [], ["j"] if b.ndim > 1 else []
    left: Labels = [*range(2 - a.ndim, 0), *rows, "k"]
    right: Labels = [*range(2 - b.ndim, 0), "k", *columns]
    return _contracted("matmul", [(a, left), (b, right)], [*batch, *rows, *columns])


@builtin(2)
def matmul(a: Array, b: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """a @ b."""
    return _matmul.call((), out, accumulate, a, b)


@entry
def _dot(a: Node, b: Node) -> Node:
    if not a.shape or not b.shape:
        product: Node = a * b
        return product
    _require_matching("dot", a, b)
    left: Labels = [*range(a.ndim - 1), "k"]
    right: Labels = [*range(a.ndim, a.ndim + b.ndim - 2), "k", *(["j"] if b.ndim > 1 else [])]
    return _contracted("dot", [(a, left), (b, right)], [label for label in (*left, *right) if label != "k"])


@builtin(2)
def dot(a: Array, b: Array, *, out: Array | None = None, accumulate: bool = False) -> Array:
    """NumPy's dot product."""
    return _dot.call((), out, accumulate, a, b)


def _labels(term: str, rank: int) -> Labels:
    """The axes under an ellipsis are numbered from the right."""
    before, dots, after = term.partition("...")
    spare = rank - len(before) - len(after)
    if spare < 0 or (spare and not dots) or not set(before + after) <= set(string.ascii_letters):
        raise ValueError(f"einsum: {term!r} does not name the axes of an array of rank {rank}")
    return [*before, *range(-spare, 0), *after]


@entry
def _einsum(*arguments: Any) -> Node:
    *nodes, subscripts = arguments
    inputs, arrow, output = str(subscripts).replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(nodes):
        raise ValueError(f"einsum: {subscripts!r} has {len(terms)} terms, but there are {len(nodes)} arrays")
    operands = [(node, _labels(term, node.ndim)) for node, term in zip(nodes, terms, strict=True)]
    counts = Counter(label for _, labels in operands for label in labels)
    spare = sum(isinstance(label, int) for label in counts)
    if not arrow:
        output = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and isinstance(label, str)))
    kept = _labels(output, len(output.replace("...", "")) + (spare if "..." in output else 0))
    if len(set(kept)) < len(kept) or not set(kept) <= set(counts):
        raise ValueError(f"einsum: each letter of the result {output!r} must come from an array, and appear once")
    return _contracted("einsum", operands, kept)


@builtin(1 << 30)
def einsum(subscripts: str, *arrays: Array, out: Array | None = None, accumulate: bool = False) -> Array:
    """A sum of products in Einstein's notation. The arrays are multiplied from the left."""
    return _einsum.call((subscripts,), out, accumulate, *arrays)
