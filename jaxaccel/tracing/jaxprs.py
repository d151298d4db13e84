"""Walking a jaxpr. Whatever differs between versions of JAX is here."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from jax.interpreters import partial_eval

from jaxaccel.formats import rounding

Equation: TypeAlias = Any
"""A `JaxprEqn`, whose own annotations do not say that its variables have shapes."""

Step = Callable[[Equation, list[Any]], Sequence[Any]]

ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2
    exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite layout_constraint le
    le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or
    polygamma polynomial population_count pow random_clone random_fold_in random_gamma_grad random_seed
    real reduce_precision regularized_incomplete_beta rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage stop_gradient sub tan tanh tanpi
    threefry2x32 with_memory_space_constraint xor zeta
    """.split()  # noqa: SIM905
)


def opened(jaxpr: Any) -> Any:
    """Returns the open `Jaxpr` of a closed one, and an open one as it is."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def walk(
    jaxpr: Any,
    inputs: Sequence[Any],
    step: Step,
    constant: Callable[[Any], Any] = lambda value: value,
    eqns: Sequence[Equation] | None = None,
) -> list[Any]:
    """Interprets a jaxpr on values of any kind, and returns its outputs.

    Args:
      jaxpr: an open or closed jaxpr.
      inputs: a value for each of its inputs.
      step: returns an equation's outputs from its inputs.
      constant: returns the value that stands for a literal or a constant.
      eqns: equations to run in place of the jaxpr's own.
    """
    consts = getattr(jaxpr, "consts", None) or [None] * len(opened(jaxpr).constvars)
    jaxpr = opened(jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, consts), *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [constant(atom.val) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns if eqns is None else eqns:
        values.update(zip(eqn.outvars, step(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(eqn: Equation, inputs: Sequence[Any]) -> list[Any]:
    """Runs an equation unchanged, and returns the list of its outputs."""
    outputs = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def in_context(step: Step) -> Step:
    """Wraps `step` so that it runs under each equation's own name scope, source line and settings."""

    def run(eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
            return step(eqn, inputs)

    return run


def has_effects(eqn: Equation) -> bool:
    """Whether an equation has side effects, declared or not."""
    return bool(eqn.effects) or hides_effects(eqn)


def hides_effects(eqn: Equation) -> bool:
    """Whether this is the scan of `jax_scan3`, which does not declare that it writes the `Ref`s of its carry."""
    return eqn.primitive.name == _HIGH_LEVEL and any(isinstance(x.aval, jax.ref.AbstractRef) for x in eqn.invars)


def without_dead_code(closed: Any) -> Any:
    """Returns a jaxpr with the same inputs and outputs, and where that is safe only the equations that they need."""
    if any(map(hides_effects, equations(closed))):
        return closed
    if ClosedJaxpr is Jaxpr:  # since jax 0.11
        return partial_eval.dce_jaxpr(closed, True, instantiate=True)[0]
    jaxpr = partial_eval.dce_jaxpr(opened(closed), [True] * len(outputs(closed)), True)[0]
    return ClosedJaxpr(jaxpr, getattr(closed, "consts", []))


def needed_inputs(jaxpr: Any, outputs: Sequence[bool]) -> list[bool]:
    """Returns, for each input, whether any of the marked outputs depends on it."""
    return list(partial_eval.dce_jaxpr(opened(jaxpr), outputs)[1])


@dataclasses.dataclass(frozen=True)
class Call:
    """A `jit`, `checkpoint`, `custom_jvp` or `custom_vjp`, as `kind` says, which runs one body on all the inputs."""

    kind: str
    body: Any


@dataclasses.dataclass(frozen=True)
class Scan:
    """A `scan`. Its inputs are `constants` constants, then a carry of `carried` values, then what is scanned over."""

    body: Any
    constants: int
    carried: int
    length: int


@dataclasses.dataclass(frozen=True)
class While:
    """A `while` loop. Its inputs are the condition's constants, then the body's, then the carry."""

    condition: Any
    body: Any
    condition_constants: int
    body_constants: int


@dataclasses.dataclass(frozen=True)
class Cond:
    """A `cond` or `switch`. Its inputs are the branch's index, and then the operands of every branch."""

    branches: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class ShardMap:
    """A `shard_map`. `options` holds the keyword arguments of `jax.shard_map`, apart from `in_specs`."""

    body: Any
    in_specs: tuple[Any, ...]
    options: Mapping[str, Any]


def shard_map(eqn: Equation) -> ShardMap | None:
    """Describes a `shard_map` equation, and returns None for any other."""
    if eqn.primitive.name != "shard_map":
        return None
    params = eqn.params
    options = {name: params[name] for name in ("mesh", "out_specs", "check_vma")}
    return ShardMap(params["jaxpr"], params["in_specs"], options | {"axis_names": params["newly_manual_axes"]})


def constraint(eqn: Equation) -> Any:
    """Returns the sharding that a constraint or a `reshard` puts on its operand, and None for other equations."""
    key = {"sharding_constraint": "sharding", "reshard": "dst_sharding"}.get(eqn.primitive.name)
    return key and eqn.params[key]


_CALLS = {
    "jit": ("jit", "jaxpr"),
    "closed_call": ("jit", "call_jaxpr"),
    "eval_jaxpr": ("jit", "call_jaxpr"),
    "fusion": ("jit", "reference"),
    "remat2": ("checkpoint", "jaxpr"),
    "custom_jvp_call": ("custom_jvp", "call_jaxpr"),
    "custom_vjp_call": ("custom_vjp", "call_jaxpr"),
}
_HIGH_LEVEL = "call_hi_primitive"
_HIGH_LEVEL_KINDS = {
    "Scan3": "scan",
    "RematTraced": "checkpoint",
    "CustomJVPTraced": "custom_jvp",
    "CustomVJPTraced": "custom_vjp",
}


def control_flow(eqn: Equation) -> Call | Scan | While | Cond | None:
    """Describes an equation whose bodies a rewrite may enter and build again, and returns None for any other."""
    name = eqn.primitive.name
    params = eqn.params
    if name == _HIGH_LEVEL:
        return _high_level_flow(eqn)
    if name in _CALLS and _CALLS[name][1] in params:
        return Call(_CALLS[name][0], params[_CALLS[name][1]])
    if name == "scan":
        if "ft_in" in params:  # since jax 0.11
            constants, carried, _ = map(len, params["ft_in"].unpack())
        else:
            constants = params["num_consts"]
            carried = params["num_carry"]
        return Scan(params["jaxpr"], constants, carried, params["length"])
    if name == "while":
        return While(params["cond_jaxpr"], params["body_jaxpr"], params["cond_nconsts"], params["body_nconsts"])
    # A choice by platform must stay as it is, so that only one of its branches is lowered.
    if name == "cond" and not params.get("branches_platforms"):
        return Cond(tuple(params["branches"]))
    return None


def params(eqn: Equation) -> Mapping[str, Any]:
    """Returns an equation's parameters, also for one of JAX's high-level primitives, which holds them itself."""
    found: Mapping[str, Any] = eqn.params["_prim"].params if eqn.primitive.name == _HIGH_LEVEL else eqn.params
    return found


def _high_level_flow(eqn: Equation) -> Call | Scan | None:
    """Describes an equation from `jax_scan3`, `jax_remat3` or their like. Such a scan keeps its carry in `Ref`s."""
    kind = _HIGH_LEVEL_KINDS.get(type(eqn.params["_prim"]).__name__)
    if kind is None:
        return None
    prim_params = params(eqn)
    body = prim_params["traced"].jaxpr if "traced" in prim_params else prim_params["jaxpr"]
    if (len(body.in_avals), len(body.out_avals)) != (len(eqn.invars), len(eqn.outvars)):
        return None
    if kind != "scan":
        return Call(kind, body)
    is_scanned = list(prim_params["extensives"])
    return Scan(body, is_scanned.count(False), 0, prim_params["length"]) if is_scanned == sorted(is_scanned) else None


def plain_body(eqn: Equation) -> tuple[Any, bool]:
    """Returns the jaxpr that a call does nothing but run, or None, and whether the call has a custom derivative."""
    flow = control_flow(eqn)
    if flow is None and eqn.primitive.name == _HIGH_LEVEL:
        return getattr(executed_flow(eqn), "body", None), True
    if not isinstance(flow, Call) or flow.kind == "checkpoint" or is_sharded_jit(eqn):
        return None, False
    return flow.body, flow.kind != "jit"


def is_sharded_jit(eqn: Equation) -> bool:
    """Whether an equation is a `jit` with `in_shardings` or `out_shardings`."""
    return any(sharding is not None for side in shardings(eqn) for sharding in side)


@dataclasses.dataclass(frozen=True)
class Inline:
    """A body that computes an equation's outputs from the inputs at `operands`, on each of `copies` devices."""

    body: Any
    operands: Sequence[int]
    copies: int = 1


def executed_flow(eqn: Equation) -> Inline | Scan | While | Cond | None:
    """Like `control_flow`, but also opens the bodies that a rewrite has to leave alone, to show what will run."""
    name = eqn.primitive.name
    params = eqn.params
    all_inputs = range(len(eqn.invars))
    if flow := control_flow(eqn):
        return Inline(flow.body, all_inputs) if isinstance(flow, Call) else flow
    if name == "cond":
        platform = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
        choices = zip(params["branches"], params["branches_platforms"], strict=True)
        return next(
            (Inline(body, all_inputs[1:]) for body, names in choices if names is None or platform in names), None
        )
    if name == "shard_map":
        axes = params.get("newly_manual_axes", params.get("manual_axes"))
        return Inline(params["jaxpr"], all_inputs, math.prod(params["mesh"].shape[axis] for axis in axes))
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        return Inline(params["jaxprs"].solve, [*all_inputs[first : first + lengths.solve], *all_inputs[sum(lengths) :]])
    # Since jax 0.11, some of jax.numpy stays whole until it is lowered.
    if name == _HIGH_LEVEL and all(isinstance(x.aval, jax.core.ShapedArray) for x in eqn.invars):
        shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars]
        traced: Any = jax.jit(lambda *inputs: bind(eqn, inputs)).trace(*shapes)
        return Inline(traced.lojax.jaxpr, all_inputs)
    if eqn.primitive is rounding.primitive:
        weight = jax.ShapeDtypeStruct(eqn.invars[0].aval.shape, eqn.invars[0].aval.dtype)
        return Inline(rounding.arithmetic.trace(weight, **params).jaxpr, all_inputs)
    bodies = [x for x in params.values() if isinstance(x, Jaxpr | ClosedJaxpr)] if name in _WRAPPERS else []
    if len(bodies) == 1:
        fits = len(opened(bodies[0]).invars) == len(eqn.invars) and len(outputs(bodies[0])) == len(eqn.outvars)
        return Inline(bodies[0], all_inputs) if fits else None
    return None


_WRAPPERS = {
    "call",
    "composite",
    "custom_partitioning",
    "custom_vmap_call",
    "run_state",
    "xla_metadata_call",
}


def donated_inputs(jaxpr: Any) -> set[int]:
    """Returns the inputs that are donated to a jitted function in the jaxpr, and that nothing reads afterwards."""
    donated: set[int] = set()
    for eqn in opened(jaxpr).eqns:
        donated -= set(map(id, eqn.invars))
        donated.update(map(id, itertools.compress(eqn.invars, eqn.params.get("donated_invars", ()))))
    donated -= set(map(id, outputs(jaxpr)))
    return {number for number, var in enumerate(opened(jaxpr).invars) if id(var) in donated}


def shardings(eqn: Equation) -> tuple[list[Any], list[Any]]:
    """Returns the shardings that a `jit` puts on its inputs, and those on its outputs. None stands for none."""

    def given(key: str, count: int) -> list[Any]:
        return [x if isinstance(x, jax.sharding.Sharding) else None for x in eqn.params.get(key, [None] * count)]

    return given("in_shardings", len(eqn.invars)), given("out_shardings", len(eqn.outvars))


def is_split(sharding: Any) -> bool:
    """Whether a sharding, or None, gives different devices different parts of an array."""
    if isinstance(sharding, jax.NamedSharding):  # Its mesh may be abstract, and an axis may be left to XLA.
        return any(sharding.mesh.shape.get(axis, 1) > 1 for axis in jax.tree.leaves(list(sharding.spec)))
    return sharding is not None and not sharding.is_fully_replicated


def passed_through(flow: Call | Scan | While | Cond | None) -> dict[int, int]:
    """Maps each output that is one of the inputs, unchanged, to that input. NNX returns all its state like this."""
    if not isinstance(flow, Scan) and not (isinstance(flow, Call) and flow.kind in ("jit", "checkpoint")):
        return {}

    def step(eqn: Equation, inputs: list[int | None]) -> list[int | None]:
        inner = passed_through(control_flow(eqn)) if any(x is not None for x in inputs) else {}
        return [inputs[inner[i]] if i in inner else None for i in range(len(eqn.outvars))]

    origins = walk(flow.body, range(len(opened(flow.body).invars)), step, lambda _: None)
    found = {output: origin for output, origin in enumerate(origins) if origin is not None}
    if isinstance(flow, Call):
        return found
    first_scanned = flow.constants + flow.carried
    # A carry must come back in its own position, and a stacked output must be a scanned input.
    return {
        output: origin
        for output, origin in found.items()
        if (origin == flow.constants + output if output < flow.carried else origin >= first_scanned)
    }


def cut(values: Sequence[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits a sequence into three lists, of which the first two have these lengths."""
    return list(values[:first]), list(values[first : first + second]), list(values[first + second :])


def outputs(jaxpr: Any) -> Sequence[Any]:
    """Returns the output variables and literals of an open or closed jaxpr."""
    return list(opened(jaxpr).outvars)


def equations(jaxpr: Any) -> Iterator[Equation]:
    """Yields every equation of a jaxpr, including those in the bodies of others."""
    for eqn in opened(jaxpr).eqns:
        yield eqn
        yield from within(eqn)


def within(eqn: Equation) -> Iterator[Equation]:
    """Yields every equation in the bodies of an equation, at any depth."""
    flow = _high_level_flow(eqn) if eqn.primitive.name == _HIGH_LEVEL else None
    for inner in [flow.body] if flow else jaxprs_in_params(eqn.params):
        yield from equations(inner)
