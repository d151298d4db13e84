"""Whether a `jax.export` program holds native calls.

JAX refuses to export a foreign call unless its caller names it, and a lowering cannot see which were named. So only an
export that is started here gets them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxaccel.display.terminal import warn
from jaxaccel.formats.serializers import register_for_export
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.kv_cache import KVCache

register_for_export(KVCache)

_keeps_native = jax.make_user_context(None)
"""The `native` of the running `export_program`. Unlike a context variable, it is part of JAX's cache keys."""


def export_program(
    fn: Any, *, platforms: Sequence[str] | None = None, native: bool = True
) -> Callable[..., jax.export.Exported]:
    """Works as `jax.export.export` does, but the program keeps the native CPU kernels.

    Such a program runs after `import jaxaccel`.

    Args:
      fn: a jitted function, or one from `accelerate`.
      platforms: the platforms to export for, as for `jax.export.export`.
      native: whether to keep the native kernels. False leaves packed weights to XLA on a CPU, which is slower. That
        program needs only JAX.

    Returns:
      A function that takes example arguments of `fn`, or their shapes, and returns the `jax.export.Exported`.

    Raises:
      TypeError: if `platforms` is one string.

    Examples:
      >>> import jax.numpy as jnp, jaxaccel as ja
      >>> w = ja.quantize(jnp.ones((64, 2)), "ternary")
      >>> x = jnp.ones(64)
      >>> export_program(jax.jit(ja.matmul))(x, w).call(x, w)
      Array([64., 64.], dtype=float32)
    """
    if isinstance(platforms, str):
        raise TypeError(f"platforms must be a list of names, such as [{platforms!r}]")
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in library.TARGETS.values() if native]
    exporter = jax.export.export(fn, platforms=platforms, disabled_checks=allowed)

    def export(*args: Any, **kwargs: Any) -> jax.export.Exported:
        with _keeps_native(bool(native)):
            return exporter(*args, **kwargs)

    return export


def allows_native(module_context: Any) -> bool:
    """Returns whether the program that is being lowered may call the native library."""
    if not module_context.lowering_parameters.for_export:
        return True
    if _keeps_native.value is None:
        warn(
            "jax.export allows no foreign calls, so on a CPU this program leaves jaxaccel's kernels to XLA, which is "
            "slower. ja.export and ja.export_program keep the native ones."
        )
    return bool(_keeps_native.value)
