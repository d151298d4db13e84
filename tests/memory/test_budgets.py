"""Plans against XLA's own peak, and against checkpoints placed by hand."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType

import jaxaccel as ja
from jaxaccel.memory import liveness, search
from tests.memory import networks
from tests.memory.networks import assert_close, filled, floats, leanest, recomputed_flops, smallest_budget, xla_peak

SMALL = {"batch": 4, "tokens": 128, "width": 32, "vocabulary": 64}


def chain(weights, x):
    for w in weights:
        x = jax.nn.gelu(x @ w)
    return x.sum()


@pytest.mark.slow
def test_a_scanned_transformer_fits_where_a_checkpoint_per_block_does_for_less_work():
    loss, *shapes = networks.transformer(6, scanned=True, **SMALL)
    by_block = networks.transformer(6, scanned=True, wrap=jax.checkpoint, **SMALL)[0]
    budget = xla_peak(by_block, *shapes)
    fitted = ja.fit_memory(loss, *shapes, max_bytes=budget)
    assert xla_peak(fitted, *shapes) == fitted.report.peak_bytes <= budget
    extra = recomputed_flops(fitted, loss, *shapes)
    assert 0 < extra <= 0.75 * recomputed_flops(by_block, loss, *shapes)
    assert fitted.report.recomputed_flops == pytest.approx(extra, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "share"),
    [
        (functools.partial(networks.transformer, 2, **SMALL), 0.5),
        (functools.partial(networks.resnet, (1,), batch=8), 0.75),
    ],
    ids=["transformer", "resnet"],
)
def test_unrolled_networks_stay_within_a_share_of_their_peak(make, share):
    loss, *shapes = make()
    plain, plain_peak = networks.compiled(loss, *shapes)
    fitted = ja.fit_memory(loss, *shapes, max_bytes=share * plain_peak)
    program, peak = networks.compiled(fitted, *shapes)
    assert peak <= share * plain_peak
    assert_close(program(*filled(shapes)), plain(*filled(shapes)))


def test_the_smallest_budget_works_and_a_long_scan_then_runs_in_chunks():
    def loss(w, xs):
        h, ys = lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h.sum()), jnp.zeros((64, 16)), xs, reverse=True)
        return h.sum() + ys @ jnp.arange(101.0)

    shapes = floats(16, 16), floats(101, 1, 16)
    budget = smallest_budget(loss, *shapes)
    fitted = ja.fit_memory(loss, *shapes, max_bytes=budget)
    program, peak = networks.compiled(fitted, *shapes)
    assert peak <= budget < 101 * 64 * 16 * 4 / 2  # half of what the carries alone would take
    assert_close(program(*filled(shapes)), jax.jit(jax.value_and_grad(loss))(*filled(shapes)))


def test_the_plain_peak_needs_no_recomputation_and_removes_the_functions_own_checkpoints():
    shapes = [floats(16, 16)] * 3, floats(256, 16)
    fitted = ja.fit_memory(jax.checkpoint(chain), *shapes, max_bytes=xla_peak(chain, *shapes))
    assert recomputed_flops(fitted, chain, *shapes) == 0
    assert "recomputing nothing" in str(fitted)


def test_tighter_budgets_cost_more_work():
    shapes = [floats(64, 64)] * 12, floats(4096, 64)
    least = smallest_budget(chain, *shapes, verify=False)
    reports = [ja.fit_memory(chain, *shapes, max_bytes=x * least, verify=False).report for x in (1, 2, 4, 100)]
    flops = [x.recomputed_flops for x in reports]
    assert flops == sorted(set(flops), reverse=True)
    with pytest.raises(ValueError, match=f"is {least} bytes"):
        ja.fit_memory(chain, *shapes, max_bytes=least - 1, verify=False)


@pytest.mark.slow
def test_other_shapes_are_planned_again_for_the_same_budget():
    weights = [floats(16, 16)] * 4
    budget = xla_peak(chain, weights, floats(256, 16))
    fitted = ja.fit_memory(chain, weights, floats(256, 16), max_bytes=budget)
    assert xla_peak(fitted, weights, floats(384, 16)) <= budget
    large = filled((weights, floats(8192, 16)))
    with pytest.raises(ValueError, match="smallest budget possible"):
        jax.eval_shape(jax.grad(ja.fit_memory(chain, weights, floats(256, 16), max_bytes=budget, verify=False)), *large)
    assert fitted(*large) == chain(*large)  # without a transformation there is no backward pass to fit


def test_a_longer_loop_with_the_same_shapes_is_planned_again():
    def loss(w, x, steps):
        return lax.fori_loop(0, steps, lambda _, x: jnp.tanh(x @ w), x).sum()

    shapes = floats(8, 8), floats(16, 8)
    fitted = ja.fit_memory(loss, *shapes, 4, max_bytes=40_000, static_argnums=2, verify=False)
    assert xla_peak(lambda w, x: fitted(w, x, 100), *shapes) <= 40_000 < 100 * 16 * 8 * 4


def on_mesh(mesh, rows):
    weights = [jax.ShapeDtypeStruct((32, 32), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))] * 3
    return weights, jax.ShapeDtypeStruct((rows, 32), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("data")))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_abstract_mesh_is_planned_as_one_devices_share(kind):
    mesh = AbstractMesh((64,), ("data",), (kind,))
    alone = ja.fit_memory(chain, [floats(32, 32)] * 3, floats(512, 32), max_bytes=10**9, verify=False).report
    with jax.sharding.use_abstract_mesh(mesh):
        shared = ja.fit_memory(chain, *on_mesh(mesh, 64 * 512), max_bytes=10**9).report
    assert shared.peak_bytes == alone.peak_bytes
    assert shared.unverified == "the mesh is abstract"


def test_the_budget_is_for_each_device_of_a_mesh():
    shapes = on_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,)), 2048)
    budget = xla_peak(chain, *shapes) * 3 // 4
    fitted = ja.fit_memory(chain, *shapes, max_bytes=budget)
    assert xla_peak(fitted, *shapes) == fitted.report.peak_bytes <= budget


def test_the_work_of_planning_grows_no_faster_than_depth(monkeypatch):
    visits = []
    count = liveness.Liveness.bytes_of
    monkeypatch.setattr(liveness.Liveness, "bytes_of", lambda *args: visits.append(1) or count(*args))
    counts = []
    for layers in (4, 8):
        visits.clear()
        report = ja.fit_memory(*networks.transformer(layers, width=8192, tokens=8192), max_bytes=10**15).report
        counts.append(len(visits))
    assert report.unverified == "the function is too large for the device here"
    assert counts[1] <= 2 * counts[0]


def test_the_report_names_layers_as_text_and_as_html():
    def loss(params, x):
        return chain(params.values(), x)

    shapes = {f"<{number}>": floats(16, 16) for number in range(4)}, floats(256, 16)
    fitted = leanest(loss, *shapes)
    assert re.search(r"<0>.* checkpoint", str(fitted))
    assert "estimate: verify=False" in str(fitted.report)
    assert "&lt;0&gt;" in fitted._repr_html_()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_bytes": 0}, ValueError, "max_bytes must be a whole number"),
        ({"max_bytes": 0.5}, ValueError, "max_bytes must be a whole number"),
        ({"max_bytes": float("nan")}, ValueError, "max_bytes must be a whole number"),
        ({"max_bytes": "1GB"}, ValueError, "max_bytes must be a whole number"),
        ({"has_aux": True}, TypeError, "must return a pair"),
        ({"argnums": 2}, ValueError, "names argument 2"),
        ({"argnums": ()}, TypeError, "argnums takes numbers"),
        ({"wrt": lambda *_: False}, ValueError, "picks none"),
        ({"verify": "yes"}, TypeError, "verify must be"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ja.fit_memory(chain, [floats(4, 4)], floats(2, 4), **{"max_bytes": 10**6} | options)


def test_the_functions_own_checkpoints_stay_where_only_they_fit(monkeypatch):
    monkeypatch.setattr(
        search, "_compile", lambda call, shapes, plan: search.PeakMemory(0, 10 if plan is None else 10**6)
    )
    shapes = [floats(8, 8)] * 2, floats(64, 8)
    own = jax.checkpoint(chain)
    fitted = ja.fit_memory(own, *shapes, max_bytes=smallest_budget(own, *shapes))
    assert "10 B on each device, with the function's own checkpoints" in str(fitted)
    assert recomputed_flops(fitted, chain, *shapes) == recomputed_flops(own, chain, *shapes) > 0


def test_one_underestimated_plan_does_not_end_the_search(monkeypatch):
    shapes = [floats(64, 64)] * 6, floats(4096, 64)
    budget = 2 * smallest_budget(chain, *shapes, verify=False)
    trials = []

    def compile_first_badly(call, shapes, plan):
        trials.append(sum(x.flops for x in plan))
        return search.PeakMemory(0, budget + 1 if len(trials) == 1 else budget // 2)

    monkeypatch.setattr(search, "_compile", compile_first_badly)
    fitted = ja.fit_memory(chain, *shapes, max_bytes=budget)
    assert fitted.report.recomputed_flops < trials[0]


def test_a_checkpoint_that_offloads_is_left_alone():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    shapes = [floats(8, 8)] * 2, floats(64, 8)
    fitted = ja.fit_memory(jax.checkpoint(chain, policy=policy), *shapes, max_bytes=10**9, verify=False)
    assert ja.trace_tape(fitted, *shapes).offloaded_bytes == 2 * 64 * 8 * 4
