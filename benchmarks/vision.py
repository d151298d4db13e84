"""Convolutional networks as their users would write them. Nothing here knows of jaxaccel."""

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import lax

from benchmarks.pretrained import Model, tensors


def resnet(layout: str, name: str) -> Model:
    """timm's ResNet, which takes `NCHW` images and returns logits. `layout` is that of its layers: `NCHW` or `NHWC`."""
    is_last = layout == "NHWC"
    found = {key: x for key, x in tensors(name, "").items() if x.ndim}
    params = {key: jnp.asarray(x.transpose(2, 3, 1, 0) if x.ndim == 4 and is_last else x) for key, x in found.items()}
    numbers = (layout, "HWIO" if is_last else "OIHW", layout)
    spatial = (1, 2) if is_last else (2, 3)

    def layer(params: Any, x: jax.Array, convolution: str, norm: str, stride: int = 1) -> jax.Array:
        padding = found[f"{convolution}.weight"].shape[2] // 2
        filter = params[f"{convolution}.weight"]
        x = lax.conv_general_dilated(x, filter, (stride, stride), [(padding, padding)] * 2, dimension_numbers=numbers)
        names = ("running_mean", "running_var", "weight", "bias")
        mean, variance, scale, bias = (jnp.expand_dims(params[f"{norm}.{name}"], (0, *spatial)) for name in names)
        return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias

    def block(params: Any, x: jax.Array, name: str, stride: int) -> jax.Array:
        depth = 3 if f"{name}.conv3.weight" in params else 2
        y = x
        for n in range(1, depth + 1):
            y = layer(params, y, f"{name}.conv{n}", f"{name}.bn{n}", stride if n == depth - 1 else 1)
            y = jax.nn.relu(y) if n < depth else y
        if f"{name}.downsample.0.weight" in params:
            x = layer(params, x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return jax.nn.relu(x + y)

    def apply(params: Any, images: jax.Array) -> jax.Array:
        x = jax.nn.relu(layer(params, images.transpose(0, 2, 3, 1) if is_last else images, "conv1", "bn1", 2))
        window, strides, padding = ([own if axis in spatial else rest for axis in range(4)] for own, rest in POOL)
        x = lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding)
        for stage in range(1, 5):
            for number in range(sum(key.startswith(f"layer{stage}") and "conv1" in key for key in params)):
                x = block(params, x, f"layer{stage}.{number}", 2 if stage > 1 and number == 0 else 1)
        return x.mean(spatial) @ params["fc.weight"].T + params["fc.bias"]

    return apply, params


POOL = ((3, 1), (2, 1), ((1, 1), (0, 0)))
"""The size, stride and padding of the first pool, along a spatial axis and along any other."""


class UNet(linen.Module):
    widths: tuple[int, ...] = (32, 64, 128, 256)

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def twice(x: jax.Array, width: int) -> jax.Array:
            for _ in range(2):
                x = linen.relu(linen.BatchNorm(use_running_average=True)(linen.Conv(width, (3, 3))(x)))
            return x

        skips = []
        for width in self.widths[:-1]:
            skips.append(twice(x, width))
            x = linen.max_pool(skips[-1], (2, 2), (2, 2))
        x = twice(x, self.widths[-1])
        for skip in reversed(skips):
            x = linen.ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = twice(jnp.concatenate([skip, x], axis=-1), skip.shape[-1])
        return linen.Conv(2, (1, 1))(x)


def unet(images: jax.Array) -> Model:
    return UNet().apply, jax.jit(UNet().init)(jax.random.key(0), images)


def from_keras(name: str, images: jax.Array) -> Model:
    """One of `keras.applications`, with random weights. It returns logits."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)

    def apply(variables: Any, images: jax.Array) -> Any:
        return model.stateless_call(*variables, images)[0]

    return apply, [[x.value for x in some] for some in (model.trainable_variables, model.non_trainable_variables)]


RANDOM = {"unet": unet} | {
    name: functools.partial(from_keras, name) for name in ("MobileNetV2", "ConvNeXtTiny", "EfficientNetB0")
}
