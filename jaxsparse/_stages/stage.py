"""What the three transformations share: their Optax interface, and taking parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core.filters import Filter, default_filter, matches, share_out
from jaxsparse._core.sharding import sharded_as, with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree, arrays, listing, put
from jaxsparse._stages.states import mismatch

Update = Callable[[Arrays, Any, Arrays], tuple[Arrays, Any]]


def weights_of(params: PyTree) -> Arrays:
    """The arrays of the `params` that `init` or `update` was given."""
    if params is None:
        raise ValueError(
            "params is None, but jaxsparse needs the weights: call "
            "tx.update(grads, opt_state, params)."
        )
    if isinstance(params, optax.LookaheadParams):
        raise ValueError(
            "params are LookaheadParams. Put jaxsparse inside the wrapper: "
            "optax.lookahead(optax.chain(sparsify(...), optimizer), ...)."
        )
    return arrays(params)


def optax_update(update: Update, held: Callable[[Any], PyTree]) -> Any:
    """An Optax `update` from one that works on arrays by name.

    It sees the gradients of the leaves of `held(state)`. It is jitted, because its branches
    would otherwise compile anew on every eager call.
    """

    @jax.jit
    def on_any_mesh(grads: Arrays, state: Any, weights: Arrays) -> tuple[Arrays, Any]:
        return with_automatic_axes(update, grads, state, weights, like=(grads, state))

    def update_fn(updates: PyTree, state: Any, params: PyTree = None, **_: Any) -> Any:
        weights, grads, names = weights_of(params), arrays(updates), arrays(held(state))
        if missing := [name for name in names if name not in grads]:
            raise mismatch(f"it has an entry for {listing(missing)}, but there is no gradient")
        grads, state = on_any_mesh({name: grads[name] for name in names}, state, weights)
        return put(updates, grads), state

    return update_fn


def take_again(
    filters: Sequence[Filter], held: PyTree, weights: Arrays, dense: Sequence[bool] = (False,)
) -> list[list[str]]:
    """The names that each filter took at `init`. Refuses a state that holds other ones."""
    names = sorted(arrays(held))
    if len(filters) == 1 and callable(filters[0]) and filters[0] is not default_filter:
        return [names]  # it may read the values, which are traced by now
    taken = share_out([matches(chosen, weights) for chosen in filters])
    expected = {name for own, skip in zip(taken, dense) if not skip for name in own}
    if odd := expected ^ {*names}:
        raise mismatch(f"they differ on whether param_filter takes {listing(sorted(odd))}")
    return taken


def zero_residual(weight: jax.Array) -> jax.Array:
    """Room for what `weight` cannot hold, in float32 at least."""
    return sharded_as(weight, jnp.zeros(weight.shape, jnp.promote_types(weight.dtype, "float32")))
