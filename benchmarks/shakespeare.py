"""The Shakespeare task: a character transformer of 0.9M parameters, its data, and its optimizer."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

CONTEXT = 64
HEADS = 4
LAYERS = 2
BATCH = 16
TRAINING_CHARACTERS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Task:
    training: np.ndarray
    validation: np.ndarray
    vocabulary: int
    width: int = 192
    steps: int = 800
    peak_rate: float = 3e-3

    @classmethod
    def read(cls, path: Path, **sizes: float) -> "Task":
        alphabet, ids = np.unique(np.frombuffer(path.read_bytes(), np.uint8), return_inverse=True)
        training, rest = np.split(ids.astype(np.int32), [TRAINING_CHARACTERS])
        if len(rest) <= CONTEXT:
            raise SystemExit(f"{path} has {len(ids)} characters, and the task needs over {TRAINING_CHARACTERS}")
        windows = np.lib.stride_tricks.sliding_window_view
        return cls(windows(training, CONTEXT + 1), windows(rest, CONTEXT + 1)[::CONTEXT], len(alphabet), **sizes)

    def init(self, seed: int) -> dict:
        rng = np.random.default_rng(seed)
        width = self.width

        def linear(inputs: int, outputs: int) -> dict:
            return {"kernel": rng.normal(0, 0.02, (inputs, outputs)), "bias": np.zeros(outputs)}

        def norm() -> dict:
            return {"scale": np.ones(width), "bias": np.zeros(width)}

        def layer() -> dict:
            attention = {"norm1": norm(), "qkv": linear(width, 3 * width), "out": linear(width, width)}
            return attention | {"norm2": norm(), "up": linear(width, 4 * width), "down": linear(4 * width, width)}

        params = {
            "tokens": rng.normal(0, 0.02, (self.vocabulary, width)),
            "positions": rng.normal(0, 0.02, (CONTEXT, width)),
            "layers": [layer() for _ in range(LAYERS)],
            "norm": norm(),
            "head": linear(width, self.vocabulary),
        }
        return jax.tree.map(lambda x: x.astype(np.float32), params)

    def batch(self, seed: int, step: int) -> np.ndarray:
        return self.training[np.random.default_rng([seed, step]).integers(len(self.training), size=BATCH)]

    def optimizer(self, name: str = "adamw") -> optax.GradientTransformation:
        schedule = optax.warmup_cosine_decay_schedule(0, 0.1 if name == "sgd" else self.peak_rate, 40, self.steps)
        rules = {
            "adamw": optax.adamw(schedule, b2=0.95),
            "muon": optax.contrib.muon(schedule, adam_b2=0.95, consistent_rms=0.2),
            "sgd": optax.sgd(schedule, momentum=0.9),
        }
        return optax.chain(optax.clip_by_global_norm(1.0), rules[name])

    def validate(self, loss_fn, params) -> float:
        pieces = np.array_split(self.validation, range(256, len(self.validation), 256))
        return float(np.average([loss_fn(params, piece) for piece in pieces], weights=list(map(len, pieces))))


def loss(params: dict, text: jax.Array) -> jax.Array:
    def linear(p: dict, x: jax.Array) -> jax.Array:
        return x @ p["kernel"] + p["bias"][None]

    def norm(p: dict, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * p["scale"][None] + p["bias"][None]

    rows = len(text)
    x = (params["tokens"][text[:, :-1]] + params["positions"][None]).reshape(rows * CONTEXT, -1)
    for p in params["layers"]:
        q, k, v = linear(p["qkv"], norm(p["norm1"], x)).reshape(rows, CONTEXT, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        scores = jnp.where(np.tri(CONTEXT, dtype=bool)[None, None], q @ k.mT * q.shape[-1] ** -0.5, -1e30)
        x += linear(p["out"], (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape))
        x += linear(p["down"], jax.nn.gelu(linear(p["up"], norm(p["norm2"], x))))
    logits = linear(params["head"], norm(params["norm"], x))
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:].reshape(-1)).mean()


def mean_sent(graph, wire) -> float:
    """Bytes per step, over a period of local steps."""
    period = graph.settings["training"]["local_steps"] or 1
    return (wire.sent + (period - 1) * wire.branches["local"].sent) / period if period > 1 else wire.sent
