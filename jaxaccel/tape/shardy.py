"""Running Shardy, which chooses the shardings and collectives for XLA, on a lowered program. It needs no devices."""

import math
import re
from collections.abc import Collection, Iterator
from typing import Any

import jax
from jax.extend.mlir import ir, passmanager

from jaxaccel.tape.normalize import normalize

_PROPAGATE = "sdy-propagation-pipeline"
_INSERT_COLLECTIVES = "sdy-export-pipeline{enable-insert-explicit-collectives=true}"
_ADD_RULES = "func.func(sdy-populate-op-sharding-rules)"

_NAME = r'"((?:[^"\\]|\\.)*)"'
_AXIS = re.compile(_NAME + r"(?::\(\d+\)(\d+))?")
_FACTOR = re.compile(r"z_\d+|[i-z]")
_DIMENSION = re.compile(rf"\{{(?:{_NAME}|[^\"}}])*\}}")


class PartitionedModule:
    """A program in StableHLO, with a sharding for each value.

    Args:
      traced: the result of `jax.jit(...).trace`.
      with_collectives: whether to turn every change of sharding into explicit collectives.

    Attributes:
      functions: the `func.func` operation of each function, by name.
    """

    def __init__(self, traced: Any, with_collectives: bool = False) -> None:
        if not jax.config.jax_use_shardy_partitioner:
            raise ValueError("jax_use_shardy_partitioner is off")
        self._module = traced.lower(lowering_platforms=(_platform(),)).compiler_ir()
        meshes = (str(op.attributes["mesh"]) for op in self._top_level("sdy.mesh"))
        self._axis_sizes = {name: int(size) for mesh in meshes for name, size in re.findall(_NAME + r"=(\d+)", mesh)}
        passes = f"{_PROPAGATE},{_INSERT_COLLECTIVES},{_ADD_RULES}" if with_collectives else _PROPAGATE
        with self._module.context:
            self._opaque = normalize(self._module)
            self._module.operation.verify()
            manager = passmanager.PassManager.parse(f"builtin.module({passes})")
            manager.enable_verifier(False)  # To verify after each pass takes longer than the passes do.
            manager.run(self._module.operation)
        self.functions = {ir.StringAttr(op.attributes["sym_name"]).value: op for op in self._top_level("func.func")}

    def result_splits(self) -> list[tuple[int, ...]]:
        """Returns, for each result of the program, the number of shards along each of its axes."""
        if self._opaque:
            raise ValueError(f"without devices, shardings cannot be followed through {self._opaque[0]}")
        main = self.functions["main"]
        *_, last = main.regions[0].blocks[0].operations
        declared = (ir.DictAttr(x) for x in ir.ArrayAttr(main.attributes["res_attrs"]))
        # In jax 0.10 a result may declare nothing. It then keeps the sharding of the value that is returned.
        return [
            self.splits(str(attributes["sdy.sharding"]) if "sdy.sharding" in attributes else _sharding_of(value))
            for attributes, value in zip(declared, last.operands, strict=True)
        ]

    def is_split(self, value: Any, manual: Collection[str]) -> bool:
        """Returns whether a value is split over any mesh axis but the `manual` ones."""
        return math.prod(self.splits(_sharding_of(value), manual)) > 1

    def is_split_along(self, op: Any, kind: str, manual: Collection[str]) -> bool:
        """Returns whether an operation is split along a factor of its Shardy sharding rule.

        Args:
          op: the operation.
          kind: the kind of factor to look at, such as "reduction".
          manual: the mesh axes to ignore, since a `shard_map` around the operation has already split along them.
        """
        rule = str(op.attributes["sdy.sharding_rule"]) if "sdy.sharding_rule" in op.attributes else ""
        listed = re.search(rf"\b{kind}=\{{(.*?)\}}", rule)
        if not listed:
            return False
        factors = set(_FACTOR.findall(listed[1]))
        mappings = re.findall(r"\[(.*?)\]", rule)
        return any(
            parts > 1 and factors.intersection(_FACTOR.findall(axis))
            for value, mapping in zip((*op.operands, *op.results), mappings, strict=True)
            for axis, parts in zip(mapping.split(","), self.splits(_sharding_of(value), manual), strict=False)
        )

    def splits(self, sharding: str, ignored: Collection[str] = ()) -> tuple[int, ...]:
        """Returns the number of shards along each axis of an array with this sharding."""
        dimensions = re.split(r", (?:replicated|unreduced)=", sharding)[0]
        axes_by_dimension = (self.axes(found[0]) for found in _DIMENSION.finditer(dimensions))
        return tuple(
            math.prod(size for axis, size in axes.items() if axis not in ignored) for axes in axes_by_dimension
        )

    def axes(self, text: str) -> dict[str, int]:
        """Returns the mesh axes that an attribute names, each with its size, or with that of the named sub-axis."""
        sizes: dict[str, int] = {}
        for escaped, sub_axis_size in _AXIS.findall(text):
            name = _unescaped(escaped)
            sizes[name] = sizes.get(name, 1) * int(sub_axis_size or self._axis_sizes[escaped])
        return sizes

    def shard_bytes(self, value: Any, sharding: str) -> int:
        """Returns the size of one device's shard of a value."""
        tensor = ir.RankedTensorType(value.type)
        splits = self.splits(sharding) or (1,) * tensor.rank
        count = math.prod(-(-size // parts) for size, parts in zip(tensor.shape, splits, strict=True))
        element = str(tensor.element_type)
        bits = int(re.findall(r"\d+", element)[0])
        if bits == 1:  # a boolean takes a byte
            bits = 8
        if "complex" in element:
            bits *= 2
        return math.ceil(count * bits / 8)

    def _top_level(self, name: str) -> Iterator[Any]:
        return (op.operation for op in self._module.body.operations if op.operation.name == name)


def _sharding_of(value: Any) -> str:
    """Returns the text of a value's sharding, or an empty string if it has none."""
    if isinstance(value.owner, ir.Block):
        attributes = value.owner.owner.attributes
        number = ir.BlockArgument(value).arg_number
        keys = ["in_shardings", "sdy.sharding"]
    else:
        attributes = value.owner.attributes
        number = ir.OpResult(value).result_number
        keys = ["sdy.sharding", "sharding", "out_sharding", "out_shardings"]
    if "function_type" in attributes:
        of_argument: Any = (
            ir.DictAttr(ir.ArrayAttr(attributes["arg_attrs"])[number]) if "arg_attrs" in attributes else {}
        )
        return str(of_argument["sdy.sharding"]) if "sdy.sharding" in of_argument else ""
    found = [str(attributes[key]) for key in keys if key in attributes]
    return found[0].split(">, <")[number] if found else ""


def _platform() -> str:
    return {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())


def _unescaped(name: str) -> str:
    """Decodes a name in which MLIR wrote each byte outside printable ASCII as a backslash and two hex digits."""
    return re.sub(rb"\\([0-9A-F]{2})", lambda found: bytes.fromhex(found[1].decode()), name.encode()).decode()
