"""Averaging a whole tree over the workers within a budget of bytes."""

import bisect
import collections
import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.display.terminal import warn
from jaxaccel.formats import trees
from jaxaccel.training.codes import Ternary, TopK
from jaxaccel.training.compressor import Compressor, Round, Shape, total
from jaxaccel.training.powersgd import PowerSGD
from jaxaccel.training.rotated import Rotated
from jaxaccel.training.sites import Site, Spec
from jaxaccel.training.sketch import Sketch
from jaxaccel.training.workers import STATIC, Workers

METHODS: dict[str, type[Compressor]] = {
    "powersgd": PowerSGD,
    "topk": TopK,
    "ternary": Ternary,
    "vsa": Sketch,
    "rotated": Rotated,
}
Method = str | type[Compressor]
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


def compressor_for(method: object) -> type[Compressor]:
    if isinstance(method, type) and issubclass(method, Compressor):
        return method
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}, or a subclass of Compressor")
    return METHODS[method]


def name_of(method: Method) -> str:
    return method if isinstance(method, str) else method.__qualname__


@dataclasses.dataclass(frozen=True)
class Budget:
    """What a device may send in one exchange: `ratio` of its shards' float32 bytes, for each of `steps` steps."""

    ratio: float
    method: Method
    dense: tuple[str, ...]
    steps: int = 1

    def __post_init__(self) -> None:
        check_share("ratio", self.ratio)
        compressor_for(self.method)

    def fit(self, values: Values, site: Site, workers: int) -> "Exchange":
        """Plans the exchange of one worker's values among so many workers."""
        method = compressor_for(self.method)
        specs = {path: site.spec(path, x) for path, x in values.items()}
        if method._across_shards:
            shapes = {path: x.shape for path, x in values.items()}
        else:
            specs = specs if method.init is Compressor.init else {path: ((),) * x.ndim for path, x in values.items()}
            shapes = {path: site.shard_shape(x.shape, specs[path]) for path, x in values.items()}
        complex_paths = {path for path, x in values.items() if jnp.iscomplexobj(x)}
        sizes = {path: math.prod(shape) * (2 if path in complex_paths else 1) for path, shape in shapes.items()}
        whole = sum(sizes.values())
        dense = complex_paths.union(*(trees.matching(rule, list(shapes)) for rule in self.dense))
        if self.ratio * self.steps >= 1 - 1e-9 or not whole:
            return Exchange()
        free = {path: shape for path, shape in shapes.items() if path not in dense}
        # A code mixes neighbouring values, so only those go together that are the same on the same devices.
        group_of = {path: () if method._across_shards else site.copies(specs[path]) for path in free}

        def plan(words: int) -> Groups | None:
            # Each step also sends the one word that says whether it is finite.
            return _plan(free, group_of, words - self.steps - sum(sizes[path] for path in dense), method, workers)

        if (groups := plan(int(self.ratio * self.steps * whole + 1e-6))) is not None:
            return Exchange(groups, specs)
        least = bisect.bisect_left(range(whole), True, key=lambda words: plan(words) is not None) / whole / self.steps
        unit = 10.0 ** (math.floor(math.log10(least)) - 2)
        problem = f"{name_of(self.method)} cannot fit {whole} values"
        problem += " on each device" * (shapes != {path: x.shape for path, x in values.items()})
        problem += " with these dense rules" * bool(self.dense)
        problem += f" into ratio={self.ratio:g}" + ", as complex ones go whole" * bool(complex_paths)
        problem += f"; the smallest ratio possible is {math.ceil(least / unit - 1e-9) * unit:.3g}"
        if whole <= _PACKET and all(len(shape) < 2 for shape in shapes.values()):
            warn(f"{problem}. These few biases fit one packet, so they are sent whole.")
            return Exchange()
        # The factors of a narrow matrix, such as an adapter's, are nearly as large as it is.
        raise ValueError(problem + "; for narrow matrices, try method='ternary'" * (self.method == "powersgd"))


Groups = dict[tuple[str, ...], Compressor]
"""The compressor for each set of paths."""


def _plan(
    shapes: Mapping[str, Shape], group_of: Mapping[str, Any], words: int, method: type[Compressor], workers: int
) -> Groups | None:
    sizes = {path: math.prod(shape) for path, shape in shapes.items()}
    if words < 0:
        return None
    # Biases and norms go whole if that is cheap, and then the smallest leaves, with what the method cannot use.
    vectors = {path for path, shape in shapes.items() if len(shape) < 2}
    whole = vectors if sum(sizes[path] for path in vectors) <= words // 4 else set()
    left = sum(size for path, size in sizes.items() if path not in whole)
    spare = words - sum(sizes[path] for path in whole)
    for path in sorted(sizes.keys() - whole, key=lambda path: (sizes[path], path)):
        if spare - sizes[path] >= method.saturation * (left - sizes[path]):
            whole = whole | {path}
            left -= sizes[path]
            spare -= sizes[path]
    for skipped, budget in ((whole, spare), (set(), words)):
        groups = collections.defaultdict[Any, dict[str, Shape]](dict)
        for path in [path for path in shapes if path not in skipped]:
            groups[group_of[path]][path] = shapes[path]
        if (fitted := _fit_groups(list(groups.values()), budget, method, workers)) is not None:
            return fitted
    return None


def _fit_groups(groups: list[dict[str, Shape]], words: int, method: type[Compressor], workers: int) -> Groups | None:
    """Gives each group its share of the words, or as many more as it needs. The largest gets the rest."""
    fitted = {}
    left = sum(total(list(group.values())) for group in groups)
    for group in sorted(groups, key=lambda group: total(list(group.values()))):
        shapes = list(group.values())
        share = words * total(shapes) // left
        fit = functools.partial(method.fit, shapes)
        if not (compressor := fit(share, workers)):
            share = bisect.bisect_left(range(words + 1), True, lo=share, key=lambda n: bool(fit(n, workers)))
            if share > words or not (compressor := fit(share, workers)):
                return None
        fitted[tuple(group)] = compressor
        words -= share
        left -= total(shapes)
    return fitted


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The leaves of each group go through its compressor, and the others whole. Only a lone group can have state."""

    groups: Groups = dataclasses.field(default_factory=dict)
    specs: Mapping[str, Spec] = dataclasses.field(default_factory=dict)

    @property
    def paths(self) -> list[str]:
        """Those of the leaves that are compressed."""
        return [path for paths in self.groups for path in paths]

    def init(self, seed: Any) -> tuple[jax.Array, ...]:
        return sum((compressor.init(jax.random.key(seed)) for compressor in self.groups.values()), ())

    def mean(self, values: Values, state: Any, round: Round) -> tuple[Values, Values, Any]:
        """Returns the estimated mean, what this worker's compressed leaves lost, and the next state."""
        if not self.groups:
            return round.workers.mean(values), {}, state

        def on_device(workers: Workers, shards: Values, shared: Any) -> tuple[Values, Values, Any]:
            state, number, key = shared
            return self._mean_of_shards(shards, state, Round(workers, number, key, round.feedback))

        values = {path: x.astype(full_precision(x)) for path, x in values.items()}
        means, lost, state = round.site.on_shards(on_device, self.specs, values, (state, round.number, round.key))
        return means, {path: lost[path] for path in self.paths}, state

    def _mean_of_shards(self, shards: Values, state: Any, round: Round) -> tuple[Values, Values, Any]:
        means: Values = {}
        lost = {path: jnp.zeros_like(x) for path, x in shards.items()}
        for paths, compressor in self.groups.items():
            own_round = dataclasses.replace(round, specs=[self.specs[path] for path in paths])
            own_means, own_lost, state = compressor.mean([shards[path] for path in paths], state, own_round)
            means.update(zip(paths, own_means, strict=True))
            lost.update(zip(paths, own_lost, strict=True))
        # A budget for the whole site counts a replicated leaf once, so it must be sent once.
        is_for_site = any(compressor._across_shards for compressor in self.groups.values())
        for path in [path for path in shards if path not in means]:
            x = shards[path]
            means[path] = round.site.mean(x, self.specs[path]) if is_for_site else round.workers.mean(x)
        return means, lost, state


def full_precision(x: Any) -> Any:
    """Returns the dtype in which a leaf is exchanged, and in which what it lost is kept."""
    return jnp.complex64 if jnp.iscomplexobj(x) else jnp.float32
