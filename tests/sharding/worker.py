"""One of two processes that run a tensor-parallel transformer on 8 devices in all."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import jaxaccel as ja
from jaxaccel.formats.shards import on_host
from tests.sharding.meshes import P, held, make_mesh, place, transformer, transformer_params

IDS = np.random.default_rng(0).integers(0, 1024, (8, 2))
SIZES = {"width": 256, "heads": 16, "kv_heads": 8, "hidden": 1024, "vocabulary": 1024}


def run(folder, rank):
    """Packs sharded floats, and reads the file of a model that was packed on one device."""
    mesh = make_mesh("Auto", model=8)
    params, specs = transformer_params(**SIZES)
    params, ids = place((params, IDS), mesh, (specs, P()))
    fast, packed = ja.accelerate(transformer, params, ids, weights="int4")
    loaded = ja.load_params(folder / "whole", params)
    ja.save_params(folder / f"saved{rank}", packed)
    return {
        "logits": [on_host(fast(weights, ids)).tolist() for weights in (packed, loaded)],
        "held": [held(packed), held(loaded)],
        "sent": [ja.wire_bytes(fast, packed, ids).sent, ja.wire_bytes(jax.jit(transformer), params, ids).sent],
    }


if __name__ == "__main__":
    address = sys.argv[1]
    rank = int(sys.argv[2])
    folder = Path(sys.argv[3])
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, rank, **options)
    (folder / str(rank)).write_text(json.dumps(run(folder, rank)))
