"""Which entries the instructions of real programs are charged to. Nothing here is timed."""

import collections
import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import jaxaccel as ja
from jaxaccel.profiling import attribution, bounds
from jaxaccel.profiling.hlo import HloProgram
from jaxaccel.profiling.profile import tape_for_profile
from jaxaccel.profiling.runs import Runner
from jaxaccel.runtime.peak import Peak


class Compiled:
    def __init__(self, fn, *args):
        taped = tape_for_profile(fn, args, {})
        self.labels = taped.labels
        self.entries = taped.entries
        self.program = Runner(taped.labels, taped.inputs, taped.donated).program
        self.charges = attribution.attribute(self.program, taped.labels, taped.entries)

    def holding(self, *opcodes):
        """Yields the parts with these opcodes, each with the share of its kernel by scope and phase."""
        for name, charges in self.charges.items():
            shares = collections.Counter()
            for charge in charges:
                shares[self.entries[charge.entry].scope, self.entries[charge.entry].phase] += charge.share
            instruction = self.program.instructions[name]
            yield from (
                (part, shares) for part in self.program.fused_instructions(instruction) if part.opcode in opcodes
            )


@jax.jit
def layer(w, x):
    return jax.nn.gelu(x @ w)


def ones(**shapes):
    return {name: jnp.ones(shape) for name, shape in shapes.items()}


def test_each_call_of_one_jitted_function_goes_to_its_own_layer():
    def chain(p, x):
        return layer(p["c"], layer(p["b"], layer(p["a"], x)))

    compiled = Compiled(chain, ones(a=(24, 24), b=(24, 24), c=(24, 24)), jnp.ones((8, 24)))
    assert [list(shares) for _, shares in compiled.holding("dot")] == [[(name, "forward")] for name in "abc"]


def test_the_products_of_a_scanned_gradient_are_known_by_their_shapes():
    def loss(p, x):
        block = jax.checkpoint(lambda x, p: (jnp.sin(jnp.sin(x @ p["up"]) @ p["down"]), None))
        return lax.scan(block, x, p)[0].sum()

    compiled = Compiled(jax.grad(loss), ones(up=(3, 16, 40), down=(3, 40, 16)), jnp.ones((24, 16)))
    found = collections.Counter(
        (*place, math.prod(part.shape)) for part, shares in compiled.holding("dot") for place in shares
    )
    wide = 24 * 40
    narrow = 24 * 16
    weight = 16 * 40
    forward = {("up", "forward", wide), ("down", "forward", narrow)}
    backward = {(name, "backward", size) for name in ("up", "down") for size in (wide, narrow, weight)}
    assert found == collections.Counter(forward | backward)
    # The slices of the stacks have the label of the loop, and go to the layers that use them.
    slices = [shares for part, shares in compiled.holding("dynamic-slice") if math.prod(part.shape) == weight]
    assert slices and all({scope for scope, _ in shares} <= {"up", "down"} for shares in slices)


def test_each_small_loop_keeps_the_products_that_lost_their_labels():
    def loss(p, x):
        for name in "ab":
            x = lax.map(jax.checkpoint(lambda x, w=p[name]: jnp.sin(x @ w)), x)
        return x.sum()

    compiled = Compiled(jax.grad(loss), ones(a=(8, 8), b=(8, 8)), jnp.ones((16, 1, 8)))
    # The profiler times the last kernel that holds a product: a small loop as a whole, if XLA made one of it.
    program = compiled.program
    holders = {
        part.name: name for name in compiled.charges for part in program.fused_instructions(program.instructions[name])
    }
    kernels = [name for part, name in holders.items() if program.instructions[part].opcode == "dot"]
    charged = [compiled.entries[charge.entry] for name in kernels for charge in compiled.charges[name]]
    assert {entry.scope for entry in charged if entry.phase == "backward"} >= {"a", "b"}


def test_convolutions_of_one_shape_are_told_apart_without_their_labels():
    def loss(p, x):
        for name in "abc":
            x = jnp.tanh(lax.conv(x, p[name], (1, 1), "SAME"))
        return x.sum()

    params = ones(**dict.fromkeys("abc", (8, 8, 3, 3)))
    compiled = Compiled(jax.grad(loss), params, jnp.ones((2, 8, 6, 6)))
    text = "\n".join(
        re.sub(r", metadata=\{.*?\}", "", line) if " convolution(" in line else line
        for line in compiled.program.text.splitlines()
    )
    compiled.program = HloProgram(text)
    compiled.charges = attribution.attribute(compiled.program, compiled.labels, compiled.entries)
    *_, entry = compiled.program.computations.values()

    def last_convolution(name):
        instruction = compiled.program.instructions[name]
        is_one = any(part.opcode == "convolution" for part in compiled.program.fused_instructions(instruction))
        return name if is_one else last_convolution(instruction.operands[0])

    # The gradients are the program's results, in the order of their names.
    charges = [compiled.charges[last_convolution(name)] for name in entry[-1].operands]
    assert [[compiled.entries[charge.entry].scope for charge in found] for found in charges] == [["a"], ["b"], ["c"]]
    places = collections.Counter(place for _, shares in compiled.holding("convolution") for place in shares)
    assert places == {(x, "forward"): 1 for x in "abc"} | {
        ("a", "backward"): 1,
        ("b", "backward"): 2,
        ("c", "backward"): 2,
    }


def test_a_native_call_is_shared_among_its_layers_by_their_flops():
    def siblings(p, x):
        return jnp.tanh(x @ p["narrow"]), jnp.tanh(x @ p["wide"])

    x = jnp.ones((8, 128))
    fast, packed = ja.accelerate(siblings, ones(narrow=(128, 64), wide=(128, 192)), x, weights="int8")
    ((_, shares),) = Compiled(fast, packed, x).holding("custom-call")
    assert shares == {("narrow", "forward"): 0.25, ("wide", "forward"): 0.75}


def test_fused_attention_keeps_the_name_that_it_has_unfused():
    attention = nnx.MultiHeadAttention(2, 128, decode=False, rngs=nnx.Rngs(0))
    model = nnx.Sequential(attention, nnx.Linear(128, 128, rngs=nnx.Rngs(1)))
    x = jnp.ones((1, 32, 128))
    fast = ja.accelerate_module(model, x, weights="int8")
    assert any(fusion.pattern == "attention" and fusion.is_fused for fusion in fast.accelerated.report.fusions)
    plain, fused = (
        ja.trace_tape(lambda m, x: m(x), m, x, backward=False).statistics(kind="matmul") for m in (model, fast)
    )
    assert {name: x.flops for name, x in fused.items()} == {name: x.flops for name, x in plain.items()}


def test_labels_change_nothing_in_the_program_and_donation_stays():
    def step(p, x):
        grads = jax.grad(lambda p: layer(p["b"], layer(p["a"], x)).sum())(p)
        return jax.tree.map(jnp.subtract, p, grads)

    def instructions(program):
        return collections.Counter((x.opcode, x.shape) for x in program.instructions.values())

    jitted = jax.jit(step, donate_argnums=0)
    args = ones(a=(16, 24), b=(24, 8)), jnp.ones((4, 16))
    unlabelled = jitted.lower(*args).compile().as_text()
    labelled = Compiled(jitted, *args).program
    assert instructions(labelled) == instructions(HloProgram(unlabelled))
    assert labelled.text.count("may-alias") == unlabelled.count("may-alias") == 2


def test_the_roofline_counts_a_matmul_whole_and_other_work_as_fused():
    def fn(p, x):
        with jax.named_scope("product"):
            x = x @ p["w"]
        with jax.named_scope("chain"):
            return jnp.tanh(jnp.sin(x) + x)

    entries = tape_for_profile(fn, (ones(w=(16, 32)), jnp.ones((8, 16))), {}).entries
    bound_by_memory = bounds.least_seconds(entries, Peak(math.inf, 1))
    assert bound_by_memory[0] == 4 * (8 * 16 + 16 * 32 + 8 * 32)
    assert sum(bound_by_memory[1:]) == 2 * 4 * 8 * 32
    assert bounds.least_seconds(entries, Peak(2, math.inf)) == pytest.approx([8 * 16 * 32, *[8 * 32 / 2] * 3])
