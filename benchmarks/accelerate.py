"""An unmodified Flax transformer of 124M parameters at 8 tokens: its own jitted float32, jaxaccel, and qwix."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

import jaxaccel as ja
from benchmarks import harness
from jaxaccel.pipeline.report import output_error


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
        width = x.shape[-1]
        x += nn.MultiHeadDotProductAttention(width // 64)(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)))
        return x + nn.Dense(width)(hidden), None


class Transformer(nn.Module):
    """The shape of GPT-2 by default."""

    scanned: bool = False
    width: int = 768
    layers: int = 12
    vocabulary: int = 50257

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width)
        mask = nn.make_causal_mask(ids)
        x = embed(ids) + nn.Embed(1024, self.width)(jnp.arange(ids.shape[1])[None])
        if self.scanned:
            scan = nn.scan(
                Block,
                variable_axes={"params": 0},
                split_rngs={"params": True},
                in_axes=nn.broadcast,
                length=self.layers,
            )
            x, _ = scan()(x, mask)
        else:
            for _ in range(self.layers):
                x, _ = Block()(x, mask)
        return embed.attend(nn.LayerNorm()(x))


def with_qwix(model: nn.Module, params: Any, ids: jax.Array, **rule: Any) -> Callable[[], jax.Array]:
    import qwix

    # The tables stay in float, because qwix 0.1.10 fails on a quantized `nn.Embed`.

    quantized = qwix.quantize_model(model, qwix.PtqProvider([qwix.QuantizationRule(module_path="Block.*", **rule)]))
    abstract = jax.eval_shape(quantized.init, jax.random.key(0), ids)["params"]
    return functools.partial(
        jax.jit(quantized.apply), {"params": qwix.quantize_params(params["params"], abstract)}, ids
    )


QWIX_RULES: dict[str, dict[str, Any]] = {
    "qwix int8 weights": {"weight_qtype": "int8"},
    "qwix int8 weights and activations": {"weight_qtype": "int8", "act_qtype": "int8"},
    "qwix int4 weights, groups of 32": {"weight_qtype": "int4", "tile_size": 32},
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--tokens", type=int, default=8)
    args = parser.parse_args()
    ids = jax.random.randint(jax.random.key(1), (1, args.tokens), 0, Transformer.vocabulary)
    runs: dict[tuple[str, str], Callable[[], jax.Array]] = {}
    for layers in ("unrolled", "scanned"):
        model = Transformer(scanned=layers == "scanned")
        params = jax.jit(model.init)(jax.random.key(0), ids)
        runs[layers, "float32"] = functools.partial(jax.jit(model.apply), params, ids)
        for weights in ("int8", "int4"):
            fast, packed = ja.accelerate(model.apply, params, ids, weights=weights)
            runs[layers, f"jaxaccel {weights}"] = functools.partial(fast, packed, ids)
        if layers == "unrolled" and importlib.util.find_spec("qwix"):
            runs |= {(layers, name): with_qwix(model, params, ids, **rule) for name, rule in QWIX_RULES.items()}
    seconds = harness.time_in_turn(runs, args.rounds)
    rows = [
        {
            "layers": layers,
            "weights": name,
            "ms": seconds[layers, name] * 1e3,
            "speed-up": seconds[layers, "float32"] / seconds[layers, name],
            "output error": output_error(run(), runs[layers, "float32"]()),
        }
        for (layers, name), run in runs.items()
    ]
    harness.report(f"One call on {args.tokens} tokens", rows, args.json)


if __name__ == "__main__":
    main()
