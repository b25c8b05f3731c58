"""The two primitives that stand for an op in JAX's programs, and their rules.

One is a call of a `Program`. The other is its tangent, which stays unexpanded for as long as it may be transposed: the
transpose is then our own reverse mode, with its masks, its checkpoints and the user's vjp rules.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core  # for the axes of shard_map, which have no public rule
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from opwright.compiler.packing import row_major
from opwright.dispatch.call import BoundCall, is_bare
from opwright.dispatch.entry import Entry
from opwright.interop.jax_types import is_marked_weak, origin
from opwright.ir.graph import Apply, Graph
from opwright.ir.kinds import Compact, Input
from opwright.xla.programs import Linearisation, Program
from opwright.xla.staging import merged

_call, _tangent = Primitive("opwright"), Primitive("opwright_tangent")
_call.multiple_results = _tangent.multiple_results = True


@dataclass(eq=False, repr=False)
class _Call:
    """Python's numbers are no operands of a primitive, or JAX would round them to 32 bits."""

    program: Program
    numbers: dict[int, Any]

    def __repr__(self) -> str:
        return self.program.op

    @property
    def positions(self) -> list[int]:
        """Of the primitive's operands among the program's."""
        return [k for k in range(len(self.program.buffers)) if k not in self.numbers]

    def bind(self, arrays: Sequence[Any]) -> Sequence[Any]:
        results: Sequence[Any] = _call.bind(*core.auto_insert_reshard(*arrays), call=self)
        return results

    def run(self, entry: Entry, arrays: Sequence[Any], static: tuple[Any, ...] = ()) -> list[Any]:
        """An entry of the program, or of something derived from it, which may take more arrays."""
        with jax.enable_x64(self.program.promotion.x64):
            operands = merged([x if x is None else _as_array(x) for x in arrays], self.numbers)
            return list(entry.call(static, None, False, *operands))


def _as_array(thing: Any) -> Any:
    """JAX hands a rule its literals as numbers and as NumPy's arrays."""
    return thing if isinstance(thing, jax.Array) else jnp.asarray(thing)


@dataclass(eq=False, repr=False)
class _Tangent:
    """Its operands are the call's, the residuals, and from `first` on the tangents."""

    call: _Call
    linearisation: Linearisation
    first: int

    def __repr__(self) -> str:
        return repr(self.call)

    def __call__(self, *arrays: Any) -> list[Any]:
        return self.call.run(self.linearisation.push, arrays)


class PrimitivePlan:
    """The plan of a call that has a tracer among its operands. It keeps none of them."""

    def __init__(self, call: BoundCall, graph: Graph, entry_for: Callable[..., Entry]) -> None:
        if any(isinstance(output.node, Compact) for output in graph.outputs):
            raise TypeError(
                f"{call.op}: the result's shape depends on the data, which jax.jit, jax.grad and jax.vmap do not "
                "allow; call it outside them, or use ow.where"
            )
        numbers = frozenset(k for k, operand in enumerate(call.operands) if is_bare(operand))
        buffers, has_rules = list(map(row_major, call.inputs)), not isinstance(call.result, Apply)
        nodes = call.input_nodes, call.output_nodes, list(call.checks)
        self._graph, self._program = graph, Program(call.op, call.host, entry_for, buffers, numbers, *nodes, has_rules)

    def explain(self, code: bool) -> str:
        return "backend: one primitive in JAX's program"

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        given, program = [*operands, *self._graph.captured], self._program
        call = _Call(program, {k: given[k] for k in program.numbers})
        return self._graph.assembled(self._graph.form, call.bind([given[k] for k in call.positions]), operands)


@functools.cache
def _effects() -> Any:
    """Those of the callback that a call of `ow.external` is lowered to."""
    return jax.make_jaxpr(buffer_callback(lambda *_: None, (), has_side_effect=True))().effects


def _result_types(call: _Call, types: Sequence[Any]) -> list[Any]:
    given, found = dict(zip(call.positions, types, strict=False)), []
    varying = core.ManualAxisType(varying=core.standard_vma_rule(call.program.op, *types))
    whole = core.get_cur_mesh_sharding()
    for y in call.program.outputs:
        source = origin(y)
        like = given.get(source.position) if isinstance(source, Input) else None
        dtype, is_weak = call.program.promotion.stored(y.dtype), like.weak_type if like else is_marked_weak(source)
        found.append(core.ShapedArray(y.shape, dtype.numpy, is_weak, sharding=whole, manual_axis_type=varying))
    return found


def _call_types(*types: Any, call: _Call) -> tuple[list[Any], Any]:
    return _result_types(call, types), _effects() if call.program.has_effects else core.no_effects


def _tangent_types(*types: Any, of: _Tangent) -> list[Any]:
    results = _result_types(of.call, types)
    return [results[k].to_tangent_aval() for k in of.linearisation.active]


def _zero(like: Any) -> Any:
    return ad.Zero(jax.typeof(like).to_tangent_aval())


def _is_moving(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero and jax.typeof(tangent).dtype != jax.dtypes.float0


def _call_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> tuple[Sequence[Any], list[Any]]:
    program = call.program
    if not program.has_rules:
        raise TypeError(f"{program.op}: JAX cannot differentiate ow.vjp; call the op itself, or use ow.grad")
    moving = {k: t for k, t in zip(call.positions, tangents, strict=True) if _is_moving(t)}
    linearisation = program.linearised(tuple(moving))
    if program.has_effects and linearisation.active:
        first, second = (replace(call, program=part) for part in program.split)
        records = first.bind(primals)
        return _call_jvp([*primals, *records], [*tangents, *map(_zero, records)], call=second)
    results, count = replace(call, program=linearisation.forward).bind(primals), len(program.outputs)
    found: dict[int, Any] = {}
    if linearisation.active:
        known = [*primals, *results[count:]]
        operands = core.auto_insert_reshard(*known, *moving.values())
        made = _tangent.bind(*operands, of=_Tangent(call, linearisation, len(known)))
        found.update(zip(linearisation.active, made, strict=True))
    return results[:count], [found[k] if k in found else _zero(y) for k, y in enumerate(results[:count])]


def _with_others(function: Callable[..., Any], args: Sequence[Any], chosen: Sequence[int]) -> Callable[..., Any]:
    """The function of the chosen arguments alone."""
    others = {k: x for k, x in enumerate(args) if k not in chosen}
    return lambda *given: list(function(*merged(given, others)))


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, of: _Tangent) -> Any:
    moving = [k for k, tangent in enumerate(tangents) if _is_moving(tangent)]
    return jax.jvp(_with_others(of, primals, moving), [primals[k] for k in moving], [tangents[k] for k in moving])


def _transposed(function: Callable[..., Any], cotangents: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """JAX vouches that the function is linear in the undefined arguments, so its derivative at 0 will do."""
    linear = [k for k, x in enumerate(args) if ad.is_undefined_primal(x)]
    _, pullback = jax.vjp(_with_others(function, args, linear), *[ad.zeros_like_aval(args[k].aval) for k in linear])
    found = dict(zip(linear, pullback(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return list(map(found.get, range(len(args))))


def _call_transpose(cotangents: Sequence[Any], *args: Any, call: _Call) -> list[Any]:
    return _transposed(lambda *arrays: call.bind(arrays), cotangents, args)


def _tangent_transpose(cotangents: Sequence[Any], *args: Any, of: _Tangent) -> list[Any]:
    known, wanted = args[: of.first], tuple(map(ad.is_undefined_primal, args[of.first :]))
    if any(map(ad.is_undefined_primal, known)):
        return _transposed(of, cotangents, args)
    seeds = [None if type(ct) is ad.Zero else ct for ct in cotangents]
    if all(seed is None for seed in seeds):
        return [None] * len(args)
    found = iter(of.call.run(of.linearisation.pull, [*known, *seeds], (wanted,)))
    return [*[None] * of.first, *[next(found) if is_wanted else None for is_wanted in wanted]]


def _call_batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: _Call) -> tuple[list[Any], list[Any]]:
    entry, varies = call.program.batched(tuple(merged(axes, dict.fromkeys(call.numbers))))
    return call.run(entry, arrays), [0 if does_vary else None for does_vary in varies]


def _tangent_batch(arrays: Sequence[Any], axes: Sequence[int | None], *, of: _Tangent) -> tuple[list[Any], list[Any]]:
    results = jax.vmap(of, tuple(axes))(*arrays)
    return results, [0] * len(results)


def _call_pruned(used: Sequence[bool], equation: Any) -> tuple[list[bool], Any]:
    """What only unused results need is not computed."""
    call = equation.params["call"]
    if not (any(used) or equation.effects):
        return [False] * len(equation.invars), None
    if not all(used):
        results = [result for result, is_used in zip(equation.outvars, used, strict=True) if is_used]
        pruned = replace(call, program=call.program.pruned(tuple(used)))
        equation = equation.replace(outvars=results, params={"call": pruned})
    return [True] * len(equation.invars), equation


def _call_lowered(context: Any, *operands: Any, call: _Call) -> Any:
    program, module = call.program, context.module_context
    if module.lowering_parameters.for_export:
        raise TypeError(
            f"{program.op}: jax.export cannot store an op, whose machine code belongs to this process; "
            "export the undecorated function, or use JAX's persistent cache to save the compile"
        )
    if set(context.platforms or module.platforms) != {"cpu"}:
        raise TypeError(f"{program.op}: under jax.jit an op runs only on the CPU; put the arrays on a CPU device")
    with jax.enable_x64(program.promotion.x64):
        run = contextvars.Context().run(lambda: program.staged)  # apart from any trace of ours that has called JAX
    module.add_keepalive(run)  # until XLA has compiled the program, and holds the plans itself
    types = [core.ShapedArray(each.shape, each.dtype) for each in context.avals_in]
    inner = context.replace(avals_in=types)
    results = mlir.lower_fun(lambda *arrays: run(arrays, call.numbers))(inner, *operands)
    context.set_tokens_out(inner.tokens_out)
    return results


def _tangent_lowered(context: Any, *operands: Any, of: _Tangent) -> Any:
    return mlir.lower_fun(of)(context, *operands)


_call.def_impl(lambda *arrays, call: call.run(call.program.entry, arrays))
_call.def_effectful_abstract_eval(_call_types)
ad.primitive_jvps[_call], ad.primitive_transposes[_call] = _call_jvp, _call_transpose
batching.primitive_batchers[_call], pe.dce_rules[_call] = _call_batch, _call_pruned
mlir.register_lowering(_call, _call_lowered)

_tangent.def_impl(lambda *arrays, of: of(*arrays))
_tangent.def_abstract_eval(_tangent_types)
ad.primitive_jvps[_tangent], ad.primitive_transposes[_tangent] = _tangent_jvp, _tangent_transpose
batching.primitive_batchers[_tangent] = _tangent_batch
mlir.register_lowering(_tangent, _tangent_lowered)
