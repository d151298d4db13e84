"""Our transformations among others in an optax chain."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxaccel as ja
from tests.oracles import error
from tests.training.setups import flat, gradients, mean, mesh_of, same_bits, zeros

CLIP = optax.clip_by_global_norm(1.0)
ARRANGEMENTS = {
    "chain": lambda ours: optax.chain(CLIP, ours, optax.sgd(1.0)),
    "nested": lambda ours: optax.chain(optax.chain(optax.clip(0.1)), optax.chain(ours)),
    "named": lambda ours: optax.named_chain(("z", CLIP), ("a", ours)),
    "masked": lambda ours: optax.chain(CLIP, optax.masked(ours, lambda tree: jax.tree.map(lambda _: True, tree))),
    "adam": lambda ours: optax.chain(optax.adam(1.0), ours),
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("local", [False, True])
def test_a_link_that_would_get_the_workers_own_gradients_is_refused(arrange, local):
    mesh = mesh_of(2)
    params = zeros()
    tx = arrange(ja.local_steps(optax.sgd(1.0), 2, mesh=mesh) if local else ja.compress_gradients(1, mesh=mesh))
    with jax.numpy_rank_promotion("allow"), pytest.raises(ValueError, match=r"must come first in its optax\.chain"):
        jax.eval_shape(tx.update, gradients(mesh), tx.init(params), params)


@pytest.mark.parametrize("inside", [False, True])
def test_clipping_after_compression_clips_the_mean(inside):
    mesh = mesh_of(4)
    tx = ja.compress_gradients(1, mesh=mesh, inner=CLIP if inside else None)
    tx = optax.named_chain(("z", tx), ("a", optax.identity() if inside else CLIP))
    updates, _ = jax.jit(tx.update)(gradients(mesh), tx.init(zeros()))
    expected = flat(mean(gradients(mesh)))
    assert error(flat(updates), expected / np.linalg.norm(expected)) < 1e-6


def good_then_bad(follower, ratio):
    """Returns the updates of a step in which worker 1 has NaN, and the states before and after it."""
    mesh = mesh_of(2)
    params = jax.tree.map(jnp.ones_like, zeros())
    tx = optax.chain(ja.compress_gradients(ratio, mesh=mesh), follower)
    grads = gradients(mesh)
    update = jax.jit(tx.update)
    _, state = update(grads, tx.init(params), params)
    bad = jax.device_put(grads | {"up": grads["up"].at[1, 0, 0].set(jnp.nan)}, grads["up"].sharding)
    return *update(bad, state, params), state


@pytest.mark.parametrize(
    "follower",
    [
        optax.chain(CLIP, optax.sgd(optax.linear_schedule(1, 0, 9))),
        optax.apply_if_finite(optax.adamw(0.1), 5),
    ],
    ids=["sgd", "apply_if_finite"],
)
def test_a_step_that_counts_as_skipped_moves_nothing(follower):
    updates, after, before = good_then_bad(follower, 0.1)
    assert not flat(updates).any() and after[0].skipped == 1 and same_bits(after[0].memory, before[0].memory)


@pytest.mark.parametrize(
    "follower",
    [optax.adamw(0.1), optax.sgd(0.1, 0.9), optax.add_decayed_weights(0.1), optax.MultiSteps(optax.sgd(1.0), 2)],
    ids=["adamw", "momentum", "decay", "multisteps"],
)
def test_an_optimizer_that_cannot_skip_takes_the_step_on_the_finite_gradients(follower):
    updates, after, before = good_then_bad(follower, 1)
    finite = jax.tree.map(lambda g: np.asarray(g)[0] / 2, gradients(mesh_of(2)))
    expected, _ = follower.update(finite, before[1], jax.tree.map(jnp.ones_like, finite))
    assert error(flat(updates), flat(expected)) < 1e-6 and (after[0].step, after[0].skipped) == (2, 0)
