"""`TernaryLinear`: a layer that is trained with the ternary weights that it will be packed to."""

import jax
from flax import nnx

from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.rounding import round_to
from jaxaccel.kernels.matmul import matmul


class TernaryLinear(nnx.Linear):
    """`nnx.Linear`, with each column of its kernel rounded to `-s`, 0 and `s` in every call.

    The optimizer moves the float kernel, by the gradient of the rounded one. `accelerate_module` and `accelerate`
    pack the rounded one to `"ternary"`, without loss.

    >>> import jax.numpy as jnp, jaxaccel as ja
    >>> layer = TernaryLinear(256, 128, rngs=nnx.Rngs(0))
    >>> ja.accelerate_module(layer, jnp.ones((1, 256))).kernel.get_value().format
    'ternary'
    """

    def __call__(self, inputs: jax.Array, out_sharding: object = None) -> jax.Array:
        kernel, bias = self.kernel.get_value(), None if self.bias is None else self.bias[...]
        if isinstance(kernel, QuantizedArray):
            inputs, bias = self.promote_dtype((inputs, bias), dtype=self.dtype)
            y = matmul(inputs, kernel)
        else:
            rounded = round_to(kernel, "ternary", (0,))
            inputs, kernel, bias = self.promote_dtype((inputs, rounded, bias), dtype=self.dtype)
            options = {"precision": self.precision, "out_sharding": out_sharding}
            if self.preferred_element_type is not None:
                options["preferred_element_type"] = self.preferred_element_type
            y = self.dot_general(inputs, kernel, (((inputs.ndim - 1,), (0,)), ((), ())), **options)
        return y if bias is None else y + bias.reshape((1,) * (y.ndim - 1) + (-1,))
