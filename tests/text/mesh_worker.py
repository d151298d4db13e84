"""One of two processes on loopback. It writes what it has generated to a file."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import jaxaccel as ja

PROMPTS = [[3, 1, 4, 1, 5], [9, 2]]


def run(model, mesh):
    generate = ja.text_generation(model, "int4", runtime=ja.Runtime(mesh=mesh))
    return {
        "logits": np.asarray(generate.logits(PROMPTS[0])).tolist(),
        "seeded": generate.tokens(PROMPTS, 12, True, temperature=3, seed=1),
        "unseeded": generate.tokens(PROMPTS, 12, True, temperature=3),
    }


if __name__ == "__main__":
    address, model, rank, file = sys.argv[1:]
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    Path(file).write_text(json.dumps(run(model, jax.make_mesh((2,), ("model",)))))
