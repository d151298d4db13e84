"""Values, gradients, random numbers and effects stay those of the function that was given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import io_callback

import jaxaccel as ja
from jaxaccel.memory import program, replay
from jaxaccel.memory.segment import Segment
from tests.memory.networks import assert_close, filled, floats, leanest, smallest_budget


@jax.custom_vjp
def halved_gradient(x):
    return jnp.sin(x)


halved_gradient.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda cos, g: (cos * g / 2,))


@jax.custom_jvp
def mixing_rule(x):
    """Its value is elementwise, and its derivative mixes the examples."""
    return jnp.tanh(x)


mixing_rule.defjvp(lambda primals, tangents: (jnp.tanh(*primals), jnp.roll(*tangents, 1, 0)))


@jax.custom_jvp
def by_position(x):
    return x * jnp.arange(len(x))[:, None, None] / len(x)


by_position.defjvp(lambda primals, tangents: (by_position(*primals), by_position(*tangents)))


@jax.custom_jvp
def by_period(x):
    """Its factors start as a broadcast, and yet differ between neighbouring examples."""
    return x * jnp.broadcast_to(jnp.array([1.0, -0.5]), (len(x) // 2, 2)).reshape(-1)[:, None, None]


by_period.defjvp(lambda primals, tangents: (by_period(*primals), by_period(*tangents)))

STEPS = {
    "mlp": lambda x, w: x + jax.nn.relu(jnp.tile(x, (1, 1, 4)) @ jnp.tile(w, (4, 8))) @ jnp.tile(w, (8, 1)) / 32,
    "attention": lambda x, w: jax.nn.softmax(x @ w @ x.mT, where=jnp.tri(x.shape[1], dtype=bool)[None]) @ x,
    "rows": lambda x, w: jax.nn.silu(x.reshape(-1, len(w)) @ w).reshape(x.shape),
    "batch statistics": lambda x, w: jax.nn.standardize(x @ w, 0),
    "shifted examples": lambda x, w: jnp.concatenate([x[1:], x[:1]]) @ w + x[::-1],
    "dropout": lambda x, w: jnp.where(jax.random.bernoulli(jax.random.key(1), 0.5, x.shape), x @ w, 0),
    "custom_vjp": lambda x, w: halved_gradient(x @ w),
    "mixing rule": lambda x, w: mixing_rule(x @ w),
    "by position": lambda x, w: by_position(x @ w),
    "by period": lambda x, w: by_period(x @ w),
    "stop_gradient": lambda x, w: x @ w * lax.stop_gradient(jnp.cos(x)),
    "jit": jax.jit(lambda x, w: jnp.tanh(x @ w)),
    "checkpoint": jax.checkpoint(lambda x, w: jnp.sin(x @ w)),
    "cond": lambda x, w: lax.cond(w[0, 0] > 0, lambda: jnp.tanh(x @ w), lambda: jnp.sin(x)),
    "while": lambda x, w: x @ w / lax.while_loop(lambda n: n < 2, lambda n: n + 1, lax.stop_gradient(x**2).mean()),
    "scan": lambda x, w: lax.scan(lambda h, scale: (jnp.tanh(h @ w) * scale, h), x, w[0, :5])[1].sum(0),
}


def loss_of(names):
    def loss(weights, x):
        for name, w in zip(names, weights, strict=True):
            x = STEPS[name](x, w)
        return jnp.mean(jnp.sin(x)), x[0, 0]

    return loss


def assert_same_gradients(fitted, loss, *args):
    both = jax.jit(lambda *args: [jax.value_and_grad(f, has_aux=True)(*args) for f in (fitted, loss)])
    assert_close(*both(*args))


@pytest.mark.slow
@settings(max_examples=4)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=2, max_size=3), st.sampled_from([1, 1.3]))
def test_random_programs_keep_their_values_and_gradients(names, slack):
    loss = loss_of(names)
    args = filled(([floats(8, 8)] * len(names), floats(4, 32, 8)))
    budget = slack * smallest_budget(loss, *args, verify=False)
    assert_same_gradients(ja.fit_memory(loss, *args, max_bytes=budget, verify=False), loss, *args)


@pytest.mark.parametrize(
    "names",
    [
        ["attention", "rows", "dropout"],
        ["mlp", "mixing rule"],
        pytest.param(["mlp", "by position"], marks=pytest.mark.slow),
        pytest.param(["mlp", "shifted examples"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_slices_of_the_batch_give_the_gradients_of_the_whole(names):
    loss = loss_of(names)
    args = filled(([floats(8, 8)] * len(names), floats(4, 32, 8)))
    fitted = leanest(loss, *args)
    assert "slices" in str(fitted)
    assert_same_gradients(fitted, loss, *args)


def in_slices(loss, count, weights, x):
    """Returns the loss as one checkpoint on slices of the batch, whatever a plan would choose."""
    flat = program.flatten(jax.make_jaxpr(loss)(weights, x))
    flat.inputs[0].path = "weights"
    program.mark_active(flat, flat.inputs[:1], flat.outputs)
    plan = [Segment(len(flat.operations), 0, 0, saved=(), slices=count)]
    return lambda *args: replay.run(flat, plan, args)[0]


def test_a_periodic_factor_in_a_custom_rule_is_not_taken_for_a_uniform_one():
    def loss(w, x):
        return jnp.sin(by_period(x @ w)).sum()

    args = filled((floats(8, 8), floats(4, 2, 8)))
    assert_close(*(jax.jit(jax.value_and_grad(f))(*args) for f in (in_slices(loss, 4, *args), loss)))


def test_slices_sum_bfloat16_gradients_in_float32_without_a_copy_of_the_weights_for_each():
    def loss(w, x):
        return (x @ w).astype(jnp.float32).sum()

    w = jnp.ones((64, 64), jnp.bfloat16)
    x = jnp.ones((16, 64), jnp.bfloat16).at[8].set(256)  # in bfloat16, 256 + 1 is 256
    x = x.at[0].set(2)
    gradient = jax.jit(jax.grad(in_slices(loss, 16, w, x))).lower(w, x).compile()
    np.testing.assert_array_equal(gradient(w, x), 256 + 2 + 14)
    assert ja.trace_tape(in_slices(loss, 16, w, x), w, x).residual_bytes <= w.nbytes + x.nbytes


def test_a_branch_that_gains_a_print_gets_a_new_plan():
    seen = []

    def loss(w, x, prints):
        def branch(x):
            if prints:
                jax.debug.callback(seen.append, x)
            return jnp.sin(x)

        for _ in range(3):
            x = jnp.tanh(lax.cond(w[0, 0] > -9, branch, jnp.cos, jax.nn.gelu(x @ w)) @ w)
        return x.sum()

    args = filled((floats(8, 8), floats(16, 8)))
    budget = smallest_budget(loss, *args, True, verify=False)
    fitted = ja.fit_memory(loss, *args, False, max_bytes=budget, verify=False)
    jax.jit(jax.value_and_grad(lambda *args: fitted(*args, True)))(*args)
    jax.effects_barrier()
    assert len(seen) == 3


@pytest.mark.parametrize("scanned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_effects_happen_once(scanned):
    seen = []
    total = jax.new_ref(0.0)

    def noise(_):
        seen.append("noise")
        return np.float32(seen.count("noise"))

    def layer(x, w):
        x = jax.nn.gelu(x @ w)
        jax.debug.callback(lambda _: seen.append("print"), x, ordered=True)
        x = jax.nn.gelu(x @ w) * io_callback(noise, floats(), lax.stop_gradient(x), ordered=True)
        total[...] += 1
        return jax.nn.gelu(x @ w), None

    def loss(weights, x):
        if scanned:
            return lax.scan(layer, x, weights)[0].sum()
        return layer(layer(x, weights[0])[0], weights[1])[0].sum()

    args = filled((floats(2, 8, 8), floats(64, 8)))
    fitted = leanest(loss, *args)
    assert fitted.report.recomputed_flops
    runs = []
    for function in (loss, fitted):
        seen.clear()
        runs.append(jax.block_until_ready(jax.jit(jax.grad(function))(*args)))
        jax.effects_barrier()
        assert sorted(seen) == ["noise", "noise", "print", "print"]
    assert total[...] == 4
    assert_close(*runs)


@pytest.mark.parametrize(
    ("primitive", "draw"),
    [
        ("rng_bit_generator", lambda x: lax.rng_bit_generator(jnp.ones(4, jnp.uint32), x.shape)[1] % 2),
        ("random_bits", lambda x: jax.random.bernoulli(jax.random.key(0, impl="rbg"), 0.5, x.shape)),
        ("pure_callback", lambda x: jax.pure_callback(np.random.rand, floats(*x.shape), *x.shape)),
    ],
)
def test_draws_that_may_differ_are_not_repeated(primitive, draw):
    def loss(weights, x):
        return lax.scan(lambda x, w: (jax.nn.gelu(jax.nn.gelu(x @ w) * draw(x)), None), x, weights)[0].sum()

    shapes = floats(16, 8, 8), floats(64, 8)
    fitted = leanest(loss, *shapes)
    assert fitted.report.recomputed_flops
    entries = ja.trace_tape(fitted, *shapes).entries
    assert [x.phase for x in entries if x.primitive == primitive] == ["forward"]


def test_keyword_and_static_arguments_and_other_transformations():
    def loss(weights, x, steps, *, scale, activation):
        for _ in range(steps):
            x = getattr(jax.nn, activation)(x @ weights)
        return scale * x.sum()

    weights, x = filled((floats(8, 8), floats(16, 8)))
    options = {"scale": 2.0, "activation": "silu"}
    fitted = leanest(loss, weights, x, 3, kwargs=options, static_argnums=2, argnums=(0, 1))
    assert fitted.report.recomputed_flops

    @jax.jit(static_argnums=0)
    def derivatives(function):
        gradient = jax.grad(lambda w, x: function(w, x, 3, scale=3.0, activation="silu"), (0, 1))
        return jax.vmap(gradient, (None, 0))(weights, jnp.stack([x, -x])), jax.jvp(gradient, (weights, x), (weights, x))

    assert_close(derivatives(fitted), derivatives(loss))


@pytest.mark.slow
def test_checkpoints_go_inside_a_shard_map():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def loss(weights, x):
        for w in weights:
            x = jax.nn.gelu(x @ w) - lax.pmean(x.mean(), "data")
        return lax.psum(x.sum(), "data"), lax.pmax(lax.stop_gradient(x).max(), "data")

    args = filled(([floats(8, 8)] * 3, floats(256, 8)))
    fitted = leanest(loss, *args)
    assert "\n  0" in str(fitted)
    assert_same_gradients(fitted, loss, *args)
