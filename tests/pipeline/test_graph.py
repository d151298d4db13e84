import dataclasses
import html.parser
import json
import logging
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxaccel as ja
from tests.oracles import normal, weight

SHAPES = {"table": (300, 128), "up": (128, 256), "bias": (1, 256), "down": (2, 256, 256)}
IDS = jax.ShapeDtypeStruct((5,), "int32")


def fn(p, ids, act=jnp.tanh, gain=2.0):
    x = act(p["table"][ids] @ p["up"] + p["bias"]) * gain
    return jax.lax.scan(lambda h, w: (h @ w, None), x, p["down"])[0] + x


def traced(fn=fn, **shapes):
    return ja.trace_graph(fn, {name: jax.ShapeDtypeStruct(s, "float32") for name, s in (SHAPES | shapes).items()}, IDS)


def test_nodes_are_uses_of_parameters_and_the_work_between():
    assert [(n.kind, n.path, n.inputs, n.repeats) for n in traced().nodes] == [
        ("compute", None, (), 1),
        ("lookup", "table", (0,), 1),
        ("matmul", "up", (1,), 1),
        ("other", "bias", (2,), 1),
        ("compute", None, (3,), 1),
        ("matmul", "down", (4,), 2),
        ("compute", None, (4, 5), 1),
    ]
    assert (traced().nodes[2].input_shapes, traced().nodes[2].output_shapes) == (((5, 128), (128, 256)), ((5, 256),))


def test_a_graph_is_an_immutable_pytree_that_stages_leave_alone():
    graph = traced()
    before = graph.to_json()
    planned = ja.inference_pipeline("int4", rules={"up": "q4_k"})(graph)
    assert graph.to_json() == before and planned.plan == {"table": "int8", "up": "q4_k", "down": "int4"}
    assert jax.tree.leaves(planned) == [] and jax.jit(lambda graph: graph)(planned) == planned
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.nodes = ()
    with pytest.raises(ValueError, match="immutable"):
        planned.nodes[1].metadata["accel.format"] = "int4"


def test_a_graph_from_shapes_builds_and_a_users_stage_changes_the_plan():
    def keep_up(graph):
        nodes = [node.with_metadata({"accel.format": None}) if node.path == "up" else node for node in graph.nodes]
        return graph.replace(nodes=nodes).with_event("mine", "info", "left up")

    graph = ja.chain(ja.stages.inference("int8"), keep_up, ja.stages.audit())(traced())
    fast, packed = ja.build_inference(graph, {name: normal(*shape) for name, shape in SHAPES.items()})
    assert [name for name in SHAPES if isinstance(packed[name], ja.QuantizedArray)] == ["table", "down"]
    assert fast.report.output_error is None and graph.events[1].id == "mine"


def test_the_audit_accounts_for_every_node_and_logging_shows_it(caplog):
    with caplog.at_level(logging.DEBUG, "jaxaccel"):
        graph = ja.inference_pipeline(exclude="up")(traced())
    messages = [event.message for event in graph.events if event.id.startswith("audit")]
    assert len(messages) == 6 and messages[-1] == "2 of 7 nodes are accelerated"
    assert "node 2 leaves up as it is: the rule 'up' excludes it" in messages
    assert "node 3 leaves bias as it is: it is used by add" in messages
    assert [r.getMessage() for r in caplog.records if r.name == "jaxaccel"] == [
        f"{e.id}: {e.message}" for e in graph.events
    ]
    assert ja.stages.audit()(traced()).events[-1].level == "warning"


def edited(graph, index, **changes):
    return graph.replace(nodes=[node.replace(**changes) if node.id == index else node for node in graph.nodes])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda g: traced(lambda p, ids: ids), "empty"),
        (lambda g: edited(g, 1, inputs=(4,)), "cycle"),
        (lambda g: edited(g, 1, inputs=(99,)), "dangling edge .* node 99"),
        (lambda g: edited(g, 1, id=2), "same id"),
        (lambda g: edited(g, 3, metadata={"accel.format": "int4"}), "bias cannot be int4: it is used by add"),
        (lambda g: edited(g, 5, path="up", metadata={"accel.format": "int4"}), "uses of up contradict each other"),
        (
            lambda g: g.replace(settings={"training": {"ratio": 0.5, "seed": None, "deterministic": True}}),
            "needs a seed",
        ),
        (lambda g: ja.stages.training(0.1)(ja.stages.inference()(g)), "not for both"),
    ],
)
def test_validate_names_the_fault(spoil, message):
    with pytest.raises(ValueError, match=message):
        ja.stages.validate()(spoil(traced()))


def with_setting(graph, **changes):
    return graph.replace(settings={"inference": {**graph.settings["inference"], **changes}})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: g.replace(nodes=g.nodes[:-1]), "node 6 was removed"),
        (lambda g: g.replace(nodes=[*g.nodes, g.nodes[0].replace(id=7)]), "node 7 was added"),
        (lambda g: edited(g, 6, inputs=(5,)), "the inputs of node 6 changed"),
        (lambda g: edited(g, 4, operations=("sin",)), "the operations of node 4 changed"),
        (lambda g: edited(g, 5, repeats=1), "the repeats of node 5 changed"),
        (lambda g: edited(g, 2, metadata={"accel.fromat": "int4"}), "'accel.fromat'"),
        (lambda g: g.replace(parameters=g.parameters[::-1]), "its parameters changed"),
        (lambda g: with_setting(g, weights="int4"), "run stages.inference with them"),
        (lambda g: with_setting(g, exclude=("up",)), "run stages.inference with them"),
    ],
)
def test_an_edit_that_would_change_nothing_is_refused_by_the_builder(edit, message):
    graph = edit(ja.stages.inference("int8")(traced()))
    with pytest.raises(ValueError, match=f"cannot follow this graph: .*{message}"):
        ja.build_inference(graph, {name: normal(*shape) for name, shape in SHAPES.items()})


def test_a_format_is_refused_in_training_and_for_a_weight_that_is_packed_already():
    with pytest.raises(ValueError, match="training keeps every weight in float"):
        ja.stages.validate()(edited(ja.stages.training(0.1)(traced()), 2, metadata={"accel.format": "int4"}))
    graph = ja.stages.inference()(
        ja.trace_graph(lambda p, x: x @ p["w"], {"w": weight("int4", 256, 128)[0]}, normal(256))
    )
    with pytest.raises(ValueError, match="w is int4 already"):
        ja.stages.validate()(edited(graph, 0, metadata={"accel.format": "int8"}))


def test_an_edited_setting_that_the_builder_reads_is_followed():
    graph = with_setting(ja.stages.inference("int8")(traced()), activations="float")
    _, packed = ja.build_inference(graph, {name: normal(*shape) for name, shape in SHAPES.items()})
    assert packed["up"].activations == "float"


@pytest.mark.parametrize("ratio", [0, -0.1, 1.5, float("nan"), "0.1"])
def test_a_ratio_outside_its_range_is_refused(ratio):
    with pytest.raises(ValueError, match=r"ratio must lie in \(0, 1\]"):
        ja.training_pipeline(ratio)


@pytest.mark.parametrize(
    ("ratio", "settings", "expected"),
    [
        (0.5, {}, ("powersgd", None, False)),
        (0.2, {}, ("rotated", None, False)),
        (0.06, {}, ("rotated", None, False)),
        (0.01, {}, ("ternary", 4, True)),
        (0.01, {"catch_up": False}, ("ternary", 4, False)),
        (0.01, {"method": "topk"}, ("topk", None, False)),
        (0.01, {"local_steps": 2}, ("powersgd", 2, False)),
        (0.01, {"local_steps": None}, ("powersgd", None, False)),
    ],
)
def test_the_training_recipe_follows_the_ratio_unless_a_method_or_a_period_is_given(ratio, settings, expected):
    training = ja.training_pipeline(ratio, **settings)(traced()).settings["training"]
    assert (training["method"], training["local_steps"], training["catch_up"]) == expected


def test_chain_names_what_is_no_stage():
    with pytest.raises(TypeError, match="must be called first"):
        ja.chain(ja.stages.validate)
    with pytest.raises(TypeError, match="returned NoneType"):
        ja.chain(lambda graph: None)(traced())


def test_the_fingerprint_follows_structure_and_settings():
    graphs = [
        ja.inference_pipeline()(traced()),
        ja.inference_pipeline()(traced(table=(301, 128))),
        ja.inference_pipeline()(traced(lambda p, ids: fn(p, ids, act=jnp.sin))),
        ja.inference_pipeline()(traced(lambda p, ids: fn(p, ids, gain=3.0))),
        ja.inference_pipeline("int4")(traced()),
        ja.inference_pipeline(batch_size=2)(traced()),
        ja.training_pipeline(0.1)(traced()),
        ja.training_pipeline(0.1, seed=1)(traced()),
    ]
    assert len({graph.fingerprint for graph in graphs}) == len(graphs)
    assert ja.inference_pipeline()(traced(lambda p, ids: fn(p, ids))).fingerprint == graphs[0].fingerprint
    assert ja.stages.inference("int4")(graphs[0]).fingerprint is None


def test_the_fingerprint_sees_the_order_of_operands_and_the_direction_of_a_scan():
    variants = [
        lambda p, ids: (x := fn(p, ids)) - jnp.sin(x),
        lambda p, ids: jnp.sin(x := fn(p, ids)) - x,
        *(lambda p, ids, r=r: jax.lax.scan(lambda a, b: (a - b, a), 0, ids, reverse=r) for r in (False, True)),
    ]
    assert len({ja.stages.fingerprint()(traced(variant)).fingerprint for variant in variants}) == 4


def test_the_fingerprint_is_the_same_in_another_process():
    code = "from tests.pipeline.test_graph import *; print(ja.inference_pipeline()(traced()).fingerprint)"
    other = subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "1"}, capture_output=True)
    assert other.stdout.decode().strip() == ja.inference_pipeline()(traced()).fingerprint


def test_names_stay_text_in_every_view():
    name = '<b x="1">\\ & [red]\x1b[2J\n'
    graph = ja.inference_pipeline("int8")(
        ja.trace_graph(lambda p, x: -(x @ p[name]), {name: normal(64, 128)}, normal(64))
    )
    assert json.loads(graph.to_json())["nodes"][0] == {
        "id": 0,
        "kind": "matmul",
        "path": name,
        "inputs": [],
        "input_shapes": [[64], [64, 128]],
        "output_shapes": [[128]],
        "operations": ["dot_general"],
        "repeats": 1,
        "metadata": {"accel.format": "int8"},
    }
    shown = r'<b x="1">\ & [red]\x1b[2J\n'
    assert shown in repr(graph) and "\x1b" not in repr(graph)
    assert r'0 [label="matmul int8\n<b x=\"1\">\\ &amp; [red]\\x1b[2J\\n", style=filled];' in graph.to_dot()
    assert "0 -> 1;" in graph.to_dot()
    texts = []
    parser = html.parser.HTMLParser()
    parser.handle_data = texts.append
    parser.feed(graph._repr_html_())
    assert shown in texts


def test_names_stay_text_in_warnings_errors_and_the_log(tmp_path, caplog):
    name = "w\x1b[31m\nsecond line"
    w = normal(64, 128)
    x = normal(64)

    def product(p, x):
        return x @ p[name]

    with caplog.at_level(logging.DEBUG, "jaxaccel"), pytest.warns(UserWarning) as caught:
        ja.accelerate(lambda p, x: x @ (p[name] + 1), {name: w}, x)
    messages = [str(caught[0].message), next(m for m in caplog.messages if "leaves" in m)]
    graph = ja.inference_pipeline("int8")(ja.trace_graph(product, {name: w}, x))
    for fail in (
        lambda: ja.build_inference(graph, {name: w * float("nan")}),
        lambda: ja.build_inference(graph, {name: w[:1]}),
        lambda: ja.build_inference(graph, {name: w.astype("float16")}),
        lambda: ja.build_inference(edited(graph, 0, metadata={"accel.format": "fp4"}), {name: w}),
        lambda: ja.accelerate(product, {name: w}, x, exclude="other"),
        lambda: ja.save_params(tmp_path / "file", {name: range(2)}),
        lambda: ja.save_params(tmp_path / "file", {name: jax.ShapeDtypeStruct((), "float32")}),
    ):
        with pytest.raises((TypeError, ValueError)) as raised:
            fail()
        messages.append(str(raised.value))
    assert all(message.isprintable() and r"w\x1b[31m\nsecond line" in message for message in messages)
