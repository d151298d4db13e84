"""A user's function, jitted and rewritten for whichever packed weights each call holds."""

import contextvars
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax

from jaxaccel.formats import trees
from jaxaccel.formats.floats import as_computed
from jaxaccel.formats.spec import Activations
from jaxaccel.formats.variables import weight_in
from jaxaccel.kernels.checks import check_activations
from jaxaccel.tracing import ahead, calls, jaxprs, rewrite, snapshots
from jaxaccel.tracing.calls import Frame, Statics
from jaxaccel.tracing.fusion.replace import PATTERNS, Fuser, Fusion
from jaxaccel.tracing.trainable import Slot

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
Changes = dict[int, Any]
"""The new values of NNX variables, as from `calls.run_pure`."""

_untraced: contextvars.ContextVar[Arguments] = contextvars.ContextVar("untraced")
"""The arguments of a direct call as they were given. Tracing hides which of them are Python's numbers."""


class _NotDirect(Exception):
    """Raised while `jax.jit` traces a call that cannot take the direct path."""


class _DonationMismatch(Exception):
    """Raised while a call is traced, if the function donates other arrays than the call assumed."""

    def __init__(self, numbers: frozenset[int]) -> None:
        self.numbers = numbers


class PackedFunction:
    """A jitted `fn` that accepts packed weights. It donates what `fn` donates, and carries NNX state out.

    A call takes one of two paths. The direct path hands the arguments to `jax.jit` as they are, and costs little more
    than that. The other flattens them in Python first. It is used once any call has had an NNX module or leaves that
    are not arrays, has changed a variable, or has donated by itself.

    Args:
      fn: the function, written for floats.
      activations: as for `matmul`.
      statics: the static arguments, as for `calls.flatten_call`.
      prepare: takes the call's `args` and `kwargs`, and returns arrays to put into the first argument, by path.
      products: the dtype that the operands of float32 matmuls are narrowed to.
      patterns: the names of the patterns to fuse.
      donate: the arguments to donate. Of the first, only the variables that a call replaces are donated.
      name: the name of its `jit`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        activations: str | None,
        statics: Statics | None,
        *,
        prepare: Callable[[tuple[Any, ...], dict[str, Any]], Mapping[str, Any]] | None = None,
        products: str | None = None,
        patterns: Collection[str] = (),
        donate: Statics | None = None,
        name: str = "accelerated",
    ) -> None:
        self._name = name
        self._fn = fn
        self._activations = activations
        self._statics = statics
        self._prepare = prepare
        self._products = products
        self._patterns = patterns
        donate = donate or Statics()
        self._donate = donate
        self._donations: dict[Frame, frozenset[int]] = {}
        self._snapshots = snapshots.Snapshots(statics)
        self._fusions: dict[Any, tuple[Fusion, ...]] = {}

        def accelerated(*args: Any) -> tuple[Any, Changes]:
            return self._run(*args)

        accelerated.__name__ = name
        self._flat_jit = jax.jit(accelerated, static_argnums=(0, 1), donate_argnums=3)
        self._direct_jit = self._jit_directly(Statics())
        self._donating_direct_jit = self._jit_directly(donate) if donate.numbers or donate.names else self._direct_jit
        has_negative_statics = any(number < 0 for number in (statics or Statics()).numbers)
        self._may_be_direct = 0 not in donate.numbers and not has_negative_statics
        self._is_direct = self._may_be_direct and prepare is None

    def __reduce__(self) -> tuple[Any, ...]:
        options: dict[str, Any] = {
            "prepare": self._prepare,
            "products": self._products,
            "patterns": self._patterns,
            "donate": self._donate,
            "name": self._name,
        }
        return functools.partial(PackedFunction, **options), (self._fn, self._activations, self._statics)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the function's result, and applies its changes to the caller's NNX variables."""
        if self._is_direct and (result := self._directly(self._donating_direct_jit, args, kwargs)) is not _NotDirect:
            return result
        arrays, frame, variables = self._snapshots.flatten_call(args, kwargs)
        result, changes = self._with_frame(self._flat_jit, arrays, frame, donate=True)
        calls.set_variables((args, kwargs), changes, variables)
        return result

    @property
    def donates(self) -> bool:
        """Whether any call so far has donated an argument."""
        return any(self._donations.values())

    def like(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Returns this as a plain function with the name and signature of `fn`."""
        return functools.wraps(fn, updated=())(lambda *args, **kwargs: self(*args, **kwargs))

    def pure(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Changes]:
        """Returns the result and the changes of state, which are not applied. Nothing is donated."""
        if self._is_direct and (result := self._directly(self._direct_jit, args, kwargs)) is not _NotDirect:
            return result, {}
        arrays, frame, _ = self._snapshots.flatten_call(args, kwargs)
        result, changes = self._with_frame(self._flat_jit, arrays, frame, donate=False)
        return result, changes

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the `jax.stages.Traced` of a call, or one from `ahead`. Compiled, it takes the same arguments."""
        return self._trace(self._may_be_direct, args, kwargs)

    def _trace(self, directly: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if directly and (traced := self._directly(self._donating_direct_jit.trace, args, kwargs)) is not _NotDirect:
            adapter = ahead.without_statics(self._statics or Statics(), args, kwargs)
            return ahead.Traced(traced, adapter) if adapter else traced
        arrays, frame, _ = self._snapshots.flatten_call(args, kwargs)
        traced = self._with_frame(self._flat_jit.trace, arrays, frame, donate=True)
        return ahead.Rearranged(traced, functools.partial(self._call_compiled, frame))

    def trace_pure(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the `jax.stages.Traced` of `pure`."""
        arrays, frame, _ = self._snapshots.flatten_call(args, kwargs)
        return self._with_frame(self._flat_jit.trace, arrays, frame, donate=False)

    def fusions(self, /, *args: Any, **kwargs: Any) -> tuple[Fusion, ...]:
        """Returns what was fused, and what nearly was, in the last program for weights that are packed as these are."""
        key = jax.tree.structure(args[:1])
        if key not in self._fusions:
            self._trace(self._is_direct, args, kwargs)
        return self._fusions[key]

    def _call_compiled(self, expected: Frame, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        arrays, frame, variables = self._snapshots.flatten_call(args, kwargs)
        if frame != expected:
            raise ahead.mismatch_error()
        result, changes = self._with_frame(lambda _, __, *given: compiled(*given), arrays, frame, donate=True)
        calls.set_variables((args, kwargs), changes, variables)
        return result

    def _directly(self, jitted: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Calls `jitted` on the arguments as they are, or else disables the direct path and returns `_NotDirect`."""
        token = _untraced.set((args, kwargs))
        try:
            return jitted(*args, **kwargs)
        except _NotDirect:
            pass
        except (TypeError, ValueError):  # `jit` refuses a leaf that is no array before it traces.
            if self._suits_jit(args, kwargs):
                raise
        finally:
            _untraced.reset(token)
        self._is_direct = False
        return _NotDirect

    def _suits_jit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether every leaf is an array or a static argument, and `jax.jit` is the quickest to find them."""
        arrays, frame = calls.flatten_call(args, kwargs, self._statics)
        leaves = frame.leaves
        # `jit` would run the program for such a scalar also on a Python value, which is static here.
        without_numbers = jax.tree.leaves(args[:1]) if self._statics else arrays
        if any(map(_is_like_a_bool, arrays)) or any(map(_is_like_a_number, without_numbers)):
            return False
        statics = self._statics or Statics()
        static_count = len(statics.numbers & set(range(len(args)))) + len(statics.names & kwargs.keys())
        return leaves.count(None) + static_count == len(leaves) and not (args and snapshots.applies_to(args[0]))

    def _jit_directly(self, donate: Statics) -> Any:
        """Returns the jitted function of the direct path, which donates these arguments."""

        def accelerated(*args: Any, **kwargs: Any) -> Any:
            if not self._suits_jit(*_untraced.get()):
                raise _NotDirect
            arrays, frame = calls.flatten_call(args, kwargs, self._statics)
            asked = _arrays_of(self._donate, frame)
            self._donations.setdefault(frame, asked)
            result, changes = self._with_frame(self._run, arrays, frame, donate=True)
            if changes or self._donations[frame] != asked:
                raise _NotDirect
            return result

        accelerated.__name__ = self._name
        statics = self._statics or Statics()
        return jax.jit(
            accelerated,
            static_argnums=tuple(statics.numbers),
            static_argnames=tuple(statics.names),
            donate_argnums=tuple(donate.numbers),
            donate_argnames=tuple(donate.names),
        )

    def _with_frame(self, run: Callable[..., Any], arrays: list[Any], frame: Frame, donate: bool) -> Any:
        """Calls `run` on a flattened call.

        Only tracing shows what is donated. So a call assumes what the last one with this frame found, and may retry.
        """

        def attempt(numbers: frozenset[int]) -> Any:
            if not (numbers and donate):
                return run(frame, numbers, arrays, {})
            kept = [None if number in numbers else x for number, x in enumerate(arrays)]
            return run(frame, numbers, kept, {number: arrays[number] for number in numbers})

        try:
            return attempt(self._donations.get(frame, frozenset()) if self._donations else frozenset())
        except _DonationMismatch as other:
            numbers = other.numbers
            self._donations[frame] = numbers
        return attempt(numbers)

    def _run(
        self, frame: Frame, numbers: frozenset[int], kept: list[Any], donated: dict[int, Any]
    ) -> tuple[Any, Changes]:
        """Traces the function with floats, and replays it on packed weights. `numbers` index the donated arrays."""
        given = [donated.get(number, x) for number, x in enumerate(kept)]
        call = frame.unflatten(given)
        weights = {id(variable.get_raw_value()): weight_in(variable) for variable in calls.variables(call)}
        arrays = [as_computed(weights.get(id(x), x)) for x in given]
        if self._prepare:
            args, kwargs = frame.unflatten(arrays)
            new = self._prepare(args, kwargs)
            arrays = [new.get(path, x) for x, path in itertools.zip_longest(arrays, trees.arrays_by_path(args[0]))]
        jaxpr, shapes = rewrite.trace(functools.partial(calls.run_pure, self._fn, frame), arrays)
        to_donate = _arrays_of(self._donate, frame) | jaxprs.donated_inputs(jaxpr)
        donates_state = 0 in self._donate.numbers
        if to_donate != numbers and not donates_state:
            raise _DonationMismatch(to_donate)

        fuser = Fuser(self._patterns)
        result, updates = rewrite.run_packed(jaxpr, shapes, arrays, self._activations, self._products, fuser)
        self._fusions[jax.tree.structure(call[0][:1])] = fuser.fusions
        # NNX's transformations set every variable. Returning a weight that only passed through would copy it.
        changes = calls.changed(updates, frame.unflatten(arrays))
        if donates_state:
            to_donate |= _replaced_state(frame, changes)
            if to_donate != numbers:
                raise _DonationMismatch(to_donate)
        return result, _variables_holding(call, donated.values()) | changes


def _is_like_a_bool(leaf: Any) -> bool:
    return bool(getattr(leaf, "shape", None) == () and leaf.dtype == bool)


def _is_like_a_number(leaf: Any) -> bool:
    return bool(getattr(leaf, "shape", None) == () and getattr(leaf, "weak_type", False))


def _with_slots(frame: Frame) -> Any:
    return frame.unflatten([Slot(number) for number in range(frame.leaves.count(None))])


def _slot_numbers(slots: Any) -> frozenset[int]:
    return frozenset(slot.number for slot in jax.tree.leaves(slots) if isinstance(slot, Slot))


def _arrays_of(chosen: Statics, frame: Frame) -> frozenset[int]:
    """Returns the indices of the arrays in the chosen arguments of a call, leaving out the first argument."""
    if not (chosen.numbers or chosen.names):
        return frozenset()
    args, kwargs = _with_slots(frame)
    positional = [x for number, x in enumerate(args) if number and number in chosen.numbers]
    return _slot_numbers([positional, [x for name, x in kwargs.items() if name in chosen.names]])


def _replaced_state(frame: Frame, changes: Changes) -> frozenset[int]:
    """Returns the indices of the arrays in the first argument's variables that a call replaces."""
    values = calls.variable_values(_with_slots(frame)[0][0])
    return _slot_numbers([value for number, value in enumerate(values) if number in changes])


def _variables_holding(tree: Any, arrays: Iterable[Any]) -> Changes:
    """Returns the values of the variables that hold any of these arrays. Once donated, they must be set again."""
    ids = set(map(id, arrays))
    values = enumerate(calls.variable_values(tree) if ids else [])
    return {number: x for number, x in values if ids.intersection(map(id, jax.tree.leaves(x, trees.is_stored)))}


def with_packed_weights(
    fn: Callable[..., Any], *, activations: Activations | None = None, fuse: bool = True
) -> Callable[..., Any]:
    """Makes a function accept `QuantizedArray` leaves wherever its arguments held floats.

    Contractions and lookups that suit the way a weight was packed run on it as it is. For any other use the weight
    is expanded, which is slow but correct. The result is jitted, with every leaf that is not an array as a static one,
    and can be transformed further. Changes to NNX variables are carried through.

    Args:
      fn: a function that was written for floats.
      activations: the precision of the activations in every product, as for `matmul`. By default each weight has its
        own.
      fuse: whether attention, and the operations around each packed product, run as one native call on a CPU.

    Returns:
      A function with the signature of `fn`.

    Raises:
      ValueError: if `activations` is unknown.
      TypeError: if `fuse` is not a boolean.

    Examples:
      >>> import jax.numpy as jnp, jaxaccel as ja
      >>> apply = with_packed_weights(lambda params, x: x @ params["w"])
      >>> apply({"w": ja.quantize(jnp.ones((64, 2)), "ternary")}, jnp.ones(64))
      Array([64., 64.], dtype=float32)
    """
    if activations is not None:
        check_activations("with_packed_weights", activations)
    name = rewrite.JIT_NAMES[activations]
    return PackedFunction(fn, activations, None, patterns=patterns_for(fuse), name=name).like(fn)


def patterns_for(fuse: object) -> tuple[str, ...]:
    """Returns the names of the patterns that `fuse=True` or `fuse=False` stands for."""
    if not isinstance(fuse, bool):
        raise TypeError(f"fuse must be True or False, not {fuse!r}; to choose among the patterns, use stages.fuse")
    return tuple(PATTERNS) if fuse else ()
