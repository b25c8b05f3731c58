"""Fusion: which nodes get a buffer. Every other node is computed inside each nest that uses it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from opwright.graph import sizes
from opwright.graph.node import Node

_CHEAP = 3  # recomputing this many instructions costs no more than a store and a load
_CHEAP_ONCE = 24  # the same for a single number, which is computed outside the loops
_MOST_COST = 400  # LLVM's time grows faster than a nest's size
_MOST_DEPTH = 100  # lowering recurses


def _repeats(node: Node, arg: Node) -> bool:
    """Whether `node` reads elements of `arg` more than once."""
    if node.op == "view" and arg is node.args[0]:
        used = {pick.axis for pick in node.attr}
        return len(node.args) > 1 or any(n > 1 and axis not in used for axis, n in enumerate(node.shape))
    if node.op == "scatter":
        return arg in node.args[2:] and arg.size < node.args[1].size
    return node.op in ("map", "view") and arg.size < node.size


def _always_stored(node: Node) -> bool:
    return node.op == "scatter" or (node.op == "reduce" and not sizes.is_short(node))


def _reused(order: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    """The nodes that would be computed more than once if they were not stored."""
    # A user is a nest, together with the last view by way of which it reads.
    users: dict[Node, set[tuple[object, Node | None]]] = {node: set() for node in order}
    for position, result in enumerate(results):
        users[result].add((position, None))
    repeated: set[Node] = set()
    reused = set()
    for node in reversed(order):
        passes_on = node.op in ("view", "reshape", "state") and not (node.op == "view" and node.args[1:])
        if not passes_on and (len(users[node]) > 1 or node in repeated):
            reused.add(node)
        mine = {(node, None)} if node in reused or _always_stored(node) else users[node]
        for arg in node.args:
            users[arg] |= {(nest, node) for nest, _ in mine} if node.op == "view" else mine
            if _repeats(node, arg) or (passes_on and node in repeated):
                repeated.add(arg)
        del users[node]
    return reused


def _costly_args(node: Node, share: dict[Node, float]) -> Iterator[Node]:
    """Where to cut above a node that has grown too large: at values, not at views of them."""
    for arg in sorted(node.args, key=lambda arg: -share[arg]):
        source = arg
        while source.op in ("view", "reshape", "state") and len(source.args) == 1:
            source = source.args[0]
        if share[arg] and source.args:
            yield source


def choose_roots(order: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    """`order` is a simplified graph, arguments first."""
    reused = _reused(order, results)
    fan_out = Counter(arg for node in order for arg in node.args)
    roots: set[Node] = set()
    tree: dict[Node, float] = {}  # the cost of computing a node alone
    share: dict[Node, float] = {}  # its cost divided among its users, which adds up to a nest's cost
    depth: dict[Node, int] = {}
    for node in order:
        copies = sizes.count(node) if node.op == "reduce" and sizes.is_short(node) else 1
        own = sizes.own_cost(node)
        inlined: Sequence[Node] = node.args
        if copies > 1 and copies * (own + sum(share[arg] for arg in inlined)) > _MOST_COST:
            roots.update(_costly_args(node, share))
            inlined = ()
        alone = copies * (own + sum([tree[arg] for arg in inlined]))
        cost = copies * (own + sum([share[arg] for arg in inlined]))
        deep = 1 + max([depth[arg] for arg in inlined], default=0)
        too_large = node.op != "state" and (cost > _MOST_COST or deep > _MOST_DEPTH)
        worth_storing = node in reused and alone > (_CHEAP if node.size > 1 else _CHEAP_ONCE)
        if _always_stored(node) or too_large or worth_storing:
            roots.add(node)
            alone = cost = deep = 0
        tree[node], share[node], depth[node] = min(alone, _MOST_COST), cost / max(fan_out[node], 1), deep
    return roots
