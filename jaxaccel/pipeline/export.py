"""`export`: a function and its packed parameters in one file."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxaccel.display.terminal import printable
from jaxaccel.formats import file, trees
from jaxaccel.formats.nnx_caches import cache_paths
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.exporting import export_program
from jaxaccel.pipeline.accelerated import Accelerated, prepare_for_tracing
from jaxaccel.pipeline.graph import Params
from jaxaccel.pipeline.manifest import CACHE, PROGRAM, Manifest
from jaxaccel.pipeline.modules import AcceleratedKerasModel
from jaxaccel.pipeline.signature import Call, result_outline
from jaxaccel.tracing import calls
from jaxaccel.tracing.calls import Statics


def export(
    path: str | os.PathLike[str],
    fast: Callable[..., Any],
    packed: Params,
    *example_args: Any,
    kwargs: Mapping[str, Any] | None = None,
    platforms: Sequence[str] | None = None,
    native: bool = True,
) -> None:
    """Writes a function and its parameters as one file, which `load` runs without the model's code.

    The write is atomic: the file appears whole or not at all.

    Args:
      path: the file to write.
      fast: a function from `accelerate`, or any function of the parameters that `jax.jit` could trace. It may also be
        a model from `accelerate_module`. That holds its parameters, so its arguments follow it directly.
      packed: the parameters, which are not modified.
      *example_args: the other arguments. An array may be a `jax.ShapeDtypeStruct`, with sizes from
        `jax.export.symbolic_shape`. Static values become part of the program.
      kwargs: the example's keyword arguments.
      platforms: the platforms to run on, as for `jax.export.export`. The default is that of this process.
      native: False leaves packed weights to XLA on a CPU. That is slower, but needs no native kernels to run.

    Raises:
      TypeError: if `fast` is neither a function nor an accelerated model.
      ValueError: if the function spans several devices, or changes state that a loaded model could not carry.
      OSError: if the file cannot be written.
    """
    if isinstance(fast, AcceleratedKerasModel | nnx.Module):
        example_args = (packed, *example_args)
        fast, packed = _as_function(fast)
    if not callable(fast):
        raise TypeError(f"export takes a path, a function and its parameters; a {type(fast).__name__} is no function")
    kwargs = dict(kwargs or {})
    statics = Statics()
    if isinstance(fast, Accelerated):
        statics = fast.graph.program.statics
        prepare_for_tracing(fast, packed, example_args, kwargs)

    call, arrays = Call.of(example_args, kwargs, statics)
    flat = _FlatFunction(fast, packed, call)
    input_types = jax.tree.map(_abstract, (flat.held, arrays))
    with _without_source_locations():
        exported = export_program(jax.jit(flat.run), platforms=platforms, native=native)(*input_types)
    if exported.nr_devices != 1:
        raise ValueError(f"export: the function spans {exported.nr_devices} devices, and a file is for one")

    cached = flat.held[len(jax.tree.leaves(list(flat.saved.values()))) :]
    cached = [jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in cached]
    # A call may leave out its last arguments, so none can be counted from the end.
    count = 1 + len(example_args)
    manifest = Manifest(
        jax=jax.__version__,
        native_calls=[name for name in library.TARGETS.values() if name.encode() in exported.mlir_module_serialized],
        parameters=list(flat.saved),
        caches=len(cached),
        state=flat.state,
        static_argnums=sorted({number + count if number < 0 else number for number in statics.numbers}),
        static_argnames=sorted(statics.names),
        arguments=flat.arguments,
        static=flat.static,
        result=flat.result,
    )
    attachments = {CACHE.format(number): np.array(x, order="C") for number, x in enumerate(cached) if np.any(x)}
    attachments[PROGRAM] = np.frombuffer(exported.serialize(), np.uint8)
    file.write(path, packed, attachments | manifest.as_attachment())


class _FlatFunction:
    """The user's function, with the flat arguments and results that `Manifest` describes.

    Tracing `run` fills in `state`, `arguments`, `static` and `result`, which are the manifest's fields of those names.

    Attributes:
      saved: the arrays and weights that `save_params` writes, by path.
      held: their leaves, and then those of the caches.
    """

    def __init__(self, fn: Callable[..., Any], params: Any, call: Call) -> None:
        self._fn = fn
        self._params = params
        self._call = call
        arrays = trees.arrays_by_path(params)
        caches = cache_paths(params)
        self.saved = {path: x for path, x in arrays.items() if path not in caches}
        self._paths = [*self.saved, *(path for path in arrays if path in caches)]
        self.held, self._structure = jax.tree.flatten([arrays[path] for path in self._paths])
        self.state: list[int] = []
        self.arguments: list[str] = []
        self.static: dict[str, str | None] = {}
        self.result: Any = None

    def run(self, held: list[Any], arguments: list[Any]) -> tuple[list[Any], list[Any]]:
        """Returns the arrays of the function's result, and the new values of the leaves of `held` that it changes."""
        given = dict(zip(self._paths, jax.tree.unflatten(self._structure, held), strict=True))
        params = trees.with_arrays(self._params, given)
        self.arguments, self.static = self._call.describe(arguments)
        args, kwargs = self._call.with_arrays(arguments)
        before = calls.variable_values((args, kwargs))
        self.result, results = result_outline(self._fn(params, *args, **kwargs))
        if any(old is not new for old, new in zip(before, calls.variable_values((args, kwargs)), strict=True)):
            raise ValueError(
                "export: the function changes an NNX variable of an argument, and a loaded model carries only the "
                "state of its parameters; move it there, or return its new value"
            )
        after = trees.arrays_by_path(params)
        for path in {**given, **after}:
            if _types(given.get(path)) != _types(after.get(path)):
                raise ValueError(f"export: a call changes the shape or dtype of {printable(path)}")
        new = jax.tree.leaves([after[path] for path in self._paths])
        self.state = [index for index, x in enumerate(new) if x is not held[index]]
        return results, [new[index] for index in self.state]


def _types(tree: Any) -> Any:
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _as_function(model: Any) -> tuple[Accelerated, Any]:
    """Returns the accelerated function of a model from `accelerate_module`, and its parameters."""
    accelerated = getattr(model, "accelerated", None)
    if not isinstance(accelerated, Accelerated):
        raise TypeError(f"export: this {type(model).__name__} is not accelerated; pass it to accelerate_module first")
    return accelerated, model.params if isinstance(model, AcceleratedKerasModel) else model


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    """Returns the type of an array without its devices, which the loading process need not have."""
    aval = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    """Keeps this machine's file paths out of the program. JAX has no public way to do so for one thread only."""
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        yield
    finally:
        jax.config.update(setting, before)
