"""Ahead-of-time stages for calls that `jax.jit` cannot take as they are, as with NNX state or functions as leaves.

Each stage wraps one of `jax.stages`, and has its attributes. Those that describe arguments and results are about the
wrapped program, and not about the user's call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxaccel.tracing.calls import Statics

Adapter = Callable[..., Any]
"""`adapter(compiled, *args, **kwargs)` makes a user's call through the compiled program."""


class _Stage:
    def __init__(self, inner: Any, adapter: Adapter) -> None:
        self._inner = inner
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)


class Compiled(_Stage):
    """A `jax.stages.Compiled` that takes the user's arguments."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the compiled program on the arguments of the user's function."""
        return self._adapter(self._inner, *args, **kwargs)


class Lowered(_Stage):
    """A `jax.stages.Lowered` that keeps its adapter."""

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        """Compiles the program, as `jax.stages.Lowered.compile` does."""
        return Compiled(self._inner.compile(*args, **kwargs), self._adapter)


class Traced(_Stage):
    """A `jax.stages.Traced` that keeps its adapter."""

    def lower(self, **options: Any) -> Lowered:
        """Lowers the program, as `jax.stages.Traced.lower` does."""
        return Lowered(self._inner.lower(**options), self._adapter)


class Rearranged(Traced):
    """A traced call whose program has other arguments or results than the user's function."""

    def lower(self, **options: Any) -> Lowered:
        """Lowers the program, unless the caller is `jax.export`."""
        # `jax.export` passes options of its own, and would take the program without the adapter.
        if options.keys() - {"lowering_platforms"}:
            raise TypeError("to export this call, use ja.export, or give jax.export a jax.jit that makes it")
        return super().lower(**options)


def with_statics(statics: Statics, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Adapter | None:
    """Returns an adapter that lets a later call omit these static arguments, as `jit` does, or None without any."""
    positional = _positional(statics, args)
    named = {name: x for name, x in kwargs.items() if name in statics.names}
    count = len(args)

    def adapter(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        full = list(args)
        if len(args) == count - len(positional):
            for number, value in positional.items():
                full.insert(number, value)
        return compiled(*full, **named | kwargs)

    return adapter if positional or named else None


def without_statics(statics: Statics, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Adapter | None:
    """Returns an adapter that checks and drops the static arguments, which a program from `jit` does not take.

    It returns None if this call has no static arguments.
    """

    def marked(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
        args, kwargs = statics.mark(args, kwargs)
        return {**_positional(statics, args), **{name: x for name, x in kwargs.items() if name in statics.names}}

    expected = marked(args, kwargs)

    def adapter(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if marked(args, kwargs) != expected:
            raise mismatch_error()
        dynamic = [x for number, x in enumerate(args) if number not in expected]
        return compiled(*dynamic, **{name: x for name, x in kwargs.items() if name not in expected})

    return adapter if expected else None


def mismatch_error() -> TypeError:
    """Returns the error for calling a compiled program with arguments that it was not traced for."""
    return TypeError("the function was compiled for other static values or another tree of arguments; lower it again")


def _positional(statics: Statics, args: Sequence[Any]) -> dict[int, Any]:
    """Returns the static positional arguments, by position."""
    return {number: x for number, x in enumerate(args) if {number, number - len(args)} & statics.numbers}
