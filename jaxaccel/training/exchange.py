"""Averaging a whole tree over the workers within a budget of bytes."""

import bisect
import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxaccel.formats import trees
from jaxaccel.training.codes import Ternary, TopK
from jaxaccel.training.compressor import Compressor, Round, Shape
from jaxaccel.training.powersgd import PowerSGD
from jaxaccel.training.sketch import Sketch
from jaxaccel.training.workers import STATIC, Workers, all_finite, freely

METHODS: dict[str, type[Compressor]] = {"powersgd": PowerSGD, "topk": TopK, "ternary": Ternary, "vsa": Sketch}
Values = dict[str, jax.Array]

_PACKET = 256
"""Words that any network sends at once."""


def check_share(name: str, value: object, *, zero: bool = False) -> None:
    if isinstance(value, jax.Array):
        raise TypeError(f"{name} shapes the program, so it must be a static number and no array; {STATIC}")
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not (0 < float(value) <= 1 or (zero and value == 0))
    ):
        raise ValueError(f"{name} must lie in {'[' if zero else '('}0, 1], not {value!r}")


def check_method(method: object) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")


def by_path(tree: Any) -> Values:
    """The leaves that have values. A state that is kept like this has no boxes and nothing empty to trouble Orbax."""
    values = {}
    for path, leaf in zip(trees.paths(tree), trees.flatten(tree)[0], strict=True):
        leaf = jnp.asarray(leaf) if isinstance(leaf, float) else leaf
        if trees.is_packed(leaf) or not trees.is_array(leaf) or not jnp.issubdtype(leaf.dtype, jnp.floating):
            kind = "packed" if trees.is_packed(leaf) else getattr(leaf, "dtype", f"a {type(leaf).__name__}")
            raise TypeError(f"{path} is {kind}, and only arrays of real floats can be averaged; leave it out")
        if path in values:
            raise ValueError(f"two parameters have the path {path!r}; rename one of their keys")
        if math.prod(jnp.shape(leaf)):
            values[path] = leaf
    return dict(sorted(values.items()))


@dataclasses.dataclass(frozen=True)
class Budget:
    """What a worker may send in one exchange: `ratio` of the float32 bytes, for each of `steps` steps."""

    ratio: float
    method: str
    dense: tuple[str, ...]
    steps: int = 1

    def __post_init__(self) -> None:
        check_share("ratio", self.ratio)
        check_method(self.method)

    def fit(self, shapes: Mapping[str, Shape], workers: int) -> "Exchange":
        sizes = {path: math.prod(shape) for path, shape in shapes.items()}
        whole = sum(sizes.values())
        free = set(shapes).difference(*(trees.matching(rule, list(shapes)) for rule in self.dense))
        if self.ratio * self.steps >= 1 - 1e-9 or not whole:
            return Exchange((), None)

        def plan(words: int) -> Exchange | None:
            # Each step also sends the one word that says whether it is finite.
            words -= self.steps + whole - sum(sizes[path] for path in free)
            return _plan({path: shapes[path] for path in shapes if path in free}, words, METHODS[self.method], workers)

        if exchange := plan(int(self.ratio * self.steps * whole + 1e-6)):
            return exchange
        least = bisect.bisect_left(range(whole), True, key=lambda words: plan(words) is not None) / whole / self.steps
        unit = 10.0 ** (math.floor(math.log10(least)) - 2)
        problem = (
            f"{self.method} cannot fit {whole} values{' with these dense rules' if self.dense else ''} into "
            f"ratio={self.ratio:g}; the smallest ratio possible is {math.ceil(least / unit - 1e-9) * unit:.3g}"
        )
        if whole <= _PACKET and all(len(shape) < 2 for shape in shapes.values()):
            warnings.warn(f"{problem}. These few biases fit one packet, so they are sent whole.", stacklevel=2)
            return Exchange((), None)
        raise ValueError(problem)


def _plan(shapes: Mapping[str, Shape], words: int, method: type[Compressor], workers: int) -> "Exchange | None":
    sizes = {path: math.prod(shape) for path, shape in shapes.items()}
    if not shapes:
        return Exchange((), None) if words >= 0 else None
    # Biases and norms go whole if that is cheap, and then the smallest leaves, with what the method cannot use.
    vectors = {path for path, shape in shapes.items() if len(shape) < 2}
    whole = vectors if sum(sizes[path] for path in vectors) <= words // 4 else set()
    left, spare = (
        sum(size for path, size in sizes.items() if path not in whole),
        words - sum(map(sizes.__getitem__, whole)),
    )
    for path in sorted(sizes.keys() - whole, key=lambda path: (sizes[path], path)):
        if spare - sizes[path] >= method.saturation * (left - sizes[path]):
            whole, left, spare = whole | {path}, left - sizes[path], spare - sizes[path]
    for skipped, budget in ((whole, spare), (set(), words)):
        paths = tuple(path for path in shapes if path not in skipped)
        if not paths:
            return Exchange((), None)
        if compressor := method.fit([shapes[path] for path in paths], budget, workers):
            return Exchange(paths, compressor)
    return None


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The leaves at `paths` go through `compressor`, and the others whole."""

    paths: tuple[str, ...]
    compressor: Compressor | None

    def init(self, seed: Any) -> tuple[jax.Array, ...]:
        return self.compressor.init(jax.random.key(seed)) if self.compressor else ()

    def mean(self, values: Values, state: Any, round: Round) -> tuple[Values, Values, Any]:
        """The estimated mean, what this worker's compressed leaves lost, and the next state."""
        if self.compressor is None:
            return round.workers.mean(values), {}, state
        values = {path: x.astype(jnp.float32) for path, x in values.items()}
        chosen = [values[path] for path in self.paths]
        compressor = self.compressor

        def mean(chosen: Any, state: Any, number: jax.Array, key: jax.Array) -> Any:
            return compressor.mean(chosen, state, dataclasses.replace(round, number=number, key=key))

        means, lost, state = freely(mean, like=(chosen, chosen, state))(chosen, state, round.number, round.key)
        rest = round.workers.mean({path: values[path] for path in values.keys() - self.paths})
        return rest | dict(zip(self.paths, means, strict=True)), dict(zip(self.paths, lost, strict=True)), state


def finite_everywhere(tree: Any, workers: Workers) -> jax.Array:
    return workers.sum(workers.own(1 - all_finite(tree).astype(jnp.float32))) == 0


def check_unsummed(grads: Values, shapes: Mapping[str, Shape], workers: Workers) -> None:
    """Raises for gradients that are not each worker's own. `shapes` holds those of the parameters that are known."""
    for path, grad in grads.items():
        if workers.mesh is not None:
            expected = (workers.count, *shapes.get(path, grad.shape[1:]))
            if grad.shape != expected:
                raise ValueError(
                    f"the gradient of {path} is {list(grad.shape)}, not {list(expected)} with one for each worker, so "
                    "it was summed already and nothing would be saved. Take it with worker_value_and_grad, and put "
                    "optax.MultiSteps after this transformation, not around it."
                )
        elif workers.axis is not None and workers.varies(workers.index) and not workers.varies(grad):
            raise ValueError(
                f"the gradient of {path} does not vary over {workers.axis!r}, so it was summed already and nothing "
                f"would be saved. Differentiate at jax.lax.pcast(params, {workers.axis!r}, to='varying')."
            )
        elif grad.shape != shapes.get(path, grad.shape):
            raise ValueError(
                f"the gradient of {path} is {list(grad.shape)}, not {list(shapes[path])}; for those of "
                "worker_value_and_grad, give mesh="
            )


def start(params: Any, budget: Budget, workers: Workers) -> tuple[Values, "Exchange"]:
    """For `init`: float32 zeros in the shape of each leaf, and the plan."""
    if workers.axis is None and jax.device_count() > 1:
        warnings.warn(
            "with neither mesh nor axis_name, gradients are compressed after JAX has summed them over the devices, "
            "so nothing is saved",
            stacklevel=3,
        )
    leaves = by_path(params)
    if split := next((path for path, x in leaves.items() if workers.splits(x)), None):
        warnings.warn(f"{split} is sharded over the workers, so each step gathers it, uncompressed", stacklevel=3)
    zeros = {path: jnp.zeros_like(x, jnp.float32) for path, x in leaves.items()}
    # Outside the caller's shard_map the number of workers is not known yet, and one needs the least.
    return zeros, budget.fit(shapes_of(zeros), 1 if workers.mesh is None else workers.count)


def transformation(init: Callable[..., Any], update: Callable[..., Any]) -> optax.GradientTransformationExtraArgs:
    """With `update` jitted, because a `shard_map` would compile on each eager call."""
    jitted = jax.jit(update)

    def call(grads: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        # An Equinox model has functions among its leaves, and an extra argument may be one.
        params, arrays = jax.tree.map(lambda x: None if callable(x) else x, (params, extra))
        is_plain = len(jax.tree.leaves(arrays)) == len(jax.tree.leaves(extra))
        return (jitted if is_plain else update)(grads, state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, call)


def shapes_of(values: Values) -> dict[str, Shape]:
    return {path: jnp.shape(x) for path, x in values.items()}


def as_tree(like: Any, values: Values, workers: Workers) -> Any:
    """`values` in the structure and dtypes of the gradients `like`."""
    leaves, structure = trees.flatten(like)
    lead = workers.mesh is not None
    return structure.unflatten(
        [
            values[path].astype(x.dtype) if path in values else jnp.zeros(x.shape[lead:], x.dtype)
            for path, x in zip(trees.paths(like), leaves, strict=True)
        ]
    )
