"""`load`: running an exported file."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters import mlir

from jaxaccel.display.terminal import printable
from jaxaccel.formats import file
from jaxaccel.kernels.cpu import library
from jaxaccel.pipeline.manifest import CACHE, PROGRAM, Manifest
from jaxaccel.pipeline.signature import Call, rebuild_result
from jaxaccel.tracing.calls import Statics


class LoadedModel:
    """An exported function together with its parameters. Make one with `load`."""

    def __init__(self, manifest: Manifest, program: bytes, held: Sequence[Any], exported: Any = None) -> None:
        self._manifest = manifest
        self._program = program
        self._exported = exported or _deserialize(program, manifest, "a pickled model")
        self._statics = Statics(frozenset(manifest.static_argnums), frozenset(manifest.static_argnames))
        # State is donated, so it may share no memory with a weight.
        self._state = {index: jnp.array(held[index]) for index in manifest.state}
        self._weights = [None if index in self._state else x for index, x in enumerate(held)]
        self._lock = threading.Lock()
        self._jitted = jax.jit(functools.partial(_run, manifest, self._exported), static_argnums=0, donate_argnums=2)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the exported function. Changes to NNX variables are kept for the next call.

        Args:
          *args: the positional arguments that followed the parameters in the export.
          **kwargs: the keyword arguments of the export.

        Returns:
          The function's result. An object of a user's class comes back as a dict whose keys are attributes too.

        Raises:
          TypeError: if an array is missing, or the export had no such argument.
          ValueError: if a shape, a dtype or a static value differs from the export's, or a model with state is called
            under `jit`.
        """
        call, arrays = Call.of(args, kwargs, self._statics)
        if not self._state:
            return self._jitted(call, self._weights, {}, arrays)[0]
        with self._lock:
            result, state = self._jitted(call, self._weights, self._state, arrays)
            if any(isinstance(x, jax.core.Tracer) for x in state.values()):
                raise ValueError("this model changes its own state at each call, so it cannot be called under jit")
            self._state = state
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            state = jax.tree.map(jnp.copy, self._state)
        return LoadedModel, (self._manifest, self._program, [state.get(i, x) for i, x in enumerate(self._weights)])

    def __repr__(self) -> str:
        types = zip(self._manifest.arguments, self._exported.in_avals[len(self._weights) :], strict=True)
        return printable(f"LoadedModel({', '.join(f'{path}: {_format_type(aval)}' for path, aval in types)})")


def load(path: str | os.PathLike[str]) -> LoadedModel:
    """Opens a file that `export` wrote. It holds a program, which is code: load it only from a source that you trust.

    Args:
      path: the file.

    Returns:
      The function, with its parameters on the default device.

    Raises:
      FileNotFoundError: if there is no such file.
      IsADirectoryError: if `path` is a folder.
      ValueError: if the file is damaged or too new, or this JAX, jaxaccel or platform cannot run its program.
      RuntimeError: if the program needs the native kernels, and they are not installed.
    """
    contents = file.read(path)
    name = printable(str(path))
    manifest = Manifest.from_attachments(contents.attachments, name)
    program = contents.attachments[PROGRAM].tobytes()
    exported = _deserialize(program, manifest, name)
    _check_machine(exported, manifest, name)
    held = jax.tree.leaves([contents.arrays[path] for path in manifest.parameters])
    for number, aval in enumerate(exported.in_avals[len(held) :][: manifest.caches]):
        held.append(_initial_cache(aval, contents.attachments.get(CACHE.format(number))))
    return LoadedModel(manifest, program, held, exported)


def _initial_cache(aval: Any, saved: Any) -> jax.Array:
    """Returns the initial value of a cache from its saved tensor, which is None for zeros."""
    zeros = jnp.zeros(aval.shape if saved is None else (), aval.dtype)
    if saved is None:
        return zeros
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(zeros))
    return jnp.asarray(saved)


def _deserialize(program: bytes, manifest: Manifest, name: str) -> jax.export.Exported:
    try:
        exported = jax.export.deserialize(bytearray(program))
        version = exported.calling_convention_version
        if not (
            jax.export.minimum_supported_calling_convention_version
            <= version
            <= jax.export.maximum_supported_calling_convention_version
        ):
            raise ValueError(f"it has the calling convention {version}")
        with mlir.make_ir_context():  # JAX would not read the program's body before the first call.
            deserialize_portable_artifact(exported.mlir_module_serialized)
    except ImportError:
        raise
    except Exception as error:  # JAX has no single type of error for a program that it does not understand.
        raise ValueError(
            f"jax {jax.__version__} cannot read the program in {name}, which jax {printable(manifest.jax)} wrote: "
            f"{printable(str(error))[:300]}. JAX reads programs from versions up to 6 months older or 3 weeks newer. "
            "Install that version, or export the model again; load_params still opens the weights"
        ) from error
    return exported


def _check_machine(exported: jax.export.Exported, manifest: Manifest, name: str) -> None:
    """Raises unless this process has a platform and the native kernels that the program needs."""
    platform = jax.export.default_export_platform()
    if platform not in exported.platforms:
        raise ValueError(
            f"{name} was exported for {printable(', '.join(exported.platforms))}, and JAX runs on {platform} here; "
            f"export it with {platform!r} among its platforms, or set JAX_PLATFORMS"
        )
    if platform != "cpu" or not manifest.native_calls:
        return
    if unknown := set(manifest.native_calls) - set(library.TARGETS.values()):
        raise ValueError(
            f"the program in {name} calls {printable(min(unknown))}, which this jaxaccel lacks. Use the jaxaccel "
            "that wrote it, or export the model again; load_params still opens the weights"
        )
    if reason := library.why_unavailable():
        raise RuntimeError(f"{name} needs native kernels, but {reason}, or export the model with native=False")


def _run(
    manifest: Manifest,
    exported: jax.export.Exported,
    call: Call,
    weights: list[Any],
    state: dict[int, Any],
    arrays: list[Any],
) -> tuple[Any, dict[int, Any]]:
    """Checks a call's arguments against the export, and returns its result and the new state."""
    arguments = call.in_order(arrays, manifest.arguments, manifest.static)
    for path, x, aval in zip(manifest.arguments, arguments, exported.in_avals[len(weights) :], strict=True):
        sizes = zip(x.shape, aval.shape, strict=False)
        fits = x.ndim == aval.ndim and all(
            jax.export.is_symbolic_dim(expected) or size == expected for size, expected in sizes
        )
        if not fits or x.dtype != aval.dtype:
            raise ValueError(
                printable(f"the model was exported with {path} as {_format_type(aval)}, not {_format_type(x)}")
            )
    results, new = exported.call([state.get(index, x) for index, x in enumerate(weights)], arguments)
    return rebuild_result(manifest.result, results), dict(zip(manifest.state, new, strict=True))


def _format_type(array: Any) -> str:
    return f"{array.dtype}[{', '.join(map(str, array.shape))}]"
