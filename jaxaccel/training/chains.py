"""Finding the transformations before and after ours in an `optax.chain`.

Optax tells a link nothing of its neighbours, and both sides matter here: a link before ours gets gradients with a
worker axis, and one after it takes a step whatever we return. So the running chains are read from the call stack.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

_CHAIN = optax.chain(optax.identity()).update.__code__
_NAMED_CHAIN = optax.named_chain().update.__code__

EXCHANGES: list[type] = []
"""The types of the states of our transformations that average over workers."""


@dataclasses.dataclass(frozen=True)
class Link:
    """A transformation in a chain, with the state and the parameters that it is called with."""

    update: Callable[..., Any]
    state: Any
    params: Any

    def has_state_of(self, *kinds: type) -> bool:
        """Whether the link's state is, or contains, a state of one of these types."""
        nodes = jax.tree.leaves(self.state, lambda node: isinstance(node, kinds))
        return any(isinstance(node, kinds) for node in nodes)

    def may_update_on_zeros(self) -> bool:
        """Whether the link might turn zero gradients into updates that are not zero.

        Momentum and noise need more state than a counter, and weight decay needs the parameters.
        """
        if not all(jnp.issubdtype(jnp.result_type(x), jnp.signedinteger) for x in jax.tree.leaves(self.state)):
            return True
        if self.params is None:
            return False
        try:
            jax.eval_shape(self.update, self.params, self.state, None)
        except (AttributeError, TypeError, ValueError):
            return True
        return False


def neighbours() -> tuple[list[Link], list[Link]]:
    """Returns the links that run before the caller and those that run after it, without other exchanges."""
    before: list[Link] = []
    after: list[Link] = []
    for links in _running_chains():
        ours = [number for number, link in enumerate(links) if link.has_state_of(*EXCHANGES)]
        if ours:
            before += [link for number, link in enumerate(links[: ours[-1]]) if number not in ours]
            after += links[ours[-1] + 1 :]
    return before, after


def _running_chains() -> Iterator[list[Link]]:
    """Yields the links of each chain whose `update` is on the call stack, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code in (_CHAIN, _NAMED_CHAIN):
            yield _links(frame.f_locals)


def _links(variables: Mapping[str, Any]) -> list[Link]:
    """Returns a chain's links, from the local variables of its `update`."""
    state = variables["state"]
    params = variables["params"]
    if isinstance(state, Mapping):
        return [Link(tx.update, state[name], params) for name, tx in variables["transforms"]]
    pairs = zip(variables["update_fns"], state, strict=True)
    return [Link(update, link_state, params) for update, link_state in pairs]
