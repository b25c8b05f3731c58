"""Streams of row counts that an op has not seen before, beside repeated calls and beside NumPy or eager PyTorch."""

from __future__ import annotations

import functools
import gc
import importlib
import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import opwright as ow
from opwright.bench.case import Function, Random, drawn, new_seed
from opwright.bench.interfaces import OURS
from opwright.bench.peers import PEERS, Call
from opwright.bench.spellings import spellings
from opwright.bench.timing import Measurement, Trial, assert_agrees, once

_ROWS = range(20, 1001)
WARM_UP = (23, 61, 150, 390, 990)  # These row counts are left out of the stream.
_FEATURES, _OUTPUTS = 64, 32
_PER_ROW = ("x", "labels", "index")  # the operands that have the stream's number of rows
_CHECKED = 5  # sizes of each stream
_SLOW_SECONDS = 100e-6  # A call that takes this much longer than its repeat has probably been planned anew.
_REST_SECONDS = 0.1  # OpenBLAS's threads spin for this long after a product.

# By name: the op, its operands and its attributes
_BUILT_IN: dict[str, tuple[str, tuple[str, ...], tuple[Any, ...]]] = {
    "exp": ("exp", ("x",), ()),
    "add to a row": ("add", ("x", "row"), ()),
    "sum": ("sum", ("x",), (None,)),
    "sum along rows": ("sum", ("x",), (1,)),
    "mean along columns": ("mean", ("x",), (0,)),
    "max along rows": ("max", ("x",), (1,)),
    "softmax along rows": ("softmax", ("x",), (1,)),
    "take": ("take", ("table", "index"), (0,)),
}


def _users_functions(xp: Any) -> dict[str, Function]:
    """As they are written in NumPy or in PyTorch. Their parameters name their operands."""

    def normalise(x: Any, row: Any) -> Any:
        return x / xp.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6) * row

    def mean_error(row: Any, x: Any) -> Any:
        return ((x - row) ** 2).sum() / x.shape[0]

    def logistic_loss(row: Any, x: Any, labels: Any) -> Any:
        logits = x @ row
        return (xp.log1p(xp.exp(logits)) - labels * logits).sum() / len(x)

    def roughness(x: Any) -> Any:
        return xp.sqrt((x[1:] - x[:-1]) ** 2 + 1e-2).sum(axis=1)

    def flat_swish(x: Any) -> Any:
        flat = x.reshape(-1)
        return flat / (1 + xp.exp(-flat))

    def dense(weight: Any, x: Any) -> Any:
        return xp.tanh(x @ weight)

    return {
        "normalise rows": normalise,
        "mean error, x.shape[0]": mean_error,
        "logistic loss, len(x)": logistic_loss,
        "roughness, x[1:]": roughness,
        "swish, reshape(-1)": flat_swish,
        "dense layer, x @ weight": dense,
    }


def whole_operands(random: Random) -> dict[str, Any]:
    most = _ROWS[-1]
    shapes = {"x": (most, _FEATURES), "table": (most, _FEATURES), "row": _FEATURES, "weight": (_FEATURES, _OUTPUTS)}
    floats = {name: drawn(random, shape, "float32", -1, 1) for name, shape in shapes.items()}
    return floats | {
        "labels": random.integers(2, size=most).astype("float32"),
        "index": random.integers(most, size=most),
    }


class Stream(NamedTuple):
    group: str
    name: str
    operands: Sequence[str]
    binders: dict[str, Callable[..., Call]]  # for ours and one peer: from NumPy arrays to a call that is ready to time

    def prepared(self, whole: dict[str, Any], library: str, rows: int) -> Call:
        """Every call gets new views of memory that has just been read, so that a repeat finds it no warmer."""
        arrays = [whole[name][:rows] if name in _PER_ROW else whole[name] for name in self.operands]
        for array in arrays:
            array.max()
        return self.binders[library](*arrays)


def _on_arrays(function: Function, *attributes: Any) -> Callable[..., Call]:
    return lambda *arrays: functools.partial(function, *arrays, *attributes)


def _on_tensors(function: Function, *attributes: Any) -> Callable[..., Call]:
    return lambda *arrays: functools.partial(function, *map(torch.from_numpy, arrays), *attributes)


def _by_backward(loss: Function) -> Callable[..., Call]:
    def gradient(variable: Any, *others: Any) -> Any:
        loss(variable, *others).backward()
        return variable.grad

    def bind(*arrays: Any) -> Call:
        variable, *others = map(torch.from_numpy, arrays)
        return functools.partial(gradient, variable.requires_grad_(), *others)

    return bind


def _summed(function: Function) -> Function:
    return lambda *arrays: function(*arrays).sum()


def streams() -> Iterator[Stream]:
    """A gradient is that of the sum of the result, by the first operand. NumPy has none, so PyTorch is its peer."""
    for name, (op, operands, attributes) in _BUILT_IN.items():
        forms = spellings(op)
        on_arrays = "numpy" if "numpy" in forms else "scipy"
        for kind, peer, bind in ("arrays", on_arrays, _on_arrays), ("tensors", "torch", _on_tensors):
            theirs = forms[peer](importlib.import_module(PEERS[peer].module))
            binders = {OURS: bind(forms[OURS](ow), *attributes), peer: bind(theirs, *attributes)}
            yield Stream(f"built-in ops on {kind}", name, operands, binders)
    for (name, in_numpy), in_torch in zip(_users_functions(np).items(), _users_functions(torch).values(), strict=True):
        operands, eager = tuple(inspect.signature(in_numpy).parameters), _by_backward(_summed(in_torch))
        groups = {
            "users' ops on arrays": {OURS: _on_arrays(ow.op(in_numpy)), "numpy": _on_arrays(in_numpy)},
            "users' ops on tensors": {OURS: _on_tensors(ow.op(in_torch)), "torch": _on_tensors(in_torch)},
            "ow.grad on arrays": {OURS: _on_arrays(ow.grad(ow.op(_summed(in_numpy)))), "torch": eager},
            "backward on tensors": {OURS: _by_backward(ow.op(_summed(in_torch))), "torch": eager},
        }
        yield from (Stream(group, name, operands, binders) for group, binders in groups.items())


def row_counts(random: Random) -> list[int]:
    return [int(rows) for rows in random.permutation(_ROWS) if rows not in WARM_UP]


def _new_and_repeated(prepared: Callable[[int], Call], counts: Sequence[int]) -> Any:
    """The seconds of the first and of the third call on each size. The second refills what planning has evicted."""
    for rows in WARM_UP:
        prepared(rows)()
    gc.collect()
    time.sleep(_REST_SECONDS)
    return np.array([[once(prepared(rows)) for _ in range(3)] for rows in counts])[:, ::2].T


def _measure(stream: Stream, seed: int, counts: Sequence[int]) -> Measurement:
    prepared = functools.partial(stream.prepared, whole_operands(np.random.default_rng(seed)))
    _, peer = stream.binders
    new, repeated = _new_and_repeated(functools.partial(prepared, OURS), counts)
    theirs, _ = _new_and_repeated(functools.partial(prepared, peer), counts)
    for rows in counts[:_CHECKED]:
        assert_agrees(f"{stream.name}, {rows} rows", prepared(OURS, rows)(), prepared(peer, rows)(), peer)
    extra = new - repeated
    seconds = {
        "mean repeat": repeated.mean(),
        "mean extra": extra.mean(),
        "median new": np.median(new),
        "median repeat": np.median(repeated),
        "median extra": np.median(extra),
    }
    figures = {f"{title}, µs": 1e6 * float(value) for title, value in seconds.items()}
    return Measurement({OURS: new.mean(), peer: theirs.mean()}, figures | {"slow": int((extra > _SLOW_SECONDS).sum())})


def cases(random: Random) -> Iterator[Trial]:
    for stream in streams():
        yield Trial(
            stream.group, stream.name, functools.partial(_measure, stream, new_seed(random), row_counts(random))
        )
