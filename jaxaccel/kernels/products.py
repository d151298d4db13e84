"""One native CPU call for packed products that share their input, with programs before and after them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.kernels.assembler import assemble
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.programs import MAX_INPUTS, MAX_OPERANDS, MAX_WEIGHTS, Program


@dataclasses.dataclass(frozen=True)
class Product:
    """A packed weight, and what is done to its product.

    Attributes:
      codes: the codes of a `QuantizedArray`, which may be a stack.
      scales: its scales.
      exponent: its exponent.
      layer: an int32 scalar that picks a weight of the flattened stack, and is 0 if there is no stack.
      width: the number of outputs.
      after: computes the result from `Step("product")` and the call's operands.
    """

    codes: jax.Array
    scales: jax.Array
    exponent: jax.Array
    layer: jax.Array
    width: int
    after: Program


def multiply(
    operands: Sequence[jax.Array],
    before: Program,
    products: Sequence[Product],
    *,
    rows: int,
    inputs: int,
    format: str = "int8",
    rotated: bool = False,
    keep_input: bool = False,
) -> list[jax.Array]:
    """Runs `before` on each row, rounds the result to int8 once, and multiplies it by each weight.

    It has no derivative, and no rules for batching or sharding.

    Args:
      operands: what the programs read. Each is `float32[rows or 1, n or 1]` and is broadcast, where n is `inputs` or
        the width of the product whose program reads it. One that is read from a given column on may be wider.
      before: computes the input of the products.
      products: the weights, each with the program that follows it. With `keep_input` there may be none.
      rows: the number of rows of the input and of the results.
      inputs: the width of the input.
      format: the format of all the weights.
      rotated: whether all the weights are rotated, so that each row is rotated before it is rounded.
      keep_input: whether to return the result of `before` too.

    Returns:
      `float32[rows, width]` for each product. With `keep_input`, the unrounded `float32[rows, inputs]` comes last.
    """
    if reason := library.why_unavailable():
        raise RuntimeError(reason)
    for name, count, least, most in (
        ("weights", len(products), 0 if keep_input else 1, MAX_WEIGHTS),
        ("operands", len(operands), 0, MAX_OPERANDS),
        ("inputs", inputs, 0, MAX_INPUTS),
    ):
        if not least <= count <= most:
            raise ValueError(f"multiply: a call takes from {least} to {most} {name}, not {count}")
    for number, operand in enumerate(operands):
        if operand.dtype != jnp.float32 or operand.ndim != 2 or operand.shape[0] not in (1, rows):
            raise ValueError(
                f"multiply: operand {number} must be a float32 matrix of 1 or {rows} rows, "
                f"not {operand.dtype}{list(operand.shape)}"
            )

    columns = [operand.shape[1] for operand in operands]
    code = assemble(before, columns, inputs, after_product=False)
    buffers = list(operands)
    for product in products:
        code += assemble(product.after, columns, product.width, after_product=True)
        buffers += [product.codes, product.scales, product.exponent, product.layer]
    widths = [product.width for product in products]
    if keep_input:
        widths.append(inputs)
    target = library.TARGETS["jaxaccel_products"]
    call = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct((rows, width), jnp.float32) for width in widths])
    flags = {"keep_input": keep_input, "rotated": rotated}
    return list(call(*buffers, format=format, inputs=np.int64(inputs), code=np.array(code, np.int32), **flags))
