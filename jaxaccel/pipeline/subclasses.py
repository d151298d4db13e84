"""The class of an accelerated NNX module. It is one for all copies, and each copy holds its own jitted methods."""

import contextvars
import copyreg
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from flax import nnx

_ATTRIBUTE = "_accelerated_methods"

_traced: contextvars.ContextVar[Any] = contextvars.ContextVar("traced", default=None)
"""The methods of the module that is being traced. Its other methods are then part of that program."""


@dataclasses.dataclass(frozen=True, repr=False)
class _Methods:
    """A static attribute of the module. Copies that compute the same are equal in it, and so have one treedef."""

    behaviour: Hashable
    jitted: dict[str, Callable[..., Any]] = dataclasses.field(default_factory=dict, compare=False)

    def __deepcopy__(self, memo: Any) -> "_Methods":
        return self

    def __repr__(self) -> str:
        return repr(tuple(self.jitted))


class PlainMethod:
    """A method of the user's class, as a function that can be pickled and is traced as one program."""

    def __init__(self, plain: type, name: str) -> None:
        self._plain = plain
        self._name = name
        functools.update_wrapper(self, getattr(plain, name), updated=())

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = _traced.set(getattr(module, _ATTRIBUTE, None))
        try:
            return getattr(self._plain, self._name)(module, *args, **kwargs)
        finally:
            _traced.reset(token)

    def __reduce__(self) -> tuple[Any, ...]:
        return PlainMethod, (self._plain, self._name)


def plain_copy(module: nnx.Module) -> Any:
    """Returns a copy of the user's own class, also of a module that is accelerated already."""
    copy = nnx.clone(module)
    if vars(copy).pop(_ATTRIBUTE, None):
        object.__setattr__(copy, "__class__", type(copy).__base__)
    return copy


def attach(module: nnx.Module, names: Iterable[str], behaviour: Hashable) -> dict[str, Callable[..., Any]]:
    """Makes the methods of these names run what the returned dict will hold.

    Args:
      module: from `plain_copy`. It is changed in place.
      names: of the methods.
      behaviour: equal for two modules only if the jitted methods of one can stand for those of the other.
    """
    methods = _Methods((type(module), behaviour))
    object.__setattr__(module, "__class__", _subclass(type(module), tuple(sorted(names))))
    object.__setattr__(module, _ATTRIBUTE, methods)
    return methods.jitted


def _call(plain: type, name: str, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    methods = getattr(module, _ATTRIBUTE)
    # Not `is`: the cache of a `jit` inside the module may hand back the equal methods of another copy.
    method = getattr(plain, name) if _traced.get() == methods else methods.jitted[name]
    return method(module, *args, **kwargs)


def _blank(plain: type, names: tuple[str, ...]) -> Any:
    return object.__new__(_subclass(plain, names))


@functools.cache
def _subclass(plain: Any, names: tuple[str, ...]) -> type:
    def replacement(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(plain, name))
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return _call(plain, name, self, *args, **kwargs)

        return method

    # Pickle finds no class by this name, and asks for another way only by the class's own type. A `GraphDef` needs it.
    meta = type("AcceleratedMeta", (type(plain),), {})
    copyreg.pickle(meta, lambda _: (_subclass, (plain, names)))

    class Subclass(plain, metaclass=meta):  # type: ignore[metaclass]
        @property
        def accelerated(self) -> Any:
            return getattr(self, _ATTRIBUTE).jitted["__call__"]

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            """Left alone, cloudpickle would make another class."""
            return _blank, (plain, names), self.__getstate__()

    for name in names:
        setattr(Subclass, name, replacement(name))
    Subclass.__name__ = Subclass.__qualname__ = f"Accelerated{plain.__name__}"
    return Subclass
