"""`products.multiply` for arrays whose rows have several axes, and for weights that are packed in shards."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.kernels import partitioning, products, stacks
from jaxaccel.kernels.partitioning import Placement, Signature
from jaxaccel.kernels.products import Product
from jaxaccel.kernels.programs import Program
from jaxaccel.kernels.stacks import LocalLayers, Pairing

_LEAVES = ("codes", "scales", "exponent", "layer")


def as_matrix(operand: jax.Array, row_shape: Sequence[int]) -> jax.Array:
    """Returns `[rows or 1, columns]` from an array that is broadcast along the axes of rows where it has size 1."""
    if math.prod(operand.shape[:-1]) > 1:
        operand = jnp.broadcast_to(operand, (*row_shape, operand.shape[-1]))
    return operand.reshape(-1, operand.shape[-1])


def multiply(
    operands: Sequence[jax.Array],
    before: Program,
    weights: Sequence[Product],
    *,
    row_shape: Sequence[int],
    pairings: Sequence[Pairing] = (),
    partitioned: bool = False,
    **options: Any,
) -> Sequence[jax.Array]:
    """Returns the results of `products.multiply`, each as `[*row_shape, width]`.

    Args:
      operands: what the programs read. Each may be broadcast along axes of rows, as for `as_matrix`.
      before: computes the input of the products.
      weights: the products. Each `layer` has the first axes of `row_shape`, which are those of shards.
      row_shape: the axes of the rows.
      pairings: the `Pairing` of each weight.
      partitioned: whether XLA may shard the rows and the stacks, as for `partitioning.by_xla`.
      **options: the other arguments of `products.multiply`.
    """
    rows = partitioning.row_names(len(row_shape), len(row_shape))
    depths = [weight.exponent.ndim for weight in weights]
    stack_names = [pairing.stack_names(depths[number], f"stack{number}_") for number, pairing in enumerate(pairings)]

    def on_one_device(placement: Placement, shape: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        leaves: Iterator[Any] = iter(arrays[len(operands) :])
        local_weights = [dataclasses.replace(weight, **{name: next(leaves) for name in _LEAVES}) for weight in weights]
        pairs = zip(local_weights, stack_names, strict=True)
        layers = [LocalLayers.of(weight.layer, weight.exponent.shape, names, placement) for weight, names in pairs]
        local_weights = [
            dataclasses.replace(weight, layer=local.index) for weight, local in zip(local_weights, layers, strict=True)
        ]
        results = _shard_by_shard(arrays[: len(operands)], before, local_weights, shape.shape, options)
        return [local.joined(y) for local, y in zip(layers, results, strict=False)] + results[len(layers) :]

    # Every operand may be a broadcast along an axis. This one, which nothing reads, gives a device its own sizes.
    arrays = [jnp.zeros(row_shape, jnp.int8), *operands, *(getattr(w, name) for w in weights for name in _LEAVES)]
    if not partitioned:
        return on_one_device({}, *arrays)
    names = [rows]
    for operand in operands:
        unbroadcast_rows = (name if size > 1 else None for name, size in zip(rows, operand.shape, strict=False))
        names.append((*unbroadcast_rows, None))
    first_codes = len(names)
    for weight, stack in zip(weights, stack_names, strict=True):
        names += [*stacks.weight_names(stack), rows[: weight.layer.ndim]]
    result_count = len(weights) + 1 if options.get("keep_input") else len(weights)
    results = [(*rows, None)] * result_count
    signature = Signature(names, results, weights=range(first_codes, len(names), len(_LEAVES)))
    return partitioning.by_xla(on_one_device, signature, *arrays)


def _shard_by_shard(
    operands: Sequence[jax.Array], before: Program, weights: Sequence[Product], row_shape: Sequence[int], options: Any
) -> list[jax.Array]:
    """Makes one native call for each shard on this device, which is usually one."""
    depth = max((weight.layer.ndim for weight in weights), default=0)
    rest = row_shape[depth:]
    calls = []
    for shard in np.ndindex(*row_shape[:depth]):
        shard_operands = [x[tuple(index % size for index, size in zip(shard, x.shape, strict=False))] for x in operands]
        shard_weights = [
            dataclasses.replace(weight, layer=weight.layer[shard[: weight.layer.ndim]]) for weight in weights
        ]
        matrices = [as_matrix(operand, rest) for operand in shard_operands]
        calls.append(products.multiply(matrices, before, shard_weights, rows=math.prod(rest), **options))
    return [jnp.concatenate(results).reshape(*row_shape, -1) for results in zip(*calls, strict=True)]
