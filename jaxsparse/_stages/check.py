"""Right or loud: noticing that the second half of a step did not run, where that did harm."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxsparse._core.sharding import anywhere, mesh_of, on_one_device, with_automatic_axes
from jaxsparse._core.trees import Arrays, listing
from jaxsparse._numerics.hashing import mix, positions
from jaxsparse._numerics.topk import order_keys


@functools.partial(jax.jit, keep_unused=True)
def at_rest(beside: Arrays) -> tuple[jax.Array, jax.Array]:
    """The first `settled` and `checksum`, on the devices of `beside`, for Orbax to restore to."""
    return with_automatic_axes(lambda _: (jnp.bool(True), jnp.uint32(0)), beside, like=(0, 0))


def check(
    state: Any, faults: Callable[[], Arrays], fixed: Callable[[], Arrays], what: str
) -> tuple[jax.Array | None, Any]:
    """Raises if the second half did not run, and a fault is flagged or `fixed()` has changed.

    Returns whether all is well, for `poisoned`, and the state, now waiting for its second half.
    """
    if state.settled is None:
        return None, state

    def inspect() -> jax.Array:
        found = {repr(name): flag for name, flag in faults().items()}
        if values := fixed():
            found[f"some of {listing(values)}"] = _checksum(values) != state.checksum
        flags = jnp.array(list(found.values()), bool) & ~state.settled
        return jax.lax.cond(
            anywhere(flags.any()), lambda: _alarm(flags, list(found), what), lambda: jnp.bool(True)
        )

    ok = jax.lax.cond(anywhere(~state.settled), inspect, lambda: jnp.bool(True))
    # The second half discards this checksum, and then the compiler never computes it.
    return ok, state._replace(settled=jnp.zeros_like(state.settled), checksum=_checksum(fixed()))


def _checksum(values: Arrays) -> jax.Array:
    total = jnp.uint32(0)
    for value in values.values():
        words = order_keys(value).astype(jnp.uint32) ^ mix(positions(value.shape))
        total += mix(words).sum(dtype=jnp.uint32)
    return total


def poisoned(grads: Arrays, ok: jax.Array | None) -> Arrays:
    """`grads`, or NaN after a failed check, since a runtime may swallow the exception."""
    return grads if ok is None else {n: jnp.where(ok, g, jnp.nan) for n, g in grads.items()}


def _alarm(flags: jax.Array, names: list[str], what: str) -> jax.Array:
    def report(flags: np.ndarray, may_raise: np.ndarray) -> Any:
        flags = np.asarray(flags)
        faulty = [name for i, name in enumerate(names) if flags[..., i].any()]
        message = (
            f"jaxsparse: {what}: {', '.join(faulty[:5])}. Call jaxsparse.apply_updates(params, "
            "updates, opt_state) in place of optax.apply_updates and keep both its results, or "
            "wrap the whole chain in jaxsparse.enforce(tx)."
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
