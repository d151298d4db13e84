"""`profile` as a user calls it. No test here depends on how long anything takes."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax

import jaxaccel as ja
from jaxaccel.profiling import runs
from jaxaccel.profiling.timings import Timing
from tests.tape.networks import floats, mean_square
from tests.training.setups import mesh_of

pytestmark = pytest.mark.filterwarnings("error")

profile = functools.partial(ja.profile, runs=1, peak=(1e9, 1e9))
PARAMS = {"up": np.ones((16, 64), np.float32), "down": np.ones((64, 8), np.float32)}
X = np.ones((32, 16), np.float32)


def mlp(p, x):
    return jnp.tanh(x @ p["up"]) @ p["down"]


def timed(found, **options):
    return {name for name, timing in found.statistics(**options).items() if timing.seconds}


@pytest.fixture
def with_seconds(monkeypatch):
    """Profiles with a stand-in for the clock: each product takes 1 ms for each column, in a call of 100 ms."""

    def measure(self, _):
        *_, entry = self.program.computations.values()
        bodies = [x for x in entry if any(part.opcode == "dot" for part in self.program.fused_instructions(x))]
        return runs.Measurement({x.name: x.shape[-1] * 1e-3 for x in bodies} | {"stranger": 0.003}, 0.1, 0.099, 1)

    monkeypatch.setattr(runs.Runner, "measure", measure)
    return lambda params: profile(lambda p, x: functools.reduce(jnp.matmul, [p[k] for k in params], x), params, X[:2])


def test_rows_hold_the_measured_seconds_beside_the_counts_of_the_tape(with_seconds):
    found = with_seconds(PARAMS)
    rows = found.statistics()
    assert [(name, round(x.seconds, 9)) for name, x in rows.items()] == [
        ("up", 0.064),
        ("down", 0.008),
        ("(not placed)", 0.003),
    ]
    assert (found.unplaced_seconds, found.idle_seconds) == pytest.approx((0.003, 0.025))
    moved = 4 * (2 * 16 + 16 * 64 + 2 * 64)
    assert (rows["up"].flops, rows["up"].bytes) == (2 * 2 * 16 * 64, moved)
    assert rows["up"].roofline == pytest.approx(moved / 1e9 / 0.064)
    assert rows["(not placed)"].roofline is None
    assert [row[:3] for row in found.table("kind").rows] == [
        ["matmul", "72.0 ms", "72.0%"],
        ["(not placed)", "3.0 ms", "3.0%"],
        ["(between operations)", "25.0 ms", "25.0%"],
        ["total", "100.0 ms", "100.0%"],
    ]
    assert repr(found).startswith("100.0 ms for a call, 72.0% of it placed")


def test_diff_gives_the_change_of_each_row(with_seconds):
    difference = with_seconds(PARAMS).diff(with_seconds({"up": PARAMS["up"][:, :40]}))
    assert difference.seconds == 0
    assert difference.changes == pytest.approx(
        {"(between operations)": 0.032, "up": -0.024, "down": -0.008, "(not placed)": 0}
    )
    assert ["up", "64.0 ms", "40.0 ms", "-24.0 ms", "-38%"] in difference.table().rows


def test_names_stay_text_in_every_view(with_seconds):
    found = with_seconds({"<b>\x1b[31m$\\x$": PARAMS["up"]})
    assert all("\x1b" not in repr(view) and "<b>" not in view._repr_html_() for view in (found, found.diff(found)))
    figure = found.plot()
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert axes.get_yticklabels()[0].get_text() == "<b>\\x1b[31m$\\x$"
    assert [bar.get_width() for bar in axes.containers[0]] == pytest.approx([64, 3, 33])


def test_a_real_run_gives_time_to_each_layer_and_never_more_than_the_wall_time():
    fn = jax.jit(jax.grad(lambda p, x: (mlp(p, x) ** 2).sum()))
    found = profile(fn, PARAMS, X, runs=3)
    assert all(timed(found, phase=phase) >= {"up", "down"} for phase in ("forward", "backward"))
    assert 0 < sum(x.seconds for x in found.statistics("line").values()) < found.seconds
    assert (found.runs, found.unplaced_seconds) == (3, 0)
    tape = ja.trace_tape(fn, PARAMS, X, backward=False)
    assert {name: x.totals for name, x in found.statistics().items()} == tape.statistics()


def test_a_step_that_donates_and_sets_state_leaves_its_arguments_as_they_are():
    @functools.partial(nnx.jit, donate_argnums=(0, 1))
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(mean_square)(model, x))

    model = nnx.Sequential(nnx.Linear(16, 8, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    found = profile(step, model, optimizer, X, runs=2)
    assert timed(found, by="phase") >= {"forward", "backward", "other"} and "layers/0" in timed(found)
    assert optimizer.step[...] == 0 and np.all(model.layers[0].kernel[...] == 1)


def test_the_collectives_of_a_built_step_have_a_row_of_their_own():
    def loss(p, x):
        return mlp(p, x).mean()

    graph = ja.stages.training(1.0, seed=0)(ja.trace_graph(loss, PARAMS, X))
    init, step = ja.build_train_step(graph, optax.sgd(0.1), mesh_of(2))
    found = profile(step, PARAMS, init(PARAMS), X)
    assert timed(found) >= {"up", "down", "(collectives)"}
    assert found.statistics("kind")["collective"].seconds == pytest.approx(found.statistics()["(collectives)"].seconds)


def test_only_the_branch_that_runs_counts():
    def either(p, x):
        return lax.cond(x.sum() < 0, lambda: (x @ p["up"])[:, :8], lambda: jnp.tile(x, (1, 4)) @ p["down"] + 1)

    params = PARAMS | {"up": np.ones((16, 640), np.float32)}
    found = profile(either, params, X)
    assert "down" in timed(found) and not found.statistics().get("up", Timing()).flops
    assert found.statistics("kind")["matmul"].flops == 2 * 32 * 64 * 8


def test_a_loop_of_unknown_length_has_its_time_and_no_roofline():
    found = profile(lambda p, x: lax.while_loop(lambda x: x[0, 0] < 99, lambda x: (x @ p["up"])[:, :16], x), PARAMS, X)
    up = found.statistics()["up"]
    assert up.seconds and up.roofline is None and not up.flops.exact


class Equinox(eqx.Module):
    up: jax.Array

    def __call__(self, x):
        return x @ self.up


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: profile(Equinox(PARAMS["up"]), X), "up"),
        (lambda: profile(Equinox(PARAMS["up"]).__call__, X), "up"),
        (lambda: profile(functools.partial(mlp, PARAMS), X), "up"),
        (lambda: profile(lambda x, p: mlp(p, x), X, PARAMS, argnums=1), "up"),
        (lambda: profile(jax.jit(lambda n, p, x: mlp(p, x[:n]), static_argnums=0), 4, PARAMS, X, argnums=1), "up"),
        (lambda: profile(linen.Dense(64, use_bias=False).apply, {"params": {"kernel": PARAMS["up"]}}, X), "Dense"),
    ],
)
def test_parameters_name_the_layers_wherever_they_are(make, name):
    assert name in timed(make())


def test_work_on_a_closure_is_run_and_not_folded_away():
    params, x = jax.device_put((PARAMS, X))
    found = profile(lambda: mlp(params, x))
    assert "matmul" in timed(found, by="kind") and 'table("line")' in repr(found)
    assert any("return jnp.tanh" in name for name in timed(found, by="line"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: profile(mlp, PARAMS, floats(32, 16)), TypeError, "not only shapes"),
        (lambda: profile(mlp, PARAMS, X, runs=0), ValueError, "runs"),
        (lambda: profile(mlp, PARAMS, X, peak=(1e9, 0)), ValueError, "above 0"),
        (lambda: profile(mlp, PARAMS, X, donate_argnums=2), ValueError, "of which there are 2"),
        (lambda: profile(PARAMS, X), TypeError, "not a dict"),
        (lambda: profile(jax.jit(abs).lower(X).compile(), X), TypeError, "not a Compiled"),
        (lambda: profile(lambda r: r[...], jax.new_ref(X)), ValueError, "jax.Ref"),
        (lambda: jax.jit(lambda x: profile(abs, x))(X), TypeError, "under jit"),
    ],
)
def test_bad_calls_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_bad_questions_are_refused(with_seconds):
    found = with_seconds(PARAMS)
    for ask, message in (
        (lambda: found.table("layer"), "choose from scope"),
        (lambda: found.statistics(phase="both"), "choose from forward"),
        (lambda: found.plot(depth=0), "depth"),
        (lambda: found.diff(ja.trace_tape(mlp, PARAMS, X)), "not a Tape"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            ask()
