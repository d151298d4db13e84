"""The class of an accelerated NNX module. All copies of a model share it, and each holds its own jitted methods."""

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
    """The jitted methods, as a static attribute. Copies that compute the same are equal in it, and share a treedef."""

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
        """Runs the method. Any accelerated methods that it calls on the module are traced inline."""
        token = _traced.set(getattr(module, _ATTRIBUTE, None))
        try:
            return getattr(self._plain, self._name)(module, *args, **kwargs)
        finally:
            _traced.reset(token)

    def __reduce__(self) -> tuple[Any, ...]:
        return PlainMethod, (self._plain, self._name)


def plain_copy(module: nnx.Module) -> Any:
    """Returns a copy of a module that has the user's class, even if the module is accelerated already."""
    copy = nnx.clone(module)
    if vars(copy).pop(_ATTRIBUTE, None):
        object.__setattr__(copy, "__class__", type(copy).__base__)
    return copy


def attach(module: nnx.Module, names: Iterable[str], behaviour: Hashable) -> dict[str, Callable[..., Any]]:
    """Changes a module's class so that some of its methods are looked up in a dict.

    Args:
      module: from `plain_copy`. It is changed in place.
      names: the names of the methods.
      behaviour: a key that is equal for two modules only if the jitted methods of one can replace those of the other.

    Returns:
      The dict, which the caller must fill with a jitted function for each name.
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
    """Returns an uninitialized accelerated module, for unpickling."""
    return object.__new__(_subclass(plain, names))


@functools.cache
def _subclass(plain: Any, names: tuple[str, ...]) -> type:
    """Returns the subclass of the user's class in which these methods are jitted."""

    def replacement(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(plain, name))
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return _call(plain, name, self, *args, **kwargs)

        return method

    # Pickling a `GraphDef` pickles this class, which cannot be found by name. Only a metaclass can customize that.
    meta = type("AcceleratedMeta", (type(plain),), {})
    copyreg.pickle(meta, lambda _: (_subclass, (plain, names)))

    class Subclass(plain, metaclass=meta):  # type: ignore[metaclass]
        @property
        def accelerated(self) -> Any:
            return getattr(self, _ATTRIBUTE).jitted["__call__"]

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            """Pickles the user's class and the names, since cloudpickle would otherwise make another class."""
            return _blank, (plain, names), self.__getstate__()

    for name in names:
        setattr(Subclass, name, replacement(name))
    Subclass.__name__ = f"Accelerated{plain.__name__}"
    Subclass.__qualname__ = Subclass.__name__
    return Subclass
