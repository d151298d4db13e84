import dataclasses
import html.parser
import json
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxaccel as ja
from tests.models import Stateful, mlp, mlp_params
from tests.oracles import error, normal
from tests.tape.networks import Transformer, floats, ints, mean_square
from tests.tape.test_scopes import line_of
from tests.training.setups import flat


def branching(w, x):
    return jnp.sin(x @ w), jnp.cos(x)


def test_queries_follow_the_values():
    tape = ja.trace_tape(branching, floats(4, 4), floats(2, 4))
    dot = tape[0]
    assert (dot.primitive, dot.flops, dot.repeats, dot.outputs[0].shape) == ("dot_general", 64, 1, (2, 4))
    assert tape.producer(dot.outputs[0]) is dot and tape.producer(tape.inputs[0]) is None
    assert [e.primitive for e in tape.dependents(dot.outputs[0])] == ["sin", "cos"]
    assert [e.primitive for e in tape.path()] == ["dot_general", "sin"]
    assert [e.primitive for e in tape.path(tape.outputs[1])] == ["cos"]
    assert [e.phase for e in tape.path(tape.gradients[0])][:3] == ["forward", "forward", "backward"]
    assert [e.id for e in reversed(tape)] == list(range(len(tape)))[::-1]
    assert tape.statistics("primitive")["dot_general"].entries == 2
    with pytest.raises(KeyError):
        tape.producer(999)
    with pytest.raises(dataclasses.FrozenInstanceError):
        tape.entries = ()


def test_a_path_goes_through_a_loop():
    tape = ja.trace_tape(
        lambda ws, x: lax.scan(lambda x, w: (x @ w, None), jnp.sin(x), ws)[0], floats(3, 4, 4), floats(4)
    )
    assert [(e.primitive, e.repeats) for e in tape.path()] == [("sin", 1), ("dot_general", 3), ("scan", 1)]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda es: es[::-1], "stands at place"),
        (lambda es: [dataclasses.replace(e, id=i) for i, e in enumerate(es[::-1])], "was read before"),
        (lambda es: [dataclasses.replace(es[0], flops_once=1), *es[1:]], "do not add up"),
    ],
)
def test_validate_finds_a_spoilt_tape(spoil, message):
    tape = ja.trace_tape(branching, floats(4, 4), floats(2, 4))
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(tape, entries=tuple(spoil(tape.entries))).validate()


def test_max_entries_leaves_the_totals_exact():
    whole, short = (
        ja.trace_tape(mean_square, nnx.eval_shape(Transformer), ints(2, 8), max_entries=n) for n in (None, 5)
    )
    assert len(short) == 5 and short.statistics() == whole.statistics() and repr(short) == repr(whole)
    assert short.residual_bytes == whole.residual_bytes
    for ask in (lambda: short[5], short.path):
        with pytest.raises(LookupError, match="kept only 5 of"):
            ask()


def test_any_arguments_and_any_output():
    def fn(p, x, times, *, name):
        return {"y": (x @ p["w"]) * times, "best": x.argmax() + p["count"], "name": name, "none": None}

    p = {"w": normal(4, 3), "count": np.int32(1)}
    x = normal(2, 4)
    tape = ja.trace_tape(fn, p, x, 2, argnums=(0, 1), kwargs={"name": "a"})
    out, pullback = tape.vjp(p, x, 3, name="a")
    assert out["name"] == "a" and out["best"] == x.argmax() + 1 and error(out["y"], 3 * x @ p["w"]) < 1e-6
    grad_p, grad_x = pullback(out | {"y": jnp.ones((2, 3))})
    assert grad_p["count"] is None and error(grad_p["w"], 3 * x.T @ np.ones((2, 3))) < 1e-6
    assert error(grad_x, 3 * np.ones((2, 3)) @ p["w"].T) < 1e-6
    with pytest.raises(ValueError, match=r"the tape is of float32\[2, 4\]"):
        tape.vjp(p, x[:1], 3, name="a")
    assert ja.trace_tape(jnp.sin, 1.0).flops() == 3


def test_vjp_of_a_module_gives_the_gradients_of_nnx():
    model = Stateful(nnx.Rngs(0))
    twin = Stateful(nnx.Rngs(0))
    x = normal(4, 128)
    tape = ja.trace_tape(mean_square, model, x)
    assert model.dropout.rngs.count[...] == 0
    (grads,) = tape.vjp(model, x)[1](1.0)
    assert error(flat(grads), flat(nnx.grad(mean_square)(twin, x))) < 1e-5 and model.dropout.rngs.count[...] == 1


def test_measure_and_xla_stand_beside_the_counts():
    args = mlp_params(8, 16, 4), jnp.ones((5, 8))
    with jax.numpy_rank_promotion("allow"):
        tape = ja.trace_tape(mlp, *args)
        assert "XLA" not in repr(tape) and tape.xla["forward"].flops >= tape.flops("forward", "matmul")
        measured = tape.measure(*args)
    assert (
        tape.seconds is None
        and measured.seconds.keys() == {"forward", "backward"}
        and min(measured.seconds.values()) > 0
    )
    assert "Measured, backward" in repr(measured) and "XLA, forward" in repr(measured)


def test_the_peak_honours_donation():
    def step(w, x):
        return w - jax.grad(lambda w: jnp.sum(w * x))(w)

    args = (floats(1000, 1000), floats())
    size = 4_000_000
    plain = ja.trace_tape(step, *args, backward=False).peak_bytes
    assert plain == pytest.approx(2 * size, abs=100)
    assert ja.trace_tape(step, *args, backward=False, donate_argnums=0).peak_bytes == plain - size
    assert ja.trace_tape(jax.jit(step, donate_argnums=0), *args, backward=False).peak_bytes == plain - size


def test_checkpoint_lowers_the_peak():
    def network(wrap):
        return lambda ws, x: lax.scan(wrap(lambda x, w: (jnp.sin(jnp.sin(x @ w) @ w), None)), x, ws)[0].sum()

    plain, less = (
        ja.trace_tape(network(w), floats(16, 64, 64), floats(1024, 64)) for w in (lambda f: f, jax.checkpoint)
    )
    assert less.residual_bytes < less.peak_bytes < plain.peak_bytes / 2


def endless(x):
    return lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x)


def called_back(x):
    return jax.pure_callback(np.sin, x, x)


@pytest.mark.parametrize(("inner", "name"), [(endless, "while"), (called_back, "pure_callback")])
def test_what_cannot_be_differentiated_is_named_with_its_line(inner, name):
    def fn(w, x):
        x = called_back(x) + called_back(lax.stop_gradient(w))
        return lax.scan(lambda x, _: (jax.jit(inner)(x) * w, None), x, length=2)[0]

    with pytest.raises(TypeError, match=rf"{name} at .*test_tape.py:{line_of(inner, 'return')} cannot be diff"):
        ja.trace_tape(fn, floats(3), floats(3))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: ja.trace_tape(jnp.sin, floats(3), argnums=1), "of which there are 1"),
        (lambda: ja.trace_tape(jnp.sin, ints(3)), "no floats to differentiate"),
        (lambda: ja.trace_tape(jnp.sin, floats(3), max_entries=-1), "max_entries"),
        (lambda: ja.trace_tape(jnp.sin, floats(3)).flops("fwd"), "unknown phase 'fwd'"),
        (lambda: ja.trace_tape(jnp.sin, floats(3)).flops(kind="dot"), "unknown kind 'dot'"),
        (lambda: ja.trace_tape(jnp.sin, floats(3)).roofline((1e9, 1e9)), "no matmul"),
    ],
)
def test_bad_arguments_are_named(ask, message):
    with pytest.raises(ValueError, match=message):
        ask()


HOSTILE = '<b>"x"\\ \x1b[31m\n'


def test_names_stay_text_in_every_view():
    tape = ja.trace_tape(lambda p, x: jnp.sin(x @ p[HOSTILE]), {HOSTILE: floats(4, 4)}, floats(2, 4))
    for view in (tape, tape.residual_table(), ja.trace_tape(jnp.sin, floats(3)).diff(tape)):
        tags = []
        parser = html.parser.HTMLParser()
        parser.handle_starttag = lambda tag, _, tags=tags: tags.append(tag)
        parser.feed(view._repr_html_())
        assert "td" in tags and "b" not in tags and "\x1b" not in repr(view) and "<b>" in repr(view)
    assert "\x1b" not in tape.to_text() and len(tape.to_text().splitlines()) == len(tape) + 1
    document = json.loads(tape.to_json())
    assert document["entries"][0]["scope"] == HOSTILE and document["totals"]["all"]["flops"] == tape.flops()
    assert r"<b>\"x\"\\ \\x1b[31m\\n" in tape.to_dot()
    if shutil.which("dot"):
        drawn = subprocess.run(["dot", "-Tplain"], input=tape.to_dot(), text=True, capture_output=True, check=True)
        assert drawn.stdout.count("\nnode ") == len(tape)


def test_a_file_name_stays_text_in_warnings_and_errors():
    names = {"lax": lax}
    exec(compile("fn = lambda x: lax.while_loop(lambda x: x.sum() < 9, lax.exp, x)", HOSTILE, "exec"), names)
    with pytest.raises(TypeError, match="cannot be differentiated") as refusal:
        ja.trace_tape(names["fn"], floats(3))
    tape = ja.trace_tape(names["fn"], floats(3), backward=False)
    with pytest.warns(UserWarning, match="not exact") as caught:
        tape.flops()
    for text in (str(refusal.value), str(caught[0].message), repr(tape), tape.to_text(), repr(tape[0])):
        assert r"\x1b[31m\n" in text and "\x1b" not in text


def test_the_residual_table_quotes_the_line_that_made_each():
    def fn(w, x):
        hidden = jnp.exp(x @ w)
        return hidden.sum()

    line = f"test_tape.py:{fn.__code__.co_firstlineno + 1}  hidden = jnp.exp(x @ w)"
    rows = ja.trace_tape(fn, floats(4, 8), floats(2, 4)).residual_table().rows
    assert [row[1:5] for row in rows] == [[line, "float32[2, 8]", 1, "64 B"], ["", "float32[2, 4]", 1, "32 B"]]


def test_the_table_stays_short_and_shows_the_layers():
    tape = ja.trace_tape(mean_square, nnx.eval_shape(lambda: Transformer(layers=8)), ints(2, 8))
    assert [row[0] for row in tape.table().rows] == [
        "embed",
        *(f"blocks/{i}" for i in range(8)),
        "head",
        "(no scope)",
        "total",
    ]


@pytest.mark.parametrize(("rows", "helps"), [(1, True), (4096, False)])
def test_the_roofline_tells_whether_packed_weights_would_help(rows, helps):
    roofline = ja.trace_tape(lambda w, x: x @ w, floats(4096, 4096), floats(rows, 4096)).roofline((1e12, 1e10))
    assert roofline.memory_bound == helps and ("would help" in repr(roofline)) == helps
    assert roofline.speedups["int4"] == pytest.approx(32 / 4.5 if helps else 1, rel=0.01)
    (axes,) = roofline.plot().axes
    intensity = 2 * rows * 4096 / (4 * (4096 + 2 * rows))
    assert axes.collections[-1].get_offsets().tolist() == [pytest.approx([intensity, min(intensity * 1e10, 1e12)])]


def test_the_roofline_finds_weights_that_are_not_in_the_first_argument():
    w = np.ones((512, 512), np.float32)
    for fn, args in ((lambda x: x @ w, ()), (jnp.matmul, (w,))):
        assert ja.trace_tape(fn, floats(1, 512), *args).roofline((1e12, 1e10)).speedups["int4"] > 6
    assert ja.trace_tape(jnp.matmul, floats(4096, 512), w[:, :4]).roofline((1e12, 1e10)).speedups["int4"] < 1.01


@pytest.mark.slow
def test_the_roofline_measures_this_device():
    peak = ja.trace_tape(jnp.matmul, floats(4, 4), floats(4, 4)).roofline().peak
    assert 1e8 < peak.flops < 1e17 and 1e8 < peak.bandwidth < 1e15
