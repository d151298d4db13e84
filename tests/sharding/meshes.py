"""Meshes, a tensor-parallel transformer, and what a compiled program holds and sends."""

import re

import jax
import jax.numpy as jnp
import numpy as np

P = jax.P
KINDS = ("Auto", "Explicit")


def make_mesh(kind, **sizes):
    """`kind` is the type of all axes, or a tuple with that of each."""
    kinds = (kind,) * len(sizes) if isinstance(kind, str) else kind
    types = tuple(getattr(jax.sharding.AxisType, own) for own in kinds)
    count = int(np.prod(list(sizes.values())))
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices()[:count])


def place(tree, mesh, specs):
    def put(spec, x):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), np.asarray(x).__getitem__)

    return jax.tree.map(put, specs, tree)


def assert_same_logits(actual, expected):
    """The order of a sum can tip one activation's rounding, and with it the rest of that sequence."""
    errors = np.linalg.norm(np.asarray(actual) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.median(errors) < 1e-5 and errors.max() < 0.03


def held(tree):
    """The bytes on the fullest device."""
    return sum(max(shard.data.nbytes for shard in leaf.addressable_shards) for leaf in jax.tree.leaves(tree))


def collectives(fn, *args):
    text = fn.lower(*args).compile().as_text()
    return re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(", text)


def gathers_weights(fn, *args):
    """Whether the program gathers anything but floats."""
    lines = fn.lower(*args).compile().as_text().splitlines()
    return any("all-gather(" in line and " f32[" not in line for line in lines)


def native_calls(fn, *args):
    """The name and the result's shape of each, as one device runs it."""
    text = fn.lower(*args).compile().as_text()
    found = re.findall(r'f32\[([\d,]*)\].*custom_call_target="jaxaccel_(\w+)_v\d', text)
    return [(name, tuple(map(int, shape.split(",")))) for shape, name in found]


def transformer_shapes(layers=2, width=128, heads=4, kv_heads=4, head_size=32, hidden=512, vocabulary=512):
    """Each parameter's shape and spec. The layers are stacked."""
    columns = P(None, None, "model")
    rows = P(None, "model")
    layer = {
        "attention_norm": ((width,), P()),
        "q": ((width, heads, head_size), columns),
        "k": ((width, kv_heads, head_size), columns),
        "v": ((width, kv_heads, head_size), columns),
        "out": ((heads, head_size, width), rows),
        "mlp_norm": ((width,), P()),
        "gate": ((width, hidden), columns),
        "up": ((width, hidden), columns),
        "up_bias": ((hidden,), rows),
        "down": ((hidden, width), rows),
    }
    shapes = {name: (layers, *shape) for name, (shape, _) in layer.items()}
    specs = {name: spec for name, (_, spec) in layer.items()}
    return {"table": (vocabulary, width), "layers": shapes}, {"table": P("model"), "layers": specs}


def transformer_params(**sizes):
    shapes, specs = transformer_shapes(**sizes)
    random = np.random.default_rng(0)
    width = shapes["table"][1]
    params = jax.tree.map(
        lambda shape: np.float32(random.normal(size=shape) / width**0.5), shapes, is_leaf=lambda x: type(x) is tuple
    )
    params["layers"] |= {name: params["layers"][name] + 1 for name in ("attention_norm", "mlp_norm")}
    return params, specs


def transformer(params, ids, scan=True):
    """Logits. On a mesh with explicit axes, it says where each sum goes."""
    sharding = jax.typeof(ids).sharding
    states = sharding.update(spec=P(*sharding.spec, None)) if sharding.mesh.explicit_axes else None

    def norm(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale[None, None]

    def layer(x, own):
        normed = norm(x, own["attention_norm"])
        q, k, v = (jnp.einsum("btd,dhe->bthe", normed, own[name]) for name in "qkv")
        grouped = q.reshape(*k.shape[:3], -1, k.shape[3])
        scores = jnp.einsum("bqhge,bkhe->bhgqk", grouped, k) / k.shape[3] ** 0.5
        weights = jax.nn.softmax(jnp.where(np.tri(ids.shape[1], dtype=bool)[None, None, None], scores, -1e30))
        mixed = jnp.einsum("bhgqk,bkhe->bqhge", weights, v).reshape(q.shape)
        x += jnp.einsum("bthe,hed->btd", mixed, own["out"], out_sharding=states)
        normed = norm(x, own["mlp_norm"])
        hidden = jax.nn.silu(normed @ own["gate"]) * (normed @ own["up"] + own["up_bias"][None, None])
        return x + jnp.einsum("bth,hd->btd", hidden, own["down"], out_sharding=states), None

    x = params["table"].at[ids].get(out_sharding=states)
    if scan:
        x, _ = jax.lax.scan(layer, x, params["layers"])
    else:
        for number in range(len(params["layers"]["q"])):
            x, _ = layer(x, jax.tree.map(lambda w: w[number], params["layers"]))  # noqa: B023
    return x @ params["table"].T
