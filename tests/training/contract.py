"""What every method of compression must do, at any ratio that it supports."""

import jax
import jax.numpy as jnp

import jaxaccel as ja
from tests.oracles import error
from tests.training.setups import SIZE, agree_on_all_devices, flat, gradients, mean, mesh_of, same_bits, zeros


def assert_keeps_contract(method, ratio, workers):
    """Asserts that a method keeps to its budget, loses nothing under error feedback, and skips a step with Inf."""
    mesh = mesh_of(workers)
    tx = ja.compress_gradients(ratio, method, mesh=mesh, error_feedback=1)
    state = tx.init(zeros())
    update = jax.jit(tx.update).lower(gradients(mesh), state).compile()

    dense = 4 * SIZE * 2 * (workers - 1) / workers
    sent = ja.wire_bytes(tx.update, gradients(mesh), state).sent
    assert 0.55 * ratio * dense < sent <= ratio * dense, f"it sends {sent / dense:.3f} of the bytes at {ratio=}"

    delivered = 0
    given = 0
    for step in range(5):
        grads = gradients(mesh, seed=step)
        updates, state = update(grads, state)
        assert agree_on_all_devices(updates)
        delivered = delivered + flat(updates)
        given = given + flat(mean(grads))
    assert error(delivered + flat(mean(state.memory)), given) < 1e-5
    assert error(delivered, given) < 0.99

    bad = jax.device_put(grads | {"up": grads["up"].at[1, 5, 7].set(jnp.inf)}, grads["up"].sharding)
    updates, after = update(bad, state)
    assert not flat(updates).any() and after.skipped == 1
    assert same_bits(after._replace(skipped=state.skipped), state)
