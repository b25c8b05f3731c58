"""Which of the libraries' functions and classes are known to depend on their arguments alone, and to have no effect.

They may write to an array that they are given: one that outlives the call is never trusted in the first place.
"""

from __future__ import annotations

import builtins
import contextlib
import inspect
import sys
from collections.abc import Collection
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from opwright.frontend.usage import home_of


class _AllBut(NamedTuple):
    """A module's public names, other than these."""

    names: Collection[str] = ()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BUILTINS = _names("""
    abs all any ascii bin bool bytearray bytes callable chr classmethod complex dict divmod enumerate filter float
    format frozenset hex int isinstance issubclass iter len list map max min next object oct ord pow property range repr
    reversed round set slice sorted staticmethod str sum super tuple type zip
""")
# Those that are neither ufuncs nor array functions, which are known by their type
_NUMPY = _names("""
    array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite require arange zeros ones empty full eye
    identity tri indices tril_indices triu_indices diag_indices mask_indices fromfunction fromiter frombuffer isscalar
    iterable issubdtype isdtype promote_types broadcast_shapes broadcast ndindex ndenumerate nditer finfo iinfo errstate
    bartlett blackman hamming hanning kaiser binary_repr base_repr vectorize frompyfunc poly1d dtype ndarray ufunc
    matrix asmatrix row_stack fromstring format_float_positional format_float_scientific
""")
_NUMPY_WITH_STATE = _names("save savez savez_compressed savetxt array2string array_repr array_str")
_SCIPY = _AllBut(
    _names("""
    seterr geterr test set_workers get_workers set_backend set_global_backend register_backend skip_backend load_npz
    save_npz qmc_quad choose_conv_method show_options kmeans kmeans2
""")
)
# The modules in which a pure callable is found under its own name. They are looked at only once they are loaded.
_MODULES: dict[str, dict[str, Collection[str] | _AllBut]] = {
    "builtins": {"builtins": _BUILTINS, "types": _names("NoneType")},
    "numpy": {
        "numpy": _NUMPY,
        "numpy.fft": _names("fftfreq rfftfreq"),
        "numpy.lib.stride_tricks": _names("as_strided"),
        "numpy.lib.array_utils": _names("normalize_axis_index normalize_axis_tuple"),
        "numpy.dtypes": _AllBut(),
        "numpy.ma": _AllBut(_names("test")),
        "numpy.testing": _names("assert_equal assert_array_equal assert_allclose assert_array_less"),
        **{
            f"numpy.polynomial.{basis}": _AllBut()
            for basis in ("polynomial", "chebyshev", "legendre", "laguerre", "hermite", "hermite_e")
        },
    },
    "scipy": {
        f"scipy.{name}": _SCIPY
        for name in _names("""
            special linalg constants fft fftpack signal signal.windows ndimage spatial spatial.distance interpolate
            integrate optimize sparse
        """)
    },
    "torch": {
        "torch": _names("""
            Tensor Size dtype device finfo iinfo is_tensor no_grad enable_grad set_grad_enabled inference_mode autocast
            layout memory_format _assert _check sym_max sym_min FloatTensor DoubleTensor LongTensor IntTensor BoolTensor
        """),
        "torch._C._VariableFunctions": _AllBut(_names("from_file")),
        "torch.functional": _AllBut(),
        "torch.nn.functional": _AllBut(),
        "torch._C._nn": _AllBut(),
        "torch._C._linalg": _AllBut(),
        "torch._C._special": _AllBut(),
        "torch._C._fft": _AllBut(),
        "torch.autograd": _names("Function"),
        "torch.nn": _AllBut(_names("DataParallel SyncBatchNorm Parameter Buffer")),
    },
    "paddle": {
        "paddle": _names("Tensor is_tensor no_grad enable_grad set_grad_enabled finfo iinfo"),
        "paddle.base.dygraph.base": _names("no_grad_"),
        "paddle.autograd": _names("PyLayer"),
    },
    "jax": {"jax": _names("Array"), "jax.numpy": _names("finfo iinfo issubdtype")},
    "ml_dtypes": {"ml_dtypes": _AllBut()},
    "einops": {"einops": _AllBut(), "einops.array_api": _names("rearrange reduce repeat pack unpack")},
    "array_api_compat": {"array_api_compat": _names("array_namespace get_namespace device size")},
    "operator": {"operator": _AllBut(_names("attrgetter methodcaller"))},
    "functools": {"functools": _names("reduce partial wraps cmp_to_key")},
    "collections": {"collections": _AllBut(), "collections.abc": _AllBut()},
    "typing": {"typing": _AllBut(_names("get_type_hints get_overloads reveal_type"))},
    "contextlib": {"contextlib": _names("nullcontext suppress contextmanager ExitStack")},
    "dataclasses": {"dataclasses": _names("replace astuple asdict fields is_dataclass")},
    "enum": {"enum": _names("Enum IntEnum StrEnum Flag IntFlag ReprEnum")},
    "copy": {"copy": _names("copy deepcopy")},
    "abc": {"abc": _names("ABC")},
    "types": {"types": _names("SimpleNamespace")},
    **{name: {name: _AllBut()} for name in ("math", "cmath", "itertools", "numbers", "fractions", "bisect", "heapq")},
}
_RANDOM_PARAMETERS = _names("rng seed random_state")
# What the objects that pure code can make have that is not pure. Python's special names are listed the other way round.
_IMPURE_ATTRIBUTES = _names("""
    tofile dump ctypes data_ptr storage untyped_storage share_memory_ _version random rvs normal_ uniform_ random_
    bernoulli_ exponential_ geometric_ cauchy_ log_normal_ gi_frame cr_frame tb_frame as_subclass _make_subclass
""")
_HARMLESS_SPECIAL_ATTRIBUTES = _names("""
    __name__ __qualname__ __module__ __doc__ __class__ __version__ __init__ __post_init__ __new__ __call__ __len__
    __getitem__ __setitem__ __setattr__ __delattr__ __contains__ __add__ __sub__ __mul__ __truediv__ __matmul__
    __pow__ __neg__ __abs__ __index__ __enter__ __exit__ __wrapped__ __array_namespace__
""")
_CONSTANTS = {
    "numpy": _names("finfo iinfo RClass CClass MGridClass OGridClass IndexExpression"),
    "ml_dtypes": _names("finfo iinfo"),
    "torch": _names("dtype device layout memory_format finfo iinfo"),
    "paddle": _names("DataType VarType dtype"),
    "jax": _names("_ScalarMeta"),
    "opwright": _names("Entry"),
}
# Ours are pure, other than those that look at the machine and those that are written as a user's code is.
NOT_OPS = tuple(
    f"opwright.{name}"
    for name in _names("control placement registry.registration backends.cache cli runtime bench testing recipes")
)


def package_of(thing: Any) -> str:
    """A module that is written in C counts as the one that it serves, as `_operator` does."""
    return home_of(thing).partition(".")[0].lstrip("_")


def is_pure_attribute(name: str) -> bool:
    is_special = name.startswith("__") and name.endswith("__")
    return name in _HARMLESS_SPECIAL_ATTRIBUTES if is_special else name not in _IMPURE_ATTRIBUTES


def is_library_constant(thing: Any) -> bool:
    """Whether it is an object that never changes, such as a type's limits."""
    kind = type(thing)
    return kind.__name__ in _CONSTANTS.get(package_of(kind), ()) or (kind is not type and package_of(kind) == "typing")


def _member(module: str, name: str) -> Any:
    outer, _, last = module.rpartition(".")
    space = sys.modules.get(module) or vars(sys.modules.get(outer, builtins)).get(last)
    return vars(space).get(name) if inspect.ismodule(space) else getattr(space, name, None)


def _is_listed(thing: Any, name: str, package: str) -> bool:
    is_public = not name.startswith("_") or name.startswith("_foreach_")  # PyTorch documents these
    for module, names in _MODULES.get(package, {}).items():
        is_named = is_public and name not in names.names if isinstance(names, _AllBut) else name in names
        if is_named and _member(module, name) is thing:
            return True
    return False


def _takes_a_seed(function: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return not _RANDOM_PARAMETERS.isdisjoint(inspect.signature(function).parameters)
    return False


def is_pure(thing: Any) -> bool:
    """PyTorch's operators count, though they are pure only where the tracer sees what they do; see `torch_use.py`."""
    kind, package = type(thing), package_of(thing)
    name = getattr(thing, "__name__", None) if kind is np.ufunc or package in (*_MODULES, "opwright") else None
    if not isinstance(name, str):
        return False
    if kind is np.ufunc:
        return not name.endswith("(vectorized)")  # which calls the user's function
    if kind is type(np.sum):
        return package == "numpy" and name not in _NUMPY_WITH_STATE
    if package == "opwright":
        is_made_later = "<locals>" in (thing.__code__.co_qualname if kind is FunctionType else "")
        return not is_made_later and not home_of(thing).startswith(NOT_OPS)
    if isinstance(thing, type) and issubclass(thing, BaseException | np.generic):
        return package in _MODULES and thing is not np.datetime64  # which can tell the time
    if kind is BuiltinFunctionType and package == "torch":
        return ("rand" not in name or name.endswith("_like")) and _is_listed(thing, name, package)
    if package == "torch" and _member("torch.nn.functional", name.lstrip("_")) is thing:  # as `threshold` is named
        return True
    return _is_listed(thing, name, package) and not (package == "scipy" and _takes_a_seed(thing))
