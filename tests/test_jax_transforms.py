"""Ops under jax.jit, jax.grad, jax.vmap and JAX's loops, against JAX's own functions."""

import gc
import re
import threading
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
import scipy.special
from jax import lax

import opwright as ow
from opwright import recipes
from opwright.ir import loop_gradients
from opwright.runtime import xla_api
from opwright.xla import calls

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(5, 7), (7, 7)])


@pytest.fixture(autouse=True)
def _with_32_bits():
    with jax.enable_x64(False):
        yield


def close(got, want, tolerance=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance * abs(np.asarray(theirs)).max(initial=0))


def targets(function, *arguments):
    """Of the custom calls in the compiled program."""
    return re.findall(r"custom_call @(\w+)", jax.jit(function).lower(*arguments).as_text())


@ow.op
def layer(x, w, scale):
    return ow.logsumexp(ow.tanh(x @ w) * scale, -1)


def jax_layer(x, w, scale):
    return jax.nn.logsumexp(jnp.tanh(x @ w) * scale, -1)


def scanned(f):
    return lambda x, w: lax.scan(lambda total, row: (total * 0.5 + f(row * total, w), None), 1.0, x)[0]


NESTINGS = {
    "jit": jax.jit,
    "grad": lambda f: jax.value_and_grad(f, (0, 1)),
    "jit of grad": lambda f: jax.jit(jax.grad(f, (0, 1))),
    "grad of jit": lambda f: jax.grad(jax.jit(f), 1),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
    "vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(f, 1), (0, None))),
    "grad of vmap": lambda f: jax.grad(lambda x, w: jax.vmap(f, (1, None))(x.T, w).prod(), 1),
    "forward over reverse": lambda f: jax.jit(lambda x, w: jax.hessian(f)(x[0], w)),
    "reverse over reverse": lambda f: jax.jit(jax.grad(lambda x, w: (jax.grad(f)(x, w) ** 2).sum())),
    "reverse over forward": lambda f: jax.jit(jax.grad(lambda x, w: jax.jvp(f, (x, w), (x, w))[1])),
    "grad of scan": lambda f: jax.grad(scanned(f), 1),
    "checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f), (0, 1))),
}


@pytest.mark.parametrize("name", NESTINGS)
@pytest.mark.sampled(3)
def test_transforms_nest(name):
    ours, theirs = (NESTINGS[name](lambda x, w, f=f: f(x, w, 0.3).sum()) for f in (layer, jax_layer))
    with jax.checking_leaks():
        close(ours(jnp.asarray(X), jnp.asarray(W)), theirs(jnp.asarray(X), jnp.asarray(W)))


def test_a_call_in_jit_has_the_bits_of_one_outside_and_no_callback():
    x = jnp.asarray(RANDOM.normal(size=(700, 300)), np.float32)  # for several threads, and scratch from XLA
    f = ow.op(lambda x: (ow.softmax(x, 0), ow.argsort(x, axis=1)))
    for inside, outside in zip(jax.jit(f)(x), f(x), strict=True):
        assert inside.dtype == outside.dtype
        np.testing.assert_array_equal(inside, outside)
    assert targets(f, x) == ["opwright"]


def test_subnormals_survive_although_xla_flushes_them():
    assert np.asarray(jax.jit(ow.exp)(np.float32(-100))) == pytest.approx(np.exp(-100), rel=0.02)


def test_scatters_gathers_and_sorts_have_gradients():
    index = jnp.asarray([3, 0, 3, 1, 1])
    ours = ow.op(lambda x, i: ow.sort(ow.scatter_reduce(x, i, x[i] ** 2), axis=1)[:, 2].sum())
    theirs = jax.grad(lambda x, i: jnp.sort(x.at[i].add(x[i] ** 2), 1)[:, 2].sum())
    close(jax.jit(jax.grad(ours))(X, index), jax.jit(theirs)(X, index))


def recurrent(m, xp, x, w):
    return m.scan(lambda h, row: (xp.tanh(h @ w / 9 + row), h), x[0], x, reverse=True)[1].sum()


def swapping(m, xp, x, w):
    def body(state):
        return state[0] + 1, state[2], xp.tanh(state[1] @ w + state[2])

    return m.while_loop(lambda state: state[0] < x[0, 0], body, (0.0, x, x * 2))[1:]


def branching(m, xp, x, w):
    def body(i, h):
        return m.cond(x[i, 1] > 0, lambda: m.fori_loop(0, i, lambda _, h: xp.tanh(h @ w / 9), h), lambda: h + 1)

    return m.fori_loop(0, len(x), body, x)


@pytest.mark.parametrize("steps", [3, 4])
@pytest.mark.parametrize("program", [swapping, branching])
def test_loops_and_branches_run_without_python(program, steps):
    x, w = (np.random.default_rng(1).normal(size=shape).astype(np.float32) for shape in [(12, 40), (40, 40)])
    x[0, 0] = steps
    ours = ow.op(lambda x, w: program(ow, ow, x, w / 6))
    close(jax.jit(ours)(x, w), jax.jit(lambda x, w: program(lax, jnp, x, w / 6))(x, w), 1e-4)
    assert set(targets(ours, x, w)) == {"opwright"}


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_the_gradient_of_a_loop(has_checkpoints, monkeypatch):
    if has_checkpoints:
        monkeypatch.setattr(loop_gradients, "MOST_SAVED", 0)
    x, w = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(25, 3, 40), (40, 40)])
    ours = jax.jit(jax.grad(ow.op(lambda x, w: recurrent(ow, ow, x, w)), 1))
    close(ours(x, w), jax.jit(jax.grad(lambda x, w: recurrent(lax, jnp, x, w), 1))(x, w))
    assert set(targets(ours, x, w)) == {"opwright"}


def test_the_backward_pass_of_sinkhorn_reads_the_forward_one_s_state():
    points = jnp.asarray(RANDOM.random((600, 3)), np.float32)
    gradient = jax.grad(lambda x: recipes.sinkhorn_step(x, points, points[:, 0], 0.1).sum())
    forward, *_ = [each for each in jax.make_jaxpr(gradient)(points).eqns if each.primitive.name == "opwright"]
    assert [y.aval.size for y in forward.outvars] == [600] * 3

    def plain(x):
        return -0.1 * jax.nn.logsumexp((points[:, 0] - ((x[:, None] - points) ** 2).sum(-1)) / 0.1, 1).sum()

    close(jax.jit(gradient)(points), jax.jit(jax.grad(plain))(points), 1e-4)


def test_a_square_is_no_general_power():
    assert "fused: square" in ow.explain(lambda x: x**2, jnp.asarray(X))


def test_an_unused_result_is_not_computed():
    text = jax.jit(lambda x: ow.op(lambda x: (x.sum(0), x.sum(1)))(x)[1]).lower(X).as_text()
    assert "(tensor<5x7xf32>) -> tensor<5xf32>" in text


def test_reverse_mode_keeps_our_masks_and_rules():
    masked = ow.op(lambda x: ow.where(x > 0, ow.sqrt(x), 0).sum())
    assert jax.jit(jax.grad(masked))(jnp.asarray([0.0, 4.0])).tolist() == [0, 0.25]
    clipped = ow.op(lambda x: x * 1)
    clipped.vjp(lambda primals, result, cotangent: ow.clip(cotangent, -1, 1))
    f = jax.grad(lambda x: (jax.vmap(clipped)(x) * jnp.asarray([0.5, 7.0])).sum())
    assert f(jnp.ones(2)).tolist() == jax.jit(f)(jnp.ones(2)).tolist() == [0.5, 1]
    assert jax.grad(lambda x: x * ow.stop_gradient(x))(3.0) == 3


def test_complex_derivatives_follow_jax_s_convention():
    z = jnp.asarray(X[0] + 1j * X[1])
    ours, theirs = ow.op(lambda z: ow.exp(z) * abs(z)), lambda z: jnp.exp(z) * abs(z)
    close(*[jax.jit(lambda z, f=f: (jax.vjp(f, z)[1](z), jax.jvp(f, (z,), (z,))))(z) for f in (ours, theirs)])


def test_a_linear_op_can_be_transposed():
    ours, theirs = (jax.linear_transpose(lambda x, m=m: m.cumsum(x, 1), X) for m in (ow, jnp))
    close(ours(X), theirs(X))


def test_a_result_that_no_example_changes_is_not_mapped():
    f = ow.op(lambda x, w: (x.sum(), w.sum(), x.argmax()))
    close(jax.vmap(f, (0, None), (0, None, 0))(jnp.asarray(X), W), (X.sum(1), W.sum(), X.argmax(1).astype(np.int32)))


@pytest.mark.parametrize("x64", [False, True])
def test_types_are_jax_s(x64):
    def results(m, half, counts, weak):
        return m.multiply(half, weak), m.add(weak, 1), m.exp(counts), m.argmax(half), m.reshape(weak, (1,))

    with jax.enable_x64(x64):
        arguments = jnp.ones(3, "bfloat16"), jnp.arange(3), 2.0
        ours, theirs = (jax.jit(lambda *xs, m=m: results(m, *xs))(*arguments) for m in (ow, jnp))
    assert list(map(jax.typeof, ours)) == list(map(jax.typeof, theirs))
    close([y.astype("float32") for y in ours], [y.astype("float32") for y in theirs])


def test_a_python_number_keeps_its_precision_and_its_sign():
    f = ow.op(lambda x, a, b: x * ((a - b) * 1e12))
    assert jax.jit(lambda x: f(x, 1 + 1e-12, 1.0))(np.float32(1)) == pytest.approx(1, rel=1e-3)
    both = jax.jit(lambda x: (ow.divide(x, 0.0), ow.divide(x, -0.0)))(np.float32(1))
    assert both == (np.inf, -np.inf)


def test_empty_arrays():
    x = jnp.zeros((0, 3))
    close(jax.jit(jax.value_and_grad(lambda x: ow.sum(ow.exp(x))))(x), (jnp.float32(0), x))
    close(jax.jit(jax.vmap(ow.softmax))(x), x)


def test_an_op_may_close_over_tracers_and_arrays():
    fixed = jnp.asarray(X)

    def loss(make, w):
        return make(lambda x: (w * x + fixed * W[0] - jnp.sin(w)[1] * x).sum())(fixed)

    for w in W[0], W[1]:
        close(*[jax.jit(jax.grad(lambda w, make=make: loss(make, w)))(w) for make in (ow.op, lambda f: f)])
    shifted = ow.op(lambda x: x + jnp.arange(7.0))  # under jit, even this is a tracer
    for scale in 1, 2:
        close(jax.jit(lambda x, scale=scale: shifted(fixed) * x * scale)(1.0), (fixed + np.arange(7)) * scale)


def test_our_own_transforms_work_inside():
    def pulled(x):
        y, pullback = ow.vjp(ow.tanh, x)
        return pullback(y)[0], ow.vmap(ow.grad(ow.logsumexp))(x)

    close(jax.jit(pulled)(X), (np.tanh(X) / np.cosh(X) ** 2, scipy.special.softmax(X, 1)))
    with pytest.raises(TypeError, match=r"cannot differentiate ow\.vjp"):
        jax.grad(lambda x: ow.vjp(ow.tanh, x)[0].sum())(X)


def test_a_bad_index_is_an_error_with_its_position():
    bad, message = jnp.asarray([1, 9]), r"take: indices\[1\] is 9, but axis 0"
    total = ow.op(lambda x, i: ow.take(x, i, 0).sum())
    for f in total, jax.grad(total):  # the second has no forward pass left
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"IndexError: {message}"):
            jax.jit(f)(X, bad).block_until_ready()
    with pytest.raises(IndexError, match=message):
        jax.grad(total)(X, bad)
    assert jax.jit(total)(X, bad // 3) == pytest.approx(X[[0, 3]].sum())


def test_a_bad_index_in_a_loop_is_not_dropped_with_its_unused_check():
    f = ow.op(lambda x, w, i: ow.scan(lambda h, i: (ow.tanh(h @ w) + x[i], None), x, i)[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"is 70.*in step 19"):
        jax.jit(f)(np.ones((40, 40), np.float32), np.eye(40, dtype=np.float32), jnp.arange(20) // 19 * 70).tolist()


def test_a_host_s_routine_is_called_back():
    a = W @ W.T + 7 * np.eye(7, dtype=np.float32)
    ours = ow.op(lambda a, b: np.linalg.solve(a, b).sum())
    theirs = jax.grad(lambda a, b: jnp.linalg.solve(a, b).sum())
    close(*[jax.jit(jax.vmap(f, (None, 0)))(a, X) for f in (jax.grad(ours), theirs)])


def test_an_external_function_runs_once_for_each_call():
    seen = []

    @ow.external(result=lambda x: (x.shape, x.dtype))
    def noisy(x):
        seen.append(x)
        return np.asarray(x) + len(seen)

    noisy.vjp(lambda primals, result, cotangent: cotangent * result)
    f = jax.jit(jax.value_and_grad(lambda x: noisy(x).sum()))
    for count in 1, 2:
        close(f(X[0]), ((X[0] + count).sum(), X[0] + count))
    jax.jit(lambda x: (noisy(x), x)[1])(X[0])
    jax.effects_barrier()
    assert len(seen) == 3


def test_refusals_say_what_to_do():
    with pytest.raises(TypeError, match="shape depends on the data"):
        jax.jit(ow.nonzero)(X)
    with pytest.raises(TypeError, match=r"jax\.export cannot store an op"):
        jax.export.export(jax.jit(ow.exp))(X)
    with pytest.raises(TypeError, match="symbolic size"):
        jax.eval_shape(ow.exp, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))
    with pytest.raises(TypeError, match="runs only on the CPU"):
        jax.jit(ow.exp).trace(X).lower(lowering_platforms=("tpu",))


def test_threads_may_share_an_executable():
    x = RANDOM.normal(size=(700, 300)).astype(np.float32)
    f, found = jax.jit(lambda x: (ow.softmax(x, 0), ow.softmax(x + 1, 0))), {}

    def work(k):
        found[k] = [jax.block_until_ready(f(x * k)) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for k in range(4):
        for first, _ in found[k]:
            np.testing.assert_array_equal(first, ow.softmax(x * k, 0))


def test_a_plan_lives_as_long_as_its_executable():
    def sweep():
        ow.empty_cache()
        jax.clear_caches()
        gc.collect()
        calls._handler().sweep()

    lowered = jax.jit(lambda x: ow.op(lambda x: x * 3 + 11)(x)).lower(X)
    work = weakref.ref(calls._handler().named[re.findall(r'plan = "(.*?)"', lowered.as_text())[0]])
    sweep()
    executable = lowered.compile().runtime_executable()  # only XLA's own part
    del lowered
    sweep()
    ((result,),) = executable.execute_sharded([jnp.asarray(X)]).disassemble_into_single_device_arrays()
    close(result, X * 3 + 11)
    del executable
    sweep()
    assert work() is None


def test_a_call_that_is_not_ours_is_an_error():
    (name,) = re.findall(r'plan = "(.*?)"', (lowered := jax.jit(ow.exp).lower(X)).as_text())
    for x, plan, message in (X, "exp 0123", "does not have the plan"), (W, name, "other buffers"), (X, 1, "attribute"):
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            jax.ffi.ffi_call(calls.TARGET, x)(x, plan=plan).block_until_ready()
    close(lowered.compile()(X), np.exp(X))


def cached_and_sharded(folder, scale):
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    x, f = np.arange(4, dtype=np.float32), ow.op(lambda x, y: x * y * scale)
    for function in f, ow.multiply:
        events.clear()
        print(jax.jit(function)(x, x).tolist(), any("cache_hits" in event for event in events))
    rows, whole = jax.P("rows"), jax.P()
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))):
        mapped = jax.shard_map(ow.multiply, in_specs=(rows, whole), out_specs=rows)
        print(jax.jit(jax.grad(lambda x, y: mapped(x, y).sum(), 1))(x, x[:2]).tolist())


def test_jax_s_persistent_cache_finds_only_the_same_plan(tmp_path):
    first, second = (processes.run(cached_and_sharded, str(tmp_path), scale).splitlines() for scale in (2, 3))
    assert first == ["[0.0, 2.0, 8.0, 18.0] False", "[0.0, 1.0, 4.0, 9.0] False", "[2.0, 4.0]"]
    assert second == ["[0.0, 3.0, 12.0, 27.0] False", "[0.0, 1.0, 4.0, 9.0] True", "[2.0, 4.0]"]


def test_the_structures_are_those_of_the_installed_header():
    header = re.sub(r"//.*", "", Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text())
    calls.require_version(header)
    bodies = {name.replace("_", ""): body for name, body in re.findall(r"struct XLA_FFI_(\w+) \{(.*?)\}", header, re.S)}
    kinds = [kind for kind in vars(xla_api).values() if hasattr(kind, "_fields_") and kind is not xla_api.Extensible]
    assert len(kinds) > 10
    for kind in kinds:
        names = re.findall(r"(\w+)(?:\)\(void\* object)?\)?;", bodies[kind.__name__])
        ours = [name for base in kind.__mro__[::-1] for name, _ in vars(base).get("_fields_", ())]
        assert ours == names[: len(ours)]
    for name, value in ("AttrType_STRING", xla_api.STRING_ATTRIBUTE), ("ExecutionStage_EXECUTE", xla_api.Stage.EXECUTE):
        assert f"XLA_FFI_{name} = {value}," in header
    for major, minor in (1, 3), (0, 2):
        with pytest.raises(RuntimeError, match=f"version {major}.{minor} of XLA"):
            calls.require_version(f"#define XLA_FFI_API_MAJOR {major}\n#define XLA_FFI_API_MINOR {minor}")
