"""Runs a recipe's own code in another library, by giving it that library's functions in place of ours."""

from __future__ import annotations

import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright import recipes


def _namespace(library: Any, **others: Any) -> Any:
    dialect = types.ModuleType("dialect")
    shared = ("exp", "log", "tanh", "floor", "where", "zeros_like", "stack", "arange")
    vars(dialect).update({name: getattr(library, name) for name in shared} | others)
    return dialect


def _array_dialect(xp: Any, special: Any, scatter: Callable[..., Any], **others: Any) -> Any:
    """For NumPy and for JAX. A skipped update goes to a spare row."""

    def scatter_nd(index: Any, updates: Any, shape: Any, mode: str) -> Any:
        rows = xp.zeros((shape[0] + 1, *shape[1:]), updates.dtype)
        return scatter(rows, index.reshape(-1), updates.reshape(-1, *shape[1:]))[:-1]

    def gather_nd(x: Any, index: Any, mode: str) -> Any:
        inside = ((index >= 0) & (index < xp.asarray(x.shape[:2]))).all(-1, keepdims=True)
        return xp.where(inside, x[tuple(xp.where(inside, index, 0).T)], 0)

    return _namespace(
        xp,
        **{name: getattr(special, name) for name in ("logsumexp", "softmax", "log_softmax")},
        astype=lambda x, dtype: x.astype(dtype),
        full=xp.full,
        take_along_axis=xp.take_along_axis,
        softplus=lambda x: xp.logaddexp(x, 0),
        scatter_reduce=scatter,
        scatter_nd=scatter_nd,
        gather_nd=gather_nd,
        **others,
    )


def _numpy() -> Any:
    def scatter(x: Any, index: Any, updates: Any, reduce: str = "sum") -> Any:
        result = x.copy()
        (np.add if reduce == "sum" else np.maximum).at(result, index, updates)
        return result

    special = importlib.import_module("scipy.special")
    others = {"relu": lambda x: np.maximum(x, 0), "rsqrt": lambda x: x**-0.5, "stop_gradient": lambda x: x}
    return _array_dialect(np, special, scatter, **others)


def _jax() -> Any:
    jax = importlib.import_module("jax")

    def scatter(x: Any, index: Any, updates: Any, reduce: str = "sum") -> Any:
        return x.at[index].add(updates) if reduce == "sum" else x.at[index].max(updates)

    others = {"relu": jax.nn.relu, "rsqrt": jax.lax.rsqrt, "stop_gradient": jax.lax.stop_gradient}
    return _array_dialect(jax.numpy, jax.nn, scatter, **others)


def _torch() -> Any:
    torch = importlib.import_module("torch")

    def scatter(x: Any, index: Any, updates: Any, reduce: str = "sum") -> Any:
        if reduce == "sum":
            return x.index_add(0, index, updates)
        return x.scatter_reduce(0, index[:, None].expand_as(updates), updates, "amax")

    def scatter_nd(index: Any, updates: Any, shape: Any, mode: str) -> Any:
        rows = updates.new_zeros((shape[0] + 1, *shape[1:]))
        return scatter(rows, index.reshape(-1) + 1, updates.reshape(-1, *shape[1:]))[1:]

    def gather_nd(x: Any, index: Any, mode: str) -> Any:
        row, column = index[:, :1], index[:, 1:]
        inside = (row >= 0) & (row < x.shape[0]) & (column >= 0) & (column < x.shape[1])
        return x.flatten(0, 1).index_select(0, torch.where(inside, row * x.shape[1] + column, 0)[:, 0]) * inside

    return _namespace(
        torch,
        **{name: getattr(torch, name) for name in ("relu", "rsqrt")},
        logsumexp=lambda x, axis: x.logsumexp(axis),
        softmax=lambda x, axis: x.softmax(axis),
        log_softmax=lambda x, axis: x.log_softmax(axis),
        astype=lambda x, dtype: x.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype),
        full=lambda shape, value, dtype: torch.full(shape, value, dtype=dtype),
        take_along_axis=lambda x, index, axis: x.gather(axis, index),
        softplus=torch.nn.functional.softplus,
        stop_gradient=torch.detach,
        scatter_reduce=scatter,
        scatter_nd=scatter_nd,
        gather_nd=gather_nd,
    )


DIALECTS = {"numpy": _numpy, "jax": _jax, "torch": _torch}


def translated(recipe: Callable[..., Any], library: str) -> Callable[..., Any]:
    """The recipe, and those that it calls, without the decorator and on the arrays of `library`."""
    names = vars(recipes) | {"ow": DIALECTS[library]()}
    for name, value in vars(recipes).items():
        if hasattr(value, "opwright") and inspect.isfunction(plain := inspect.unwrap(value)):
            names[name] = types.FunctionType(plain.__code__.replace(), names, name)
            names[name].__kwdefaults__ = plain.__kwdefaults__
    function: Callable[..., Any] = names[recipe.__name__]
    return function
