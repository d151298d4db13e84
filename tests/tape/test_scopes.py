import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxaccel as ja
from tests.models import LinenTransformer, NnxTransformer
from tests.tape.networks import Block, Transformer, floats, ints, mean_square

TOKENS = 16
WIDTH = 32


def by_scope(tape, phase, **options):
    return {scope: totals.flops for scope, totals in tape.statistics(phase=phase, kind="matmul", **options).items()}


def expected_flops():
    square = 2 * TOKENS * WIDTH * WIDTH
    block = {f"attention/{name}": square for name in ("query", "key", "value", "out")}
    block |= {"attention": 4 * TOKENS * 8 * WIDTH, "up": 4 * square, "down": 4 * square}
    return {f"blocks/{i}/{k}": v for i in range(3) for k, v in block.items()} | {"head": 2 * TOKENS * WIDTH * 100}


def nnx_tapes():
    model = nnx.eval_shape(Transformer)
    tx = optax.adam(1e-3)
    graphdef, state = nnx.split(model)
    yield ja.trace_tape(mean_square, model, ints(2, 8))
    yield ja.trace_tape(jax.jit(lambda state, ids: mean_square(nnx.merge(graphdef, state), ids)), state, ints(2, 8))

    def step(model, optimizer, ids):
        loss, grads = nnx.value_and_grad(mean_square)(model, ids)
        optimizer.update(model, grads)
        return loss

    optimizer = nnx.eval_shape(lambda: nnx.Optimizer(Transformer(), tx, wrt=nnx.Param))
    yield ja.trace_tape(nnx.jit(step), model, optimizer, ints(2, 8), backward=False)


def test_an_nnx_model_gives_one_row_for_each_layer_in_both_phases():
    for tape in nnx_tapes():
        assert by_scope(tape, "forward") == expected_flops()
        assert by_scope(tape, "backward") == {scope: 2 * flops for scope, flops in expected_flops().items()}
        for phase in ("forward", "backward"):
            everything = tape.statistics(phase=phase)
            assert len({everything[f"blocks/{i}/norm"].flops for i in range(3)}) == 1
        assert {e.scope for e in tape if e.primitive == "tanh"} == {f"blocks/{i}" for i in range(3)}
    assert tape.flops("other") > 0 and tape.flops("other", "matmul") == 0 and tape.residual_bytes > 0


def test_recomputed_layers_keep_their_rows():
    tape = ja.trace_tape(mean_square, nnx.eval_shape(lambda: Transformer(remat=True)), ints(2, 8))
    times = {scope: 2 if scope.endswith(("head", "down")) else 3 for scope in expected_flops()}
    assert by_scope(tape, "forward") == expected_flops()
    assert [e.scope for e in tape if e.primitive == "tanh"] == [f"blocks/{i}" for i in (0, 1, 2, 2, 1, 0)]
    assert by_scope(tape, "backward") == {scope: times[scope] * flops for scope, flops in expected_flops().items()}


def test_scanned_layers_share_a_row():
    tape = ja.trace_tape(mean_square, nnx.eval_shape(lambda: NnxTransformer(nnx.Rngs(0))), ints(1, 8))
    once = 3 * 2 * 8 * 128 * 256
    assert by_scope(tape, "forward")["layers/up"] == once and by_scope(tape, "backward")["layers/up"] == 3 * once


@pytest.mark.parametrize("chained", [True, False])
def test_one_line_in_a_loop_gives_a_row_for_each_weight(chained):
    def fn(ws, x):
        for w in ws:
            y = x @ w
            x = y if chained else x
            yield y

    sizes = [(4, 8), (8, 16), (16, 32)] if chained else [(4, 8), (4, 16), (4, 32)]
    tape = ja.trace_tape(lambda ws, x: list(fn(ws, x)), [floats(*s) for s in sizes], floats(1, 4))
    assert by_scope(tape, "forward") == {str(i): 2 * a * b for i, (a, b) in enumerate(sizes)}
    assert by_scope(tape, "backward") == {
        str(i): 2 * a * b * (1 + (chained and i > 0)) for i, (a, b) in enumerate(sizes)
    }


@pytest.mark.parametrize("scan_axis", [None, 0])
def test_linen_modules_name_the_same_scopes_in_both_phases(scan_axis):
    model = LinenTransformer(width=32, scan_axis=scan_axis)
    with jax.numpy_rank_promotion("allow"):
        tape = ja.trace_tape(model.apply, jax.eval_shape(model.init, jax.random.key(0), ints(1, 8)), ints(1, 8))
    scopes = by_scope(tape, "forward").keys()
    assert scopes == by_scope(tape, "backward").keys() and not any("->" in scope for scope in scopes)
    assert any(scope.endswith("Block_0/Dense_1") for scope in scopes)


def test_equinox_layers_have_a_row_each():
    tape = ja.trace_tape(
        lambda model, x: jax.vmap(model)(x), eqx.nn.MLP(8, 4, 16, 2, key=jax.random.key(0)), floats(1, 8)
    )
    assert by_scope(tape, "forward") == {"layers/0": 256, "layers/1": 512, "layers/2": 128}


@pytest.mark.parametrize("argnums", [1, (0, 1)])
def test_a_learnt_first_state_does_not_take_the_work_of_its_loop(argnums):
    def fn(p, xs):
        return jax.lax.scan(lambda h, x: (p["cell"]["w"] @ h + x, None), p["first"], xs)[0]

    tape = ja.trace_tape(fn, {"cell": {"w": floats(4, 4)}, "first": floats(4, 2)}, floats(3, 4, 2), argnums=argnums)
    assert by_scope(tape, "forward") == {"cell": 3 * 64}


def test_a_custom_rule_belongs_to_the_layer_whose_weight_it_uses():
    dot = jax.custom_vjp(lambda x, w: x @ w)
    dot.defvjp(lambda x, w: (x @ w, (x, w)), lambda kept, g: (kept[0].T @ g, g @ kept[1].T)[::-1])
    params = {"a": floats(4, 8), "b": floats(8, 16)}
    tape = ja.trace_tape(lambda p, x: dot(dot(x, p["a"]), p["b"]), params, floats(1, 4), argnums=(0, 1))
    assert by_scope(tape, "backward") == {"b": 512, "a": 128}


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return first + next(i for i, line in enumerate(lines) if text in line)


def test_source_lines_are_the_users_in_both_phases():
    tape = ja.trace_tape(mean_square, nnx.eval_shape(Transformer), ints(2, 8))
    sources = {entry.source for entry in tape if entry.scope == "blocks/1/up" and entry.kind == "matmul"}
    assert sources == {(inspect.getfile(Block), line_of(Block, "self.down(nnx.gelu"))}
    assert {"blocks/0/attention", "blocks/0"} <= {r.scope for r in tape.residuals if r.source and not r.is_argument}


def test_a_function_that_jax_traces_once_has_the_line_of_each_call():
    def fn(x):
        x = jax.nn.softplus(x)
        return jax.nn.softplus(x)

    lines = {entry.source.line for entry in ja.trace_tape(fn, floats(3)) if entry.primitive == "log1p"}
    assert lines == {line_of(fn, "x = "), line_of(fn, "return")}


def test_a_named_scope_comes_first():
    def fn(p, x):
        with jax.named_scope("mine"):
            return jax.checkpoint(lambda: jnp.sin(x @ p["w"]))()

    assert set(ja.trace_tape(fn, {"w": floats(4, 4)}, floats(4)).statistics()) == {"mine"}


def test_a_layer_named_as_haiku_does_has_one_row():
    def loss(params, x):
        with jax.named_scope("mlp"), jax.named_scope("linear_0"):
            return jnp.sum(x @ params["mlp/~/linear_0"]["w"])

    tape = ja.trace_tape(loss, {"mlp/~/linear_0": {"w": floats(8, 4)}}, floats(2, 8))
    assert list(tape.statistics()) == ["mlp/linear_0"]
