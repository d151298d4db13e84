"""One of two processes on loopback. It writes what it has learnt to a file."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxaccel as ja
from tests.training.setups import METHODS, flat, mesh_of, regression, regression_batch, regression_params


def train(mesh):
    results = {}
    cases = {"compressed": ja.stages.training(0.1), "local": ja.stages.training(0.02, method="ternary", local_steps=2)}
    for name, stage in cases.items():
        params = regression_params()
        graph = stage(ja.trace_graph(regression, params, regression_batch(0)))
        init, step = ja.build_train_step(graph, optax.sgd(0.1), mesh)
        state = init(params)
        for number in range(5):
            x, y = regression_batch(number)
            y[-1, 0] *= np.inf if number == 2 else 1
            batch = jax.device_put((x, y), jax.NamedSharding(mesh, jax.P("data")))
            params, state, _ = step(params, state, batch)
        results[name] = (flat(params) - flat(regression_params())).tolist()

    params = {"bias": np.arange(100, dtype=np.float32), "empty": np.zeros(0, np.float32), "none": None}
    for method in METHODS:
        tx, fn = ja.compress_gradients(0.1, method, mesh=mesh), lambda p, x: (p["bias"] ** 2).sum() * x.mean()
        grads = ja.worker_value_and_grad(fn, mesh)(params, np.arange(2.0))[1]
        results[method] = flat(tx.update(grads, tx.init(params))[0]).tolist()
    return results


if __name__ == "__main__":
    address = sys.argv[1]
    rank = int(sys.argv[2])
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    Path(sys.argv[3]).write_text(json.dumps(train(mesh_of(2))))
