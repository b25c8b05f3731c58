"""Matrix products and einsum, as one pair of arrays after another."""

from __future__ import annotations

import itertools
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
from opwright.ops.orders import Path, path_for
from opwright.ops.reduction import total
from opwright.symbolic.size import by_example

Labels = Sequence[int | str]


def _multiplied(factors: Sequence[Node], kept: int, path: Path) -> Node:
    """Each axis after the first `kept` is summed as soon as no other factor has it. All have one rank and type."""
    dtype, waiting = factors[0].dtype, list(factors)

    def finished(taken: Sequence[Node], others: Sequence[Node]) -> tuple[int, ...]:
        axes = [axis for axis in range(kept, factors[0].ndim) if any(x.shape[axis] != 1 for x in taken)]
        return tuple([axis for axis in axes if all(x.shape[axis] == 1 for x in others)])

    for position, x in enumerate(factors):
        # An empty sum stays with the product, which is then 0 even if another factor is infinite.
        if (axes := finished([x], [*factors[:position], *factors[position + 1 :]])) and (x.size or len(factors) == 1):
            waiting[position] = cast(total(x, axes), dtype)
    for step in path:
        product, *taken = [waiting[position] for position in step]
        waiting = [x for position, x in enumerate(waiting) if position not in step]
        for position, x in enumerate(taken):
            axes = finished([product, x], [*taken[position + 1 :], *waiting])
            product = cast(summed_product(product, x, axes), dtype)
        waiting.append(product)
    (result,) = waiting
    return result


def _contracted(op: str, operands: Sequence[tuple[Node, Labels]], kept: Labels, optimize: Any = False) -> Node:
    """The sum of the products over all labels but those kept. Without `optimize`, they are taken from the left."""
    extents: dict[int | str, int] = {}
    for node, labels in operands:
        for label, extent in zip(labels, node.shape, strict=True):
            if extent != 1 and extents.get(label, 1) not in (1, extent):
                listed = " and ".join(str(node.shape) for node, _ in operands)
                raise ValueError(f"{op}: the shapes {listed} do not match: {extents[label]} is not {extent}")
            extents[label] = extents.get(label, 1) if extent == 1 else extent
    order = list(dict.fromkeys([*kept, *extents]))
    dtype = context.promotion().common([node for node, _ in operands])
    factors = []
    for node, labels in operands:
        picks = [Pick(0, None if n == 1 else order.index(label)) for label, n in zip(labels, node.shape, strict=True)]
        shape = tuple(extents[label] if label in labels else 1 for label in order)
        factors.append(shapes.view(cast(node, dtype), picks, shape))
    with by_example():
        path = path_for([x.shape for x in factors], len(kept), optimize)
    result = _multiplied(factors, len(kept), path)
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


def multi_dot(arrays: Sequence[Node]) -> Node:
    """The product of a chain of matrices, in a cheap order. The first and the last may be vectors."""
    for a, b in itertools.pairwise(arrays):
        _require_matching("multi_dot", a, b)
    first, *middle, last = arrays
    labels = [[0, 1][-first.ndim :], *[[i, i + 1] for i in range(1, len(middle) + 1)]]
    labels.append([len(middle) + 1, len(arrays)][: last.ndim])
    kept = [*labels[0][:-1], *labels[-1][1:]]
    return _contracted("multi_dot", list(zip(arrays, labels, strict=True)), kept, True)


def _labels(term: str, rank: int) -> Labels:
    """The axes under an ellipsis are numbered from the right."""
    before, dots, after = term.partition("...")
    spare = rank - len(before) - len(after)
    if spare < 0 or (spare and not dots) or not set(before + after) <= set(string.ascii_letters):
        raise ValueError(f"einsum: {term!r} does not name the axes of an array of rank {rank}")
    return [*before, *range(-spare, 0), *after]


def _parsed(subscripts: str, nodes: Sequence[Node]) -> tuple[list[tuple[Node, Labels]], Labels]:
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
    return operands, kept


@entry
def _einsum(*arguments: Any) -> Node:
    *nodes, subscripts = arguments
    return _contracted("einsum", *_parsed(subscripts, nodes), True)


def ordered_einsum(subscripts: str, nodes: Sequence[Node], optimize: Any) -> Node:
    """Another library's einsum, in the order that NumPy's `optimize` asks for."""
    if len(nodes) < 3 or optimize is True:
        result: Node = einsum(subscripts, *nodes)
        return result
    return _contracted("einsum", *_parsed(subscripts, nodes), optimize)


@builtin(1 << 30)
def einsum(subscripts: str, *arrays: Array, out: Array | None = None, accumulate: bool = False) -> Array:
    """A sum of products in Einstein's notation. The arrays are multiplied in a cheap order."""
    return _einsum.call((subscripts,), out, accumulate, *arrays)
