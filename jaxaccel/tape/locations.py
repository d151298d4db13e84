"""Where an equation comes from: its named scopes and transforms, its Python stack, and the user's line."""

import functools
import os
import sysconfig
from typing import Any, NamedTuple

import flax
import jax

from jaxaccel.tape.entries import Source
from jaxaccel.tracing.jaxprs import Equation

_JAX = os.path.dirname(jax.__file__) + os.sep
_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(flax.__file__) + os.sep,
    sysconfig.get_path("stdlib") + os.sep,
    "<frozen ",
)


@functools.lru_cache(4096)
def _is_user_file(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and not {"site-packages", "dist-packages"} & set(file.split(os.sep))


class Location(NamedTuple):
    """Where one equation is in the user's program.

    Attributes:
      scopes: the named scopes around it, from the outermost.
      transforms: "jvp" and "transpose" if it stems from those, "pullback" if it is the transpose of a jvp, and
        "recomputed" if `jax.checkpoint` repeats it.
      stack: a number for each Python call outside JAX that leads to it, from the outermost.
      call_site: the end of `stack`, inside the innermost traced function. A derivative has the same call site as the
        operation that it differentiates.
      source: the innermost line of the user's code on the stack.
      in_jax: whether it is inside one of JAX's own jitted functions, whose Python frames are ignored.
    """

    scopes: tuple[str, ...] = ()
    transforms: frozenset[str] = frozenset()
    stack: tuple[int, ...] = ()
    call_site: tuple[int, ...] = ()
    source: Source | None = None
    in_jax: bool = False


class LocationReader:
    """Reads the locations of one program's equations. It numbers Python calls in the order in which it meets them."""

    def __init__(self) -> None:
        self._call_numbers: dict[tuple[int, int], int] = {}
        self._interned: dict[Location, Location] = {}

    def read(self, eqn: Equation, outer: Location) -> Location:
        """Returns the location of an equation in a body that was entered at `outer`."""
        scopes, transforms = read_name_stack(eqn.source_info.name_stack)
        location = outer._replace(scopes=outer.scopes + scopes, transforms=outer.transforms | transforms)
        if not outer.in_jax and (traceback := eqn.source_info.traceback):
            all_frames = zip(*traceback.raw_frames(), strict=True)
            frames = [(code, offset) for code, offset in all_frames if not code.co_filename.startswith(_JAX)]
            call_site = tuple(self._call_number(code, offset) for code, offset in reversed(frames))
            user_lines = (
                Source(code.co_filename, traceback.code_addr2line(code, offset))
                for code, offset in frames
                if _is_user_file(code.co_filename)
            )
            if call_site:
                source = next(user_lines, outer.source)
                location = location._replace(stack=outer.stack + call_site, call_site=call_site, source=source)
        return self._interned.setdefault(location, location)

    def _call_number(self, code: Any, offset: int) -> int:
        return self._call_numbers.setdefault((id(code), offset), len(self._call_numbers))


def enter_body(location: Location, body: Any) -> Location:
    """Returns the location from which the equations of a called jaxpr are read.

    JAX traces its own jitted functions once, so the frames inside them may be those of another caller.
    """
    file = getattr(getattr(body, "jaxpr", body).debug_info, "func_filename", None) or ""
    is_jax_function = file.startswith(_JAX) and os.sep + "lax" + os.sep not in file
    return location._replace(in_jax=True) if is_jax_function else location


def read_name_stack(name_stack: Any) -> tuple[tuple[str, ...], frozenset[str]]:
    """Returns the `scopes` and the `transforms` of a `Location`."""
    scopes: list[str] = []
    transforms: set[str] = set()
    transposed_at = None
    for element in name_stack.stack:
        if type(element).__name__ == "Transform":
            if element.name == "transpose":
                transposed_at = len(scopes)
            elif element.name == "jvp" and transposed_at is not None:
                transforms.add("pullback")
                del scopes[transposed_at:]  # the backward pass of `checkpoint` says its scopes twice
            transforms |= {element.name} & {"jvp", "transpose"}
        elif element.name == "rematted_computation":
            transforms.add("recomputed")
        elif not _is_noise(element.name):
            scopes.append(element.name)
    return tuple(scopes), frozenset(transforms)


def _is_noise(name: str) -> bool:
    """Returns whether a scope tells no layers apart: the formula of a `jnp.einsum`, or an Equinox class name."""
    is_formula = ("->" in name or "," in name) and all(c.isalpha() or c in ".,-> " for c in name)
    return is_formula or name.startswith("eqx.")
