"""Each op in its best form in each library, as a function of the op's arrays and then its attributes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.bench.case import Function, Spellings

# A path in the library, a function of the library, or None where it lacks the op
Form = str | Callable[[Any], Function] | None

_USUAL: dict[str, Form] = {"opwright": "{}", "numpy": "{}", "torch": "{}", "paddle": "{}", "jax": "numpy.{}"}
_NEURAL: dict[str, Form] = {"numpy": None, "torch": "nn.functional.{}", "paddle": "nn.functional.{}", "jax": "nn.{}"}


def _same(function: Function, *peers: str) -> dict[str, Form]:
    return dict.fromkeys(peers, lambda _: function)


def _special(name: str) -> dict[str, Form]:
    return {"numpy": None, "scipy": name, "torch": f"special.{name}", "paddle": None, "jax": f"scipy.special.{name}"}


def _axes(x: Any, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)


def _torch_prod(x: Any, axis: Any) -> Any:
    if axis is None or isinstance(axis, int):
        return x.prod() if axis is None else x.prod(axis)
    return functools.reduce(type(x).prod, sorted(axis, reverse=True), x)


def _along_one_axis(path: str) -> Callable[[Any], Function]:
    def spelled(library: Any) -> Function:
        function = operator.attrgetter(path)(library)
        return lambda x, axis: function(x.reshape([-1]), 0).reshape(x.shape) if axis is None else function(x, axis)

    return spelled


def _unless_slow(spelled: Callable[[Any], Function], gradient_only: bool = False) -> Callable[[Any], Function]:
    """For Paddle's ops whose time grows with the square of the axis, to hours."""

    def guarded(function: Function, x: Any, axis: Any) -> Any:
        is_quadratic = not (gradient_only and x.stop_gradient)
        if is_quadratic and math.prod(x.shape) * math.prod(x.shape[i] for i in _axes(x, axis)) > 10_000_000:
            raise NotImplementedError
        return function(x, axis)

    return lambda paddle: functools.partial(guarded, spelled(paddle))


def _numpy_scatter(x: Any, index: Any, updates: Any, axis: int = 0, ufunc: Any = np.add) -> Any:
    result, row = x.copy(), math.prod(x.shape[1:])
    if x.ndim > 1 and index.size > 8 and not axis:  # only the flat form has a fast loop
        ufunc.at(result.ravel(), (index[:, None] * row + np.arange(row)).ravel(), updates.ravel())
    else:
        ufunc.at(result, (*[slice(None)] * axis, index), updates)
    return result


def _torch_scatter_max(x: Any, index: Any, updates: Any, axis: int = 0) -> Any:
    spread = index.view(-1, *[1] * (x.ndim - axis - 1)).expand_as(updates) if x.ndim > 1 else index
    return x.scatter_reduce(axis, spread, updates, "amax")


def _paddle_scatter(paddle: Any) -> Function:
    """Its index_add takes seconds for millions of rows, and this form a second."""

    def scatter(x: Any, index: Any, updates: Any, axis: int = 0) -> Any:
        if axis or len(index) > 2_000_000:
            raise NotImplementedError
        return paddle.scatter_nd_add(x, index.unsqueeze(1), updates)

    return scatter


def _columns(index: Any) -> tuple[Any, ...]:
    return tuple(index.T)


def _numpy_scatter_nd(x: Any, index: Any, updates: Any) -> Any:
    depth, flat = index.shape[1], index[:, 0]
    for axis in range(1, depth):
        flat = flat * x.shape[axis] + index[:, axis]
    return _numpy_scatter(x.reshape(-1, *x.shape[depth:]), flat, updates).reshape(x.shape)


def _key(x: Any, axes: Any, starts: Any, ends: Any, steps: Any = None) -> tuple[slice, ...]:
    key = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        key[axis] = slice(*bounds)
    return tuple(key)


def _joining(path: str) -> Callable[[Any], Function]:
    def spelled(library: Any) -> Function:
        join = operator.attrgetter(path)(library)
        return lambda *args, **out: join(args[:-1], args[-1], **out)

    return spelled


_FORMS: dict[str, dict[str, Form]] = {
    "relu": {**_NEURAL, "numpy": lambda numpy: lambda x, **out: numpy.maximum(x, 0, **out), "torch": "relu"},
    "sigmoid": {**_NEURAL, "scipy": "expit", "torch": "sigmoid"},
    "silu": {**_NEURAL, "scipy": lambda special: lambda x: x * special.expit(x)},
    "softplus": {**_NEURAL, "numpy": lambda numpy: lambda x: numpy.logaddexp(x, 0)},
    "gelu": {
        **_NEURAL,
        "scipy": lambda special: lambda x: x * special.ndtr(x),
        "jax": lambda jax: functools.partial(jax.nn.gelu, approximate=False),
    },
    "erf": {"numpy": None, "scipy": "erf", "jax": "lax.erf"},
    "log_sigmoid": {
        **_NEURAL,
        "scipy": "log_expit",
        "torch": "nn.functional.logsigmoid",
    },
    "lgamma": _special("gammaln"),
    "gamma": _special("gamma") | {"torch": None},
    "digamma": _special("digamma"),
    "betaln": _special("betaln") | {"torch": None},
    **{name: _special(name) for name in ("polygamma", "erfc", "erfcx", "erfinv", "ndtr", "log_ndtr", "ndtri", "logit")},
    **{name: _special(name) for name in ("i0", "i0e", "i1", "i1e")},
    "erfcinv": _special("erfcinv") | {"torch": None, "jax": None},
    "sinc": {"paddle": None},
    "cbrt": {"torch": None, "paddle": None},
    "reciprocal": {"numpy": lambda numpy: functools.partial(numpy.divide, 1)},
    "fmod": {"paddle": None},
    "exp2": {"paddle": lambda paddle: lambda x: paddle.exp(x * math.log(2))},
    "rsqrt": {"numpy": lambda numpy: lambda x: 1 / numpy.sqrt(x), "jax": "lax.rsqrt"},
    "xlogy": {"numpy": None, "scipy": "xlogy", "paddle": None, "jax": "scipy.special.xlogy"},
    "positive": {"torch": "clone", "paddle": "clone", "jax": "numpy.copy"},
    "conj": {"torch": "conj_physical"},
    "equal": {"torch": "eq"},
    "bitwise_invert": {"torch": "bitwise_not"},
    "clip": {"numpy": "ndarray.clip"},
    "astype": {
        "numpy": "ndarray.astype",
        "torch": lambda torch: lambda x, dtype: x.to(getattr(torch, dtype)),
        "paddle": "cast",
    },
    "sum": {"numpy": "add.reduce"},
    "prod": {"numpy": "multiply.reduce", **_same(_torch_prod, "torch")},
    "mean": {"numpy": "ndarray.mean"},
    "var": {
        "numpy": "ndarray.var",
        "torch": lambda torch: lambda x, axis: torch.var(x, axis, correction=0),
        "paddle": lambda paddle: lambda x, axis: paddle.var(x, axis, False),
    },
    "std": {
        "numpy": "ndarray.std",
        "torch": lambda torch: lambda x, axis: torch.std(x, axis, correction=0),
        "paddle": lambda paddle: lambda x, axis: paddle.std(x, axis, False),
    },
    "max": {"numpy": "maximum.reduce", "torch": "amax", "paddle": _unless_slow(operator.attrgetter("max"), True)},
    "min": {"numpy": "minimum.reduce", "torch": "amin", "paddle": _unless_slow(operator.attrgetter("min"), True)},
    "argmax": {"numpy": "ndarray.argmax"},
    "argmin": {"numpy": "ndarray.argmin"},
    "any": {"numpy": "logical_or.reduce"},
    "all": {"numpy": "logical_and.reduce"},
    "norm": {
        "numpy": lambda numpy: lambda x, axis: numpy.linalg.vector_norm(x, axis=axis),
        "torch": lambda torch: lambda x, axis: torch.linalg.vector_norm(x, 2, axis),
        "paddle": lambda paddle: lambda x, axis: paddle.linalg.vector_norm(x, 2, axis),
        "jax": lambda jax: lambda x, axis: jax.numpy.linalg.vector_norm(x, axis=axis),
    },
    "logsumexp": {
        "numpy": None,
        "scipy": "{}",
        "torch": lambda torch: lambda x, axis: torch.logsumexp(x, _axes(x, axis)),
        "jax": "nn.{}",
    },
    "softmax": {
        **_NEURAL,
        "scipy": "{}",
        "torch": _along_one_axis("softmax"),
        "paddle": _along_one_axis("nn.functional.softmax"),
    },
    "log_softmax": {
        **_NEURAL,
        "scipy": "{}",
        "torch": _along_one_axis("log_softmax"),
        "paddle": _unless_slow(_along_one_axis("nn.functional.log_softmax")),
    },
    "take": {
        "numpy": "ndarray.take",
        **_same(lambda x, index, axis: x.index_select(axis, index), "torch"),
        "paddle": "gather",
    },
    "take_along_axis": _same(lambda x, index, axis: x.gather(axis, index), "torch"),
    "gather_nd": _same(lambda x, index: x[_columns(index)], "numpy", "torch", "jax"),
    "scatter_nd_add": {
        **_same(_numpy_scatter_nd, "numpy"),
        **_same(lambda x, index, updates: x.index_put(index.unbind(1), updates, accumulate=True), "torch"),
        **_same(lambda x, index, updates: x.at[_columns(index)].add(updates), "jax"),
    },
    "scatter_nd": {
        **_same(lambda index, u, shape: _numpy_scatter_nd(np.zeros(shape, u.dtype), index, u), "numpy"),
        **_same(lambda index, u, shape: u.new_zeros(shape).index_put_(index.unbind(1), u, accumulate=True), "torch"),
        "jax": lambda jax: lambda index, u, shape: jax.numpy.zeros(shape, u.dtype).at[_columns(index)].add(u),
    },
    "scatter sum": {
        "opwright": "scatter_reduce",
        **_same(_numpy_scatter, "numpy"),
        **_same(lambda x, index, updates, axis: x.index_add(axis, index, updates), "torch"),
        **_same(lambda x, index, updates, axis: x.at[(*[slice(None)] * axis, index)].add(updates), "jax"),
        "paddle": _paddle_scatter,
    },
    "scatter max": {
        "opwright": lambda ow: functools.partial(ow.scatter_reduce, reduce="max"),
        **_same(functools.partial(_numpy_scatter, ufunc=np.maximum), "numpy"),
        **_same(_torch_scatter_max, "torch"),
        **_same(lambda x, index, updates, axis: x.at[(*[slice(None)] * axis, index)].max(updates), "jax"),
        "paddle": None,
    },
    # JAX would have to be told how many there are, and still loses tenfold.
    "nonzero": {"numpy": "ndarray.nonzero", "jax": None},
    "argwhere": {"torch": "nonzero", "paddle": "nonzero", "jax": None},
    "slice": _same(lambda x, *lists: x[_key(x, *lists)], "numpy", "torch", "jax"),
    "strided_slice": _same(lambda x, *lists: x[_key(x, *lists)], "numpy", "torch", "jax"),
    "full": {"torch": lambda torch: lambda shape, value, dtype: torch.full(shape, value, dtype=getattr(torch, dtype))},
    "pad": {
        "torch": lambda torch: lambda x, widths: torch.nn.functional.pad(x, sum(widths[::-1], ())),
        "paddle": None,
    },
    **{op: {peer: _joining(str(path).format(op)) for peer, path in _USUAL.items()} for op in ("concatenate", "stack")},
}


def has_reference(op: str) -> bool:
    """A new op is timed as soon as NumPy has its name, or it has forms here."""
    return op in _FORMS or hasattr(np, op)


def spellings(op: str) -> Spellings:
    forms = _USUAL | _FORMS.get(op, {})
    return {
        peer: operator.attrgetter(form.format(op)) if isinstance(form, str) else form
        for peer, form in forms.items()
        if form is not None
    }
