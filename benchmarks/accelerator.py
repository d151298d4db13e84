"""On a GPU or TPU: every Pallas kernel against float64, and its time beside JAX's own dense operation.

It needs only the core dependencies, and no native build. It fails if a kernel is wrong.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxaccel as ja
from benchmarks import harness, shapes
from jaxaccel.kernels.pallas.hints import as_dict
from jaxaccel.kernels.timing import RepeatedCalls

TOLERANCE = 0.01
LIVE = 1500
GOALS = {"ternary": 5, "int4": 3, "q4_k": 3}
"""At one row."""
ONLY_CUBLAS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_gemm_rewrite_size_threshold": 0}


def materialize(case: shapes.Case) -> list:
    def one(number: int, like):
        if like.dtype == jnp.int32:
            return jnp.full(like.shape, LIVE, like.dtype)
        values = jax.random.normal(jax.random.key(number), like.shape)
        return ja.quantize(values, like.format) if isinstance(like, ja.QuantizedArray) else values.astype(like.dtype)

    return [one(number, like) for number, like in enumerate(case.arguments)]


def dense(case: shapes.Case, arguments: list):
    """The peer and its arguments. That for attention gets the live slots alone."""
    if case.operation == "matmul":
        return jnp.matmul, [arguments[0], ja.dequantize(arguments[1]).astype(jnp.bfloat16)]
    if case.operation == "rms_norm":
        return functools.partial(ja.rms_norm, implementation="xla"), arguments
    mask = np.tri(case.rows, LIVE, LIVE - case.rows, bool)
    q, k, v, _ = arguments
    return functools.partial(jax.nn.dot_product_attention, mask=mask[None, None]), [q, k[:, :LIVE], v[:, :LIVE]]


def in_float64(case: shapes.Case, arguments: list) -> np.ndarray:
    x, y, *rest = (np.float64(ja.dequantize(a) if isinstance(a, ja.QuantizedArray) else a) for a in arguments)
    if case.operation == "matmul":
        return x @ y
    if case.operation == "rms_norm":
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * y
    k, v = (a[0, :LIVE].swapaxes(0, 1).repeat(x.shape[2] // y.shape[2], axis=0) for a in (y, rest[0]))
    weights = np.exp(x[0].swapaxes(0, 1) @ k.mT * x.shape[3] ** -0.5) * np.tri(case.rows, LIVE, LIVE - case.rows)
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1)[None]


def measure(case: shapes.Case, args, bandwidth: float) -> dict:
    def repeated(fn, arguments: list, compiler_options=None) -> RepeatedCalls:
        """On copies, so that no call finds its operands in a cache."""
        return RepeatedCalls(fn, [jax.tree.map(jnp.copy, arguments) for _ in range(args.calls)], compiler_options)

    arguments = materialize(case)
    row = {"case": str(case)}
    if args.tune and case.operation == "matmul":
        row["hints"] = " ".join(map(str, as_dict(ja.autotune(*arguments)).values()))
    peer, peer_arguments = dense(case, arguments)
    candidates = {"ours": repeated(case.run, arguments), "XLA": repeated(peer, peer_arguments)}
    if case.operation == "matmul" and jax.default_backend() == "gpu":
        candidates["cuBLAS"] = repeated(peer, peer_arguments, ONLY_CUBLAS)
    expected = in_float64(case, arguments)
    error = float(np.linalg.norm(np.float64(candidates["ours"].result()) - expected) / np.linalg.norm(expected))
    seconds = harness.medians_in_turn({name: calls.seconds for name, calls in candidates.items()}, args.rounds)
    row |= {"error": error, "right": error < TOLERANCE} | {f"{name} us": time * 1e6 for name, time in seconds.items()}
    ours = seconds.pop("ours")
    read = sum(x.nbytes for x in (peer_arguments if case.operation == "attention" else arguments))
    row |= {"speed-up": min(seconds.values()) / ours, "of bandwidth": read / ours / bandwidth}
    if case.operation == "matmul":
        row["goal"] = 0.8 if case.rows > 1 else GOALS.get(arguments[1].format, "")
    print(row, file=sys.stderr, flush=True)
    return row


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of {', '.join(map(str, shapes.cases()))}")
    parser.add_argument("--tune", action="store_true", help="run autotune on each matmul first")
    parser.add_argument("--calls", type=int, default=48, help="in each timed program")
    parser.add_argument("--interpret", action="store_true", help="run on a CPU, where the times mean nothing")
    args = parser.parse_args()
    if jax.default_backend() == "cpu" and not args.interpret:
        parser.error("JAX finds no GPU or TPU")
    if unknown := set(args.cases) - set(map(str, shapes.cases())):
        parser.error(f"there is no case named {', '.join(unknown)}")
    data = jnp.ones(1 << 29, jnp.int32)
    bandwidth = data.nbytes / harness.medians_in_turn({"read": RepeatedCalls(jnp.max, [[data]]).seconds}, 3)["read"]
    rows = [measure(case, args, bandwidth) for case in shapes.cases() if str(case) in args.cases or not args.cases]
    about = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "read GB/s": round(bandwidth / 1e9)}
    harness.report("Pallas kernels", rows, args.json, about)
    if not all(row["right"] for row in rows):
        raise SystemExit("a kernel is wrong")


if __name__ == "__main__":
    main()
