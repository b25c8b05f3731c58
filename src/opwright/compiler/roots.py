"""Fusion: which nodes get a buffer. Every other node is computed inside each nest that uses it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence

from opwright.dtypes import INT64
from opwright.ir import sizes
from opwright.ir.kinds import Input, Iota, Map, Product, Reduce, Reshape, Scatter, State, View
from opwright.ir.node import Node
from opwright.ir.recomputing import from_products

# The most instructions that are computed again rather than stored and loaded
_CHEAP_REPEATED = 3  # for each of the many elements that a value is broadcast to
_CHEAP = 8  # in each of a few nests
_CHEAP_STEP = 1  # in a long chain of stored values, so that the steps of a loop are cut alike and share their kernels
_CHEAP_APART = 24  # in each of a few kernels, for a value that would be stored only tile by tile
_CHEAP_ONCE = 24  # for a single number, which is computed outside the loops
_MUCH_SHORTER = 4  # times
_LONG_CHAIN = 3  # stored values
_MOST_COST = 400  # LLVM's time grows faster than a nest's size
_MANY_CUTS = 4  # as a long unrolled loop needs
_MOST_COST_OF_MANY = 40  # small nests are more often alike, and then share their code
_MOST_DEPTH = 100  # lowering recurses


def _repeating_axes(view: View) -> set[int]:
    return {axis for axis, extent in enumerate(view.shape) if extent > 1} - {pick.axis for pick in view.picks}


def _repeats(node: Node, arg: Node) -> bool:
    """Whether `node` reads elements of `arg` more than once."""
    if type(node) is View and arg is node.source:
        return node.size > arg.size if node.is_window else bool(node.indices or _repeating_axes(node))
    if type(node) is Scatter:
        return arg in node.indices and arg.size < node.updates.size
    return type(node) in (Map, View) and arg.size < node.size


def _spread_within_rows(order: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    """The views that repeat elements only along the rows of written-out reductions, which compute each once."""
    found: set[Node] = set()
    others = set(results)
    for node in order:
        axes = node.axes if type(node) is Reduce and node.is_short else None
        for arg in node.args:
            if axes and type(arg) is View and not arg.indices and _repeating_axes(arg).issubset(axes):
                found.add(arg)
            else:
                others.add(arg)
    return found - others


def _always_stored(node: Node) -> bool:
    return node.is_stored and type(node) is not Input


def _passes_on(node: Node) -> bool:
    """Whether it computes nothing, and only says where its argument is read."""
    return not node.is_gather if type(node) is View else type(node) in (Reshape, State)


def _picks_a_few(node: Node) -> bool:
    """Whether a gather reads so little of its source that it should compute those elements alone."""
    return type(node) is View and bool(node.indices) and sizes.rank(node) < sizes.rank(node.source)


def _moves_tiles(view: View) -> bool:
    """Whether a view shifts, cuts or reorders the large axes of its source."""
    picks = [(pick, n) for pick, n in zip(view.picks, view.source.shape, strict=True) if n > sizes.SMALL]
    axes = [pick.axis for pick, n in picks if pick.axis is not None and pick.step == 1 and view.shape[pick.axis] == n]
    return len(axes) < len(picks) or axes != sorted(axes)


def _can_stand_in(node: Node, enlarged: Container[Node]) -> bool:
    """Whether it is a view whose tiles can be kept, although those of its enlarged source cannot."""
    if type(node) is not View or node.indices or _repeating_axes(node):
        return False
    return node.source in enlarged and _moves_tiles(node)


def _shared_by_batch(order: Sequence[Node], enlarged: Container[Node]) -> set[Node]:
    """Enlarged values that are the same for each of a stack of products, as a computed bias of attention is.

    A kernel that kept tiles of one could not take the stack one matrix at a time.
    """
    if not any(type(node) is Product and any(node.shape[axis] != 1 for axis in node.stack) for node in order):
        return set()
    found: set[Node] = set()
    for node in reversed(order):
        for arg in node.args if type(node) in (Map, View) else ():
            if arg in enlarged and (node in found or _lacks_leading_axis(arg, node)):
                found.add(arg)
    return found


def _lacks_leading_axis(arg: Node, node: Node) -> bool:
    if type(node) is View and arg is node.source and not node.indices:
        picked = [pick.axis for pick in node.picks if pick.axis is not None and node.shape[pick.axis] > 1]
        return any(axis < min(picked, default=0) for axis in _repeating_axes(node))
    first = min(sizes.large_axes(arg.shape))
    return type(node) is Map and math.prod(arg.shape[:first]) < math.prod(node.shape[:first])


def _phases(order: Sequence[Node], enlarged: Container[Node]) -> dict[Node | int, int]:
    """How many reductions and scatters must finish, one after the other, before a node can start."""
    phases: dict[Node | int, int] = {}
    ready: dict[Node, int] = {}
    for node in order:
        phases[node] = max([ready[arg] for arg in node.args], default=0)
        ready[node] = phases[node] + (_always_stored(node) and node not in enlarged)
    return phases


def _reused(
    order: Sequence[Node], results: Sequence[Node], enlarged: Container[Node], stored: Container[Node]
) -> dict[Node, int]:
    """The nodes that would be computed more than once if they were not stored, and up to what cost that pays."""
    phases = _phases(order, enlarged) if enlarged else {}
    # A user is a nest, together with the last view by way of which it reads.
    users: dict[Node, set[tuple[Node | int, View | None]]] = {node: set() for node in order}
    for position, result in enumerate(results):
        users[result].add((position, None))
    repeated: set[Node] = set()
    batched = _shared_by_batch(order, enlarged) if enlarged else ()
    multiplied = from_products(order, enlarged) if enlarged else ()
    reused, harmless = {}, _spread_within_rows(order, results)
    for node in reversed(order):
        mine = users.pop(node)
        passes_on = _passes_on(node)
        if node in batched or (node in enlarged and any(_moves_tiles(view) for _, view in mine if view is not None)):
            pass  # its tiles would not be those of its users
        elif node in enlarged and node in repeated and _can_stand_in(node, enlarged):
            reused[node] = _CHEAP_REPEATED
        elif not passes_on and node in repeated:
            reused[node] = _CHEAP_REPEATED if node.size > 1 else _CHEAP_ONCE
        elif not passes_on and len(mine) > 1 and node in enlarged:
            # A scatter has a kernel to itself, so it would share no tile.
            sharing = [phases.get(nest) for nest, view in mine if view is not None or type(nest) is not Scatter]
            if len(sharing) > 1:
                # A kernel that has paid for the tile of a product takes it through all phases, if it can.
                are_together = len(set(sharing)) < len(sharing) or node in multiplied
                reused[node] = _CHEAP if are_together else _CHEAP_APART
        elif not passes_on and len(mine) > 1:
            reused[node] = _CHEAP if node.size > 1 else _CHEAP_ONCE
        if node in reused or node in stored or _always_stored(node):
            mine = {(node, None)}
        if type(node) is View:
            mine = {(nest, node) for nest, _ in mine}
        for arg in node.args[1:] if _picks_a_few(node) else node.args:
            users[arg] |= mine
            if (_repeats(node, arg) and node not in harmless) or (passes_on and node in repeated):
                repeated.add(arg)
    return reused


def _is_hoisted(arg: Node, node: Node) -> bool:
    """Whether the loops of `node` will mostly not change `arg`."""
    return arg.size == 1 < node.size or (type(node) is View and arg is not node.source and arg.size < node.size)


def _costly_args(node: Node, share: dict[Node, float]) -> Iterator[Node]:
    """Where to cut above a node that has grown too large: at values, not at views of them."""
    for arg in sorted(node.args, key=lambda arg: -share[arg]):
        source = arg
        while _passes_on(source):
            source = source.args[0]
        if share[arg] and source.args:
            yield source


def choose_roots(
    order: Sequence[Node], results: Sequence[Node], enlarged: Container[Node], stored: Container[Node] = ()
) -> set[Node]:
    """`order` is a simplified graph, arguments first. The nodes in `stored` are roots whatever they cost."""
    reused = _reused(order, results, enlarged, stored)
    roots, cuts = _roots(order, reused, enlarged, stored)
    if cuts < _MANY_CUTS:
        return roots
    # A value whose users were all to be in one nest may now have them in many, each of which would compute it again.
    shared = dict.fromkeys([node for node in _shared(order) if node not in enlarged], _CHEAP)
    return _roots(order, shared | reused, enlarged, stored, _MOST_COST_OF_MANY)[0]


def _shared(order: Sequence[Node]) -> list[Node]:
    """The nodes that several others read, directly or by way of views."""
    readers: Counter[Node] = Counter()
    for node in reversed(order):
        readers.update(dict.fromkeys(node.args, readers[node] if _passes_on(node) else 1))
    return [node for node in order if readers[node] > 1 and not _passes_on(node)]


def _roots(
    order: Sequence[Node],
    reused: Mapping[Node, int],
    enlarged: Container[Node],
    stored: Container[Node],
    most_cost: int = _MOST_COST,
) -> tuple[set[Node], int]:
    """The roots, and how many of them only cut a nest that would be too large."""
    cuts, fan_out = 0, Counter(arg for node in order for arg in node.args)
    roots: set[Node] = set()
    links: dict[Node, int] = {}  # the stored elementwise results of its size that lead to a node, one after another
    tree: dict[Node, float] = {}  # the cost of computing a node alone
    share: dict[Node, float] = {}  # its cost divided among its users, which adds up to a nest's cost
    depth: dict[Node, int] = {}
    for node in order:
        copies = node.count if type(node) is Reduce and node.is_short else 1
        own = node.cost()
        inlined: Sequence[Node] = node.args
        if copies > 1 and copies * (own + sum(share[arg] for arg in inlined)) > _MOST_COST:
            roots.update(_costly_args(node, share))
            inlined = ()
        alone, cost, deep = float(own), float(own), 1
        for arg in inlined:
            alone += 0 if _is_hoisted(arg, node) else tree[arg]
            cost += share[arg]
            deep = max(deep, 1 + depth[arg])
        alone, cost = copies * alone, copies * cost
        too_large = type(node) is not State and (
            cost > (_MOST_COST if node in enlarged else most_cost) or deep > _MOST_DEPTH
        )
        links[node] = max([links[arg] for arg in node.args if arg.size >= node.size], default=0)
        is_step = links[node] >= _LONG_CHAIN and node not in enlarged and node.size > 1
        worth_storing = node in reused and alone > (_CHEAP_STEP if is_step else reused[node])
        narrowed = type(node) is Iota and node.dtype is not INT64  # counted in 64 bits, it would halve the lanes
        # Its reader may run much later, and the far larger operand would have to be kept until then.
        frees_operand = copies >= _MUCH_SHORTER and node.args[0] in roots and sizes.rank(node) > 1
        is_needed = _always_stored(node) or node in stored or worth_storing or narrowed or frees_operand
        cuts += too_large and not is_needed
        if is_needed or too_large:
            roots.add(node)
            links[node] += type(node) is Map
            alone = cost = deep = 0
        tree[node], share[node], depth[node] = min(alone, _MOST_COST), cost / max(fan_out[node], 1), deep
    return roots, cuts


def read_before_writes(
    order: Sequence[Node],
    results: Sequence[Node],
    roots: Container[Node],
    enlarged: Container[Node],
    written: Mapping[int, Node],
) -> set[Node]:
    """The small views that would be read once their source is being overwritten. Storing them saves copying that.

    `written` has the new values of the inputs that may be overwritten, by their positions.
    """
    places = {node: place for place, node in enumerate(order)}
    writes: dict[Node, Node] = {x: written[x.position] for x in order if type(x) is Input and x.position in written}
    writes |= {
        node.base: node for node in order if type(node) is Scatter and (node.base in roots or node.base in writes)
    }
    last_read = {node: places[node] for node in results}
    found: set[Node] = set()
    for node in reversed(order):
        if type(node) is View and node not in enlarged and (write := writes.get(node.source)) is not None:
            # The write itself reads a view at less cost than all its updates, which would otherwise be stored.
            whole = write.updates if type(write) is Scatter and last_read[node] == places[write] else node.source
            if places[node] < places[write] <= last_read[node] and sizes.rank(node) < sizes.rank(whole):
                found.add(node)
        time = places[node] if node in roots or node in found else last_read[node]
        for arg in node.args:
            last_read[arg] = max(last_read.get(arg, 0), time)
    return found
