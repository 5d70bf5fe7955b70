"""What the three transformations share: their Optax interface and the right-or-loud check."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from jaxsparse._devices import anywhere, mesh_of, on_one_device, sharded_as, with_automatic_axes
from jaxsparse._filters import Filter, default_filter, matches, share_out
from jaxsparse._names import Arrays, PyTree, arrays, listing, put
from jaxsparse._states import mismatch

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


def unsettled(state: Any) -> Any:
    """`state`, marked as waiting for the second half of the step."""
    return state if state.settled is None else state._replace(settled=jnp.zeros_like(state.settled))


def check(settled: jax.Array | None, faults: Callable[[], Arrays], what: str) -> jax.Array | None:
    """Raises if the second half did not run and `faults()` has a flag set.

    Returns whether all is well, for `poisoned`: a runtime may swallow the exception.
    """
    if settled is None:
        return None

    def inspect() -> jax.Array:
        found = faults()
        flags = jnp.array(list(found.values()), bool) & ~settled
        return jax.lax.cond(
            anywhere(flags.any()), lambda: _alarm(flags, list(found), what), lambda: jnp.bool(True)
        )

    return jax.lax.cond(anywhere(~settled), inspect, lambda: jnp.bool(True))


def poisoned(grads: Arrays, ok: jax.Array | None) -> Arrays:
    """`grads`, or NaN after a failed check."""
    return grads if ok is None else {n: jnp.where(ok, g, jnp.nan) for n, g in grads.items()}


def _alarm(flags: jax.Array, names: list[str], what: str) -> jax.Array:
    def report(flags: np.ndarray, may_raise: np.ndarray) -> Any:
        flags = np.asarray(flags)
        faulty = [name for i, name in enumerate(names) if flags[..., i].any()]
        message = (
            f"jaxsparse: {what} in {listing(faulty)}. optax.apply_updates alone cannot prevent "
            "that. Call jaxsparse.apply_updates(params, updates, opt_state) in its place, or wrap "
            "the whole chain in jaxsparse.enforce(tx)."
        )
        if np.all(may_raise):
            raise RuntimeError(message)
        logging.getLogger("jaxsparse").error(message)
        return ~flags.any(-1)

    def call(flags: jax.Array, may_raise: Any = True) -> jax.Array:
        result = jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(report, result, flags, may_raise, vmap_method="expand_dims")

    # If one device raised alone, the others would wait for it in their next collective.
    mesh = mesh_of(flags)
    if mesh is None:
        return call(flags, on_one_device())
    if mesh.are_all_axes_manual:
        return call(flags)
    axes, whole = set(mesh.axis_names) - set(mesh.manual_axes), PartitionSpec()
    return jax.shard_map(call, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=axes)(flags)
