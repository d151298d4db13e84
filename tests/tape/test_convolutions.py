"""The FLOPs of convolutions, against multiply-adds that are counted by running them on ones."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import jaxaccel as ja
from tests.tape.networks import floats


def counts(tape):
    """Returns the phase and the FLOPs of each convolution."""
    assert tape.flops().exact
    return [(entry.phase, entry.flops) for entry in tape if entry.primitive == "conv_general_dilated"]


def spread(count, dilation):
    """Returns ones, with zeros between them."""
    ones = np.zeros((count - 1) * dilation + 1, int)
    ones[::dilation] = 1
    return ones


def multiply_adds(size, window, stride, padding, input_dilation, window_dilation):
    """Returns for one axis the multiply-adds of two real numbers, and those that the tape promises to count."""
    kernel = spread(window, window_dilation)
    margin = 40
    line = np.pad(spread(size, input_dilation), margin)
    # What each place of the window meets, of which the outputs are some.
    met = np.correlate(line, kernel, "valid")
    first = margin - padding[0]
    outputs = met[first : len(met) - margin + padding[1] : stride]
    is_fully_padded = stride == 1 and sum(padding) == 2 * (len(kernel) - 1)
    with_padding = len(outputs) * window
    if input_dilation == 1 and not is_fully_padded:
        return outputs.sum(), with_padding
    uncropped = met[first % stride :: stride].sum()
    return outputs.sum(), min(uncropped, with_padding, size * len(outputs))


AXES = st.tuples(
    st.integers(1, 9),
    st.integers(1, 5),
    st.integers(1, 4),
    st.tuples(st.integers(-1, 6), st.integers(-1, 6)),
    st.sampled_from([1, 1, 2, 3]),
    st.integers(1, 3),
).filter(lambda axis: multiply_adds(*axis)[1] > 0 and (axis[0] - 1) * axis[4] + min(sum(axis[3]), *axis[3]) >= 0)


@settings(max_examples=60)
@given(st.lists(AXES, min_size=1, max_size=3), st.sampled_from([(1, 1), (2, 1), (4, 1), (1, 2)]), st.data())
def test_both_passes_count_the_multiply_adds_of_any_convolution(axes, groups, data):
    sizes, window, *geometry = zip(*axes, strict=True)
    batch = 6
    inputs = 4
    outputs = 8
    order = list(range(len(axes) + 2))
    layout = lax.ConvDimensionNumbers(*(tuple(data.draw(st.permutations(order))) for _ in range(3)))
    x = floats(*np.array([batch, inputs, *sizes])[np.argsort(layout.lhs_spec)].tolist())
    w = floats(*np.array([outputs, inputs // groups[0], *window])[np.argsort(layout.rhs_spec)].tolist())

    def conv(x, w):
        return lax.conv_general_dilated(x, w, *geometry, layout, *groups)

    channels = batch // groups[1] * inputs // groups[0] * outputs
    real, counted = (2 * channels * math.prod(x) for x in zip(*(multiply_adds(*axis) for axis in axes), strict=True))
    assert real <= counted
    both = [("forward", counted), ("backward", counted), ("backward", counted)]
    assert counts(ja.trace_tape(conv, x, w, argnums=(0, 1))) == both
    # The convolution itself is dead code here.
    gradients = jax.grad(lambda x, w: conv(x, w).sum(), argnums=(0, 1))
    assert [flops for _, flops in counts(ja.trace_tape(gradients, x, w, backward=False))] == [counted] * 2


@settings(max_examples=10)
@given(AXES)
def test_the_oracle_counts_what_xla_multiplies(axis):
    size, window, *geometry = axis
    ones = lax.conv_general_dilated(np.ones((1, 1, size)), np.ones((1, 1, window)), *([x] for x in geometry))
    assert np.sum(ones) == multiply_adds(*axis)[0]


@given(st.lists(AXES, min_size=2, max_size=12))
def test_convolutions_in_one_program_keep_their_own_counts(axes):
    assume(len(set(axes)) > 1)

    def convs(pairs):
        return [
            lax.conv_general_dilated(x, w, *([x] for x in axis[2:])) for (x, w), axis in zip(pairs, axes, strict=True)
        ]

    tape = ja.trace_tape(convs, [(floats(2, 1, size), floats(1, 1, window)) for size, window, *_ in axes])
    each = [4 * multiply_adds(*axis)[1] for axis in axes]
    assert [flops for _, flops in counts(tape)] == each + np.repeat(each[::-1], 2).tolist()


def test_a_gradient_of_an_input_and_one_of_a_kernel_may_have_the_same_shapes():
    def convs(p):
        return lax.conv(p[0], p[1], (1,), "VALID"), lax.conv_with_general_padding(
            p[2], p[3], (1,), [(2, 2)], None, None
        )

    tape = ja.trace_tape(convs, [floats(1, 1, 8), floats(1, 1, 3), floats(1, 1, 6), floats(1, 1, 8)])
    assert [flops for _, flops in counts(tape)] == [2 * 6 * 3, 2 * 3 * 8, 48, 48, 36, 36]


KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("make", "shape", "expected"),
    [
        (lambda: nnx.Conv(4, 8, (7, 7), padding="VALID", rngs=nnx.Rngs(0)), (1, 7, 7, 4), 49 * 32),
        (lambda: nnx.Conv(4, 8, (3, 3), 2, kernel_dilation=2, rngs=nnx.Rngs(0)), (1, 8, 8, 4), 16 * 9 * 32),
        (lambda: nnx.Conv(4, 4, 5, padding="CAUSAL", feature_group_count=4, rngs=nnx.Rngs(0)), (1, 9, 4), 9 * 5 * 4),
        (lambda: nnx.ConvTranspose(4, 8, (4, 4), (2, 2), rngs=nnx.Rngs(0)), (1, 5, 5, 4), 25 * 16 * 32),
        (lambda: nnx.ConvTranspose(4, 8, (7, 7), padding="VALID", rngs=nnx.Rngs(0)), (1, 1, 1, 4), 49 * 32),
        (lambda: eqx.nn.ConvTranspose2d(4, 8, 3, 2, 1, 1, groups=2, key=KEY), (4, 5, 5), 25 * 9 * 16),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "checkpoint"])
def test_layers_cost_their_window_at_each_output_or_if_transposed_at_each_input(make, shape, expected, wrap):
    tape = ja.trace_tape(wrap(lambda layer, x: jnp.sin(layer(x))), jax.eval_shape(make), floats(*shape), argnums=(0, 1))
    assert [flops for _, flops in counts(tape)] == [2 * expected] * (4 if wrap is jax.checkpoint else 3)


def test_gradients_for_each_example_and_second_derivatives_count_alike():
    def loss(w, x):
        return jnp.sin(lax.conv(x[None], w, (3,), "VALID")).sum()

    w = floats(8, 4, 5)
    once = 2 * 3 * 8 * 4 * 5
    each = ja.trace_tape(jax.vmap(jax.grad(loss, (0, 1)), (None, 0)), w, floats(6, 4, 12), backward=False)
    assert [flops for _, flops in counts(each)] == [6 * once] * 3
    penalty = ja.trace_tape(lambda w, x: jnp.sum(jax.grad(loss, 1)(w, x) ** 2), w, floats(4, 12))
    assert [flops for _, flops in counts(penalty)] == [once] * 5
