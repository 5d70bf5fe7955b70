"""Arrays that hold the kept entries of a weight alone."""

import math
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from jaxsparse._core.layouts import Shape

_IN_ORDER: dict[str, Any] = {
    "indices_are_sorted": True,
    "unique_indices": True,
    "mode": "promise_in_bounds",
    "wrap_negative_indices": False,
}


class PackedUpdate(NamedTuple):
    """An update from `compact`. Its indices stay in the state, where no later stage scales them."""

    values: jax.Array

    def __radd__(self, other: Any) -> NoReturn:
        raise TypeError(
            "compact gives packed updates, which optax.apply_updates cannot apply. Call "
            "jaxsparse.apply_updates in its place, or wrap the chain in jaxsparse.enforce."
        )


def indices_of(mask: jax.Array, count: int) -> jax.Array:
    """The flat indices of the `count` True entries.

    They keep the mask's rank, because a weight-decay mask often goes by `ndim`.
    """
    flat = mask.ravel()
    slots = jnp.where(flat, jnp.cumsum(flat, dtype=jnp.int32) - 1, count)
    indices = (
        jnp.zeros(count, jnp.int32)
        .at[slots]
        .set(jnp.arange(flat.size, dtype=jnp.int32), mode="drop")
    )
    return indices.reshape((1,) * (mask.ndim - 1) + (count,))


def gather(dense: jax.Array, indices: jax.Array) -> jax.Array:
    """The entries of `dense` at `indices`."""
    return dense.ravel().at[indices.ravel()].get(**_IN_ORDER).reshape(indices.shape)


def add_at(dense: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    """`dense` plus `values` at `indices`, rounded once, as `optax.apply_updates` would."""
    entries = dense.ravel().at[indices.ravel()]
    if values.dtype == dense.dtype:
        return entries.add(values.ravel(), **_IN_ORDER).reshape(dense.shape)
    total = (gather(dense, indices) + values).astype(dense.dtype)
    return entries.set(total.ravel(), **_IN_ORDER).reshape(dense.shape)


def unpack(shape: Shape, indices: jax.Array, values: jax.Array) -> jax.Array:
    """Zeros, with `values` at `indices`."""
    zeros = jnp.zeros(math.prod(shape), values.dtype)
    return zeros.at[indices.ravel()].set(values.ravel(), **_IN_ORDER).reshape(shape)
