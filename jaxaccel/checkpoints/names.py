"""Which tensors of a checkpoint make up each of our parameters, and whether they fit."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping

from jaxaccel.checkpoints.source import abstract_model
from jaxaccel.formats import trees
from jaxaccel.models.config import Config, DecoderConfig
from jaxaccel.models.decoder import Layer
from jaxaccel.models.division import Division
from jaxaccel.models.layers import output_axis

EXPERT = "#"
"""In a name, it stands for the number of each expert."""


@dataclasses.dataclass(frozen=True)
class Names:
    """Maps each of our modules to the checkpoint's modules that are joined to make it, separated by spaces.

    Attributes:
      outer: for the modules outside the layers.
      layer_prefix: what the names in a layer begin with, with `{}` for its number.
      layer: for the modules of a layer.
      experts: for those that differ in a layer with experts.
    """

    outer: Mapping[str, str]
    layer_prefix: str
    layer: Mapping[str, str]
    experts: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def of(self, path: str, has_experts: bool = False) -> list[str]:
        """Returns the names of the tensors of the parameter at `path`."""
        *place, module, leaf = path.split("/")
        ending = "bias" if leaf == "bias" else "weight"
        if not place:
            return [f"{name}.{ending}" for name in self.outer[module].split()]
        modules = self.experts if has_experts and module in self.experts else self.layer
        return [f"{self.layer_prefix.format(place[1])}{name}.{ending}" for name in modules[module].split()]

    def check(self, source: object, config: Config, present: Collection[str], is_spare: Callable[[str], bool]) -> None:
        """Raises if a tensor is missing, or if one that is not spare would be left out of the model."""
        left = set(present)
        for path in paths_of(config):
            for pattern in self.of(path, is_in_layer_with_experts(config, path)):
                for name in each_expert(pattern, config):
                    if name not in left:
                        raise ValueError(f"{source} lacks the tensor {name}")
                    left.remove(name)
        if unused := sorted(name for name in left if not is_spare(name)):
            raise ValueError(f"the model has no place for {len(unused)} tensors of {source}, such as {unused[0]!r}")


def is_in_layer_with_experts(config: Config, path: str) -> bool:
    """Returns whether the parameter at `path` belongs to a layer that has experts."""
    place, number, *_ = path.split("/")
    return isinstance(config, DecoderConfig) and place == "layers" and config.has_experts(int(number))


def each_expert(name: str, config: Config) -> Iterator[str]:
    """Yields the name with the number of each expert in it, or as it is if it has no place for one."""
    experts = getattr(config, "experts", None)
    for number in range(experts.count if experts and EXPERT in name else 1):
        yield name.replace(EXPERT, str(number))


def paths_of(config: Config) -> Iterator[str]:
    """Yields the paths of the model's parameters one by one, since a damaged file may claim millions of layers."""
    first = trees.paths(abstract_model(dataclasses.replace(config, layers=1)))
    yield from (path for path in first if not path.startswith("layers/"))
    in_layer = [path.removeprefix("layers/0/") for path in first if path.startswith("layers/")]
    for number in range(config.layers):
        if isinstance(config, DecoderConfig) and config.has_experts(number) != config.has_experts(max(number - 1, 0)):
            in_layer = list(trees.paths(Layer(config, Division(config), number)))
        yield from (f"layers/{number}/{path}" for path in in_layer)


def check_pieces(shape: tuple[int, ...], pieces: Mapping[str, tuple[int, ...]]) -> None:
    """Raises unless pieces of these shapes make up `shape` along its outputs."""
    axis = output_axis(len(shape))

    def fits(piece: tuple[int, ...]) -> bool:
        return len(piece) == len(shape) and piece[:axis] == shape[:axis] and piece[axis + 1 :] == shape[axis + 1 :]

    if not all(map(fits, pieces.values())) or sum(piece[axis] for piece in pieces.values()) != shape[axis]:
        found = ", ".join(f"{name} {list(piece)}" for name, piece in pieces.items())
        raise ValueError(f"the configuration calls for {list(shape)} in all, but the checkpoint has {found}")
