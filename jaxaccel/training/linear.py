"""`TernaryLinear`: a layer that is trained with the ternary weights that it will be packed to."""

import jax
from flax import nnx

from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.rounding import round_to
from jaxaccel.kernels.matmul import matmul


class TernaryLinear(nnx.Linear):
    """An `nnx.Linear` that rounds each column of its kernel to `-s`, 0 and `s` in every call.

    It takes the arguments of `nnx.Linear`. The optimizer updates the float kernel with the gradient of the rounded
    one, which is the straight-through estimator. `accelerate_module` and `accelerate` pack the rounded kernel to
    `"ternary"` without loss.

    Examples:
      >>> import jax.numpy as jnp, jaxaccel as ja
      >>> layer = TernaryLinear(256, 128, rngs=nnx.Rngs(0))
      >>> ja.accelerate_module(layer, jnp.ones((1, 256))).kernel.get_value().format
      'ternary'
    """

    def __call__(self, inputs: jax.Array, out_sharding: object = None) -> jax.Array:
        """Multiplies the inputs by the rounded kernel, and adds the bias.

        Args:
          inputs: an array of shape `[..., in_features]`.
          out_sharding: the sharding of the result, as for `nnx.Linear`. It is not used once the kernel is packed.

        Returns:
          An array of shape `[..., out_features]`.
        """
        kernel = self.kernel.get_value()
        bias = None if self.bias is None else self.bias[...]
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
