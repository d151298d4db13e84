"""The FLOPs and bytes of one primitive, from its shapes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxaccel.tape.entries import OperationKind
from jaxaccel.tracing.jaxprs import Equation


class Cost(NamedTuple):
    """The cost of one run of an equation. `flops` is None if it is unknown, and `bytes` assumes no fusion."""

    kind: OperationKind
    flops: int | None
    bytes: int


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ELEMENTWISE = _names("""
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    ceil clamp clz complex conj cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma
    fmuladd ge gt igamma igamma_grad_a igammac integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt
    lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma polynomial population_count pow
    reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi xor zeta
""")
_REDUCTIONS = _names("""
    approx_top_k argmax argmin cumlogsumexp cummax cummin cumprod cumsum reduce reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum reduce_xor top_k
""")
_COPIES = _names("""
    broadcast_in_dim broadcast_to concatenate convert_element_type copy device_put imag iota iota_2x32_shape
    lu_pivots_to_permutation pad real rev split stack tile transpose unstack zeros_like
""")
_FREE = _names("""
    after_all axis_index bitcast_convert_type check create_token dce_sink debug_callback debug_print empty empty2
    empty_ref free_ref freeze from_edtype inspect_sharding layout_constraint name new_ref optimization_barrier
    platform_index preduced pvary random_clone random_unwrap random_wrap reduced_vary_cast relayout reshape reshard
    sharding_constraint squeeze stage stop_gradient tie to_edtype vary_unreduced_cast with_memory_space_constraint
    xla_metadata_value
""")
_READS = _names("dynamic_slice gather get slice")
_RANDOM = _names("""
    philox2x32 philox4x32 random_bits random_fold_in random_seed random_split rng_bit_generator rng_uniform
    threefry2x32 threefry4x32
""")
_COLLECTIVES = (
    "all_",
    "pbroadcast",
    "pmax",
    "pmin",
    "ppermute",
    "psum",
    "ragged_all_to_all",
    "reduce_scatter",
    "unreduced_",
)


def _size_of(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", (0,)))  # a token has no shape


def _bytes_of(atom: Any) -> int:
    size = _size_of(atom)
    return size * atom.aval.dtype.itemsize if size else 0  # a token has no dtype


def cost(eqn: Equation) -> Cost:
    """Returns the cost of an equation. A multiply-add is two FLOPs, and any other function of an element is one."""
    name = eqn.primitive.name
    written = sum(map(_bytes_of, eqn.outvars))
    moved = sum(map(_bytes_of, eqn.invars)) + written
    if name in _ELEMENTWISE:
        return Cost("elementwise", _size_of(eqn.outvars[0]), moved)
    if name in _FREE:
        return Cost("data", 0, 0)
    if name in _COPIES:
        return Cost("data", 0, moved)
    if name in _REDUCTIONS:
        return Cost("reduction", _size_of(eqn.invars[0]), moved)
    if name in _READS:
        return Cost("data", 0, moved - _bytes_of(eqn.invars[0]) + written)
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        update = eqn.invars[1 if name == "dynamic_update_slice" else 2]
        if name.startswith("scatter-"):  # such as scatter-add, which also reads what it updates
            return Cost("reduction", _size_of(update), 3 * _bytes_of(update))
        return Cost("data", 0, 2 * _bytes_of(update))
    if name in ("swap", "addupdate"):
        update = eqn.invars[1]
        return Cost("data", _size_of(update) if name == "addupdate" else 0, 3 * _bytes_of(update))
    if name in _RANDOM:
        return Cost("random", sum(map(_size_of, eqn.outvars)), moved)
    if name.startswith(_COLLECTIVES):
        return Cost("collective", 0, moved)
    if name == "packed_matmul":
        return _packed_matmul(eqn)
    if name == "pallas_call" and (estimate := eqn.params.get("cost_estimate")):
        return Cost("custom", int(estimate.flops + estimate.transcendentals), int(estimate.bytes_accessed))
    kind, count_flops = _RULES.get(name, ("custom", None))
    return Cost(kind, int(count_flops(eqn)) if count_flops else None, moved)


def _operand_shape(eqn: Equation, index: int) -> tuple[int, ...]:
    return tuple(eqn.invars[index].aval.shape)


def _dot(eqn: Equation) -> int:
    (contracted, _), _ = eqn.params["dimension_numbers"]
    lhs = _operand_shape(eqn, 0)
    return 2 * _size_of(eqn.outvars[0]) * math.prod(lhs[axis] for axis in contracted)


def _ragged_dot(eqn: Equation) -> int:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    shared = {*contracted, *batch, *numbers.rhs_group_dimensions}
    columns = math.prod(size for axis, size in enumerate(_operand_shape(eqn, 1)) if axis not in shared)
    return 2 * _size_of(eqn.invars[0]) * columns


def _packed_matmul(eqn: Equation) -> Cost:
    """Returns the cost of a matmul with a packed weight. Of a stack, it reads only the layers that it selects."""
    x, codes, scales, exponent, layer = eqn.invars
    (out,) = eqn.outvars
    layers = max(_size_of(exponent), 1)
    weights = (_bytes_of(codes) + _bytes_of(scales)) // layers * min(_size_of(layer), layers)
    return Cost("matmul", 2 * _size_of(out) * x.aval.shape[-1], _bytes_of(x) + weights + _bytes_of(out))


def _attention(eqn: Equation) -> int:
    key_count = _operand_shape(eqn, 1)[1]
    return 4 * _size_of(eqn.invars[0]) * key_count


def _triangular_solve(eqn: Equation) -> int:
    return _size_of(eqn.invars[1]) * _operand_shape(eqn, 0)[-1]


def _windows(eqn: Equation) -> int:
    pooled = eqn.invars[0] if eqn.primitive.name.startswith("select_and_scatter_") else eqn.outvars[0]
    return _size_of(pooled) * math.prod(eqn.params["window_dimensions"])


def _sort(eqn: Equation) -> int:
    length = _operand_shape(eqn, 0)[eqn.params["dimension"]]
    return _size_of(eqn.invars[0]) * max(length - 1, 0).bit_length()


def _fft(eqn: Equation) -> float:
    lengths = eqn.params["fft_lengths"]
    points = math.prod(lengths)
    batch = math.prod(_operand_shape(eqn, 0)[: -len(lengths)])
    is_real = "RFFT" in eqn.params["fft_type"].name
    return (2.5 if is_real else 5) * batch * points * math.log2(points or 1)


def _factorization(multiple: float) -> Callable[[Equation], float]:
    """Returns a rule for a `multiple` of the leading term of an LU factorization's FLOPs (Golub and Van Loan)."""

    def flops(eqn: Equation) -> float:
        shape = _operand_shape(eqn, 0)
        short, long = sorted(shape[-2:])
        return multiple * math.prod(shape[:-2]) * short * short * (long - short / 3)

    return flops


# For each primitive, its kind and a function that counts its FLOPs, or None if shapes do not tell them.
_RULES: dict[str, tuple[OperationKind, Callable[[Equation], float] | None]] = {
    "dot_general": ("matmul", _dot),
    "ragged_dot_general": ("matmul", _ragged_dot),
    "conv_general_dilated": ("matmul", None),  # `ConvolutionCounter` counts it, from the rest of the program
    "attention": ("matmul", _attention),
    "rms_norm": ("reduction", lambda eqn: 4 * _size_of(eqn.invars[0])),
    "sort": ("reduction", _sort),
    "fft": ("linalg", _fft),
    "cholesky": ("linalg", _factorization(0.5)),
    "lu": ("linalg", _factorization(1)),
    "qr": ("linalg", _factorization(4)),
    "triangular_solve": ("linalg", _triangular_solve),
    "eig": ("linalg", None),
    "eigh": ("linalg", None),
    "schur": ("linalg", None),
    "svd": ("linalg", None),
    "random_gamma": ("random", None),
    "random_poisson": ("random", None),
    "reduce_window": ("reduction", _windows),
    "reduce_window_max": ("reduction", _windows),
    "reduce_window_min": ("reduction", _windows),
    "reduce_window_sum": ("reduction", _windows),
    "select_and_gather_add": ("reduction", _windows),
    "select_and_scatter_add": ("reduction", _windows),
}
