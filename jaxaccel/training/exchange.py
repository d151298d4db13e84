"""Averaging a whole tree over the workers within a budget of bytes."""

import bisect
import collections
import dataclasses
import functools
import importlib
import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp

from jaxaccel.display.terminal import warn
from jaxaccel.formats import trees
from jaxaccel.training.compressor import Compressor, Round, Shape, total_size
from jaxaccel.training.sites import Site, Spec
from jaxaccel.training.workers import STATIC_ARGS_HINT, Workers

MethodName = Literal["powersgd", "topk", "ternary", "vsa", "rotated"]
"""The built-in methods. Each is named after its file in `methods/`."""

METHODS: dict[str, type[Compressor]] = {
    name: importlib.import_module(f"jaxaccel.training.methods.{name}").COMPRESSOR for name in get_args(MethodName)
}
Method = MethodName | type[Compressor]
Values = dict[str, jax.Array]
"""The leaves of a tree, by their paths."""

_PACKET = 256
"""So many words fit one packet of any network, so compressing them saves nothing."""


def check_fraction(name: str, value: Any, *, zero: bool = False) -> None:
    """Raises unless `value` is a static number in (0, 1], or in [0, 1] with `zero`."""
    if isinstance(value, jax.Array):
        raise TypeError(f"{name} shapes the program, so it must be a static number and no array; {STATIC_ARGS_HINT}")
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not (0 < float(value) <= 1 or (zero and value == 0)):
        raise ValueError(f"{name} must lie in {'[' if zero else '('}0, 1], not {value!r}")


def compressor_for(method: object) -> type[Compressor]:
    """Returns the class for a user's `method=`, or raises `ValueError`."""
    if isinstance(method, type) and issubclass(method, Compressor):
        return method
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}, or a subclass of Compressor")
    return METHODS[method]


def name_of(method: Method) -> str:
    """Returns a method's name for messages and reports."""
    return method if isinstance(method, str) else method.__qualname__


@dataclasses.dataclass(frozen=True)
class Budget:
    """What a device may send in one exchange: `ratio` of its shards' float32 bytes, for each of `steps` steps.

    Attributes:
      ratio: as for `compress_gradients`.
      method: as for `compress_gradients`.
      dense: globs for the paths that are sent uncompressed.
      steps: the number of training steps that one exchange serves.
    """

    ratio: float
    method: Method
    dense: tuple[str, ...]
    steps: int = 1

    def __post_init__(self) -> None:
        check_fraction("ratio", self.ratio)
        compressor_for(self.method)

    def fit(self, values: Values, site: Site, workers: int) -> "Exchange":
        """Plans the exchange of one worker's values among so many workers, or raises if they cannot fit."""
        method = compressor_for(self.method)
        specs = {path: site.spec(path, x) for path, x in values.items()}
        unsharded_shapes = {path: x.shape for path, x in values.items()}
        if method._across_shards:
            shapes = unsharded_shapes
        else:
            if method.init is not Compressor.init:  # A method with state gets whole arrays.
                specs = {path: ((),) * x.ndim for path, x in values.items()}
            shapes = {path: site.shard_shape(x.shape, specs[path]) for path, x in values.items()}
        complex_paths = {path for path, x in values.items() if jnp.iscomplexobj(x)}
        sizes = {path: math.prod(shape) * (2 if path in complex_paths else 1) for path, shape in shapes.items()}
        total_values = sum(sizes.values())
        dense = complex_paths.union(*(trees.matching(rule, list(shapes)) for rule in self.dense))
        if self.ratio * self.steps >= 1 - 1e-9 or not total_values:
            return Exchange()
        compressible = {path: shape for path, shape in shapes.items() if path not in dense}
        # A code mixes neighbouring values, so only leaves that are replicated over the same axes may share one.
        group_of = {path: () if method._across_shards else site.replicated_axes(specs[path]) for path in compressible}

        def plan(words: int) -> Groups | None:
            # Each step also sends the one word that says whether it is finite.
            reserved = self.steps + sum(sizes[path] for path in dense)
            return _plan(compressible, group_of, words - reserved, method, workers)

        if (groups := plan(int(self.ratio * self.steps * total_values + 1e-6))) is not None:
            return Exchange(groups, specs)
        min_words = bisect.bisect_left(range(total_values), True, key=lambda words: plan(words) is not None)
        min_ratio = min_words / total_values / self.steps
        unit = 10.0 ** (math.floor(math.log10(min_ratio)) - 2)
        problem = f"{name_of(self.method)} cannot fit {total_values} values"
        if shapes != unsharded_shapes:
            problem += " on each device"
        if self.dense:
            problem += " with these dense rules"
        problem += f" into ratio={self.ratio:g}"
        if complex_paths:
            problem += ", as complex ones go whole"
        problem += f"; the smallest ratio possible is {math.ceil(min_ratio / unit - 1e-9) * unit:.3g}"
        if total_values <= _PACKET and all(len(shape) < 2 for shape in shapes.values()):
            warn(f"{problem}. These few biases fit one packet, so they are sent whole.")
            return Exchange()
        if self.method == "powersgd":
            # The factors of a narrow matrix, such as an adapter's, are nearly as large as it is.
            problem += "; for narrow matrices, try method='ternary'"
        raise ValueError(problem)


Groups = dict[tuple[str, ...], Compressor]
"""The compressor for each set of paths."""


def _plan(
    shapes: Mapping[str, Shape], group_of: Mapping[str, Any], words: int, method: type[Compressor], workers: int
) -> Groups | None:
    """Chooses the leaves to compress and fits their compressors. Returns None if the words are too few."""
    sizes = {path: math.prod(shape) for path, shape in shapes.items()}
    if words < 0:
        return None
    # Biases and norms go uncompressed if that is cheap. So do the smallest leaves, with words the method cannot use.
    vectors = {path for path, shape in shapes.items() if len(shape) < 2}
    uncompressed = vectors if sum(sizes[path] for path in vectors) <= words // 4 else set()
    compressed_size = sum(size for path, size in sizes.items() if path not in uncompressed)
    spare = words - sum(sizes[path] for path in uncompressed)
    for path in sorted(sizes.keys() - uncompressed, key=lambda path: (sizes[path], path)):
        if spare - sizes[path] >= method.saturation * (compressed_size - sizes[path]):
            uncompressed = uncompressed | {path}
            compressed_size -= sizes[path]
            spare -= sizes[path]
    for skipped, budget in ((uncompressed, spare), (set(), words)):
        groups = collections.defaultdict[Any, dict[str, Shape]](dict)
        for path in shapes:
            if path not in skipped:
                groups[group_of[path]][path] = shapes[path]
        if (fitted := _fit_groups(list(groups.values()), budget, method, workers)) is not None:
            return fitted
    return None


def _fit_groups(groups: list[dict[str, Shape]], words: int, method: type[Compressor], workers: int) -> Groups | None:
    """Fits each group to its proportional share of the words, or as many more as it needs, from the smallest on."""
    fitted = {}
    remaining_size = sum(total_size(list(group.values())) for group in groups)
    for group in sorted(groups, key=lambda group: total_size(list(group.values()))):
        shapes = list(group.values())
        share = words * total_size(shapes) // remaining_size
        fit = functools.partial(method.fit, shapes)
        if not (compressor := fit(share, workers)):
            share = bisect.bisect_left(range(words + 1), True, lo=share, key=lambda n: bool(fit(n, workers)))
            if share > words or not (compressor := fit(share, workers)):
                return None
        fitted[tuple(group)] = compressor
        words -= share
        remaining_size -= total_size(shapes)
    return fitted


@dataclasses.dataclass(frozen=True)
class Exchange:
    """A plan that sends each group's leaves through its compressor, and all other leaves uncompressed.

    A compressor that has state is always the only one, so there is one state for the whole exchange.
    """

    groups: Groups = dataclasses.field(default_factory=dict)
    specs: Mapping[str, Spec] = dataclasses.field(default_factory=dict)

    @property
    def paths(self) -> list[str]:
        """The paths of the leaves that are compressed."""
        return [path for paths in self.groups for path in paths]

    def init(self, seed: Any) -> tuple[jax.Array, ...]:
        """Returns the compressor's first state, which is empty for most methods."""
        return sum((compressor.init(jax.random.key(seed)) for compressor in self.groups.values()), ())

    def mean(self, values: Values, state: Any, round: Round) -> tuple[Values, Values, Any]:
        """Returns the estimated mean, the error of each of this worker's compressed leaves, and the next state."""
        if not self.groups:
            return round.workers.mean(values), {}, state

        def on_device(workers: Workers, shards: Values, shared: Any) -> tuple[Values, Values, Any]:
            state, number, key = shared
            return self._mean_of_shards(shards, state, Round(workers, number, key, round.feedback))

        values = {path: x.astype(full_precision(x)) for path, x in values.items()}
        means, errors, state = round.site.on_shards(on_device, self.specs, values, (state, round.number, round.key))
        return means, {path: errors[path] for path in self.paths}, state

    def _mean_of_shards(self, shards: Values, state: Any, round: Round) -> tuple[Values, Values, Any]:
        means: Values = {}
        errors = {path: jnp.zeros_like(x) for path, x in shards.items()}
        for paths, compressor in self.groups.items():
            group_round = dataclasses.replace(round, specs=[self.specs[path] for path in paths])
            group_means, group_errors, state = compressor.mean([shards[path] for path in paths], state, group_round)
            means.update(zip(paths, group_means, strict=True))
            errors.update(zip(paths, group_errors, strict=True))
        # A budget for the whole site counts a replicated leaf once, so it must be sent once.
        is_for_site = any(compressor._across_shards for compressor in self.groups.values())
        for path in [path for path in shards if path not in means]:
            x = shards[path]
            means[path] = round.site.mean(x, self.specs[path]) if is_for_site else round.workers.mean(x)
        return means, errors, state


def full_precision(x: Any) -> Any:
    """Returns the dtype in which a leaf is exchanged, and in which its compression error is kept."""
    return jnp.complex64 if jnp.iscomplexobj(x) else jnp.float32
