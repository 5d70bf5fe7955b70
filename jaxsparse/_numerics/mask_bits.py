"""A mask's state: one byte for each weight, with the mask before and after the last update.

On an update step both masks are needed, and one buffer lets XLA update it in place.
"""

import jax
import jax.numpy as jnp

from jaxsparse._core.reductions import total

BEFORE, NOW = 1, 2


@jax.jit
def encode(before: jax.Array, now: jax.Array) -> jax.Array:
    """Two boolean masks in one array."""
    return before.astype(jnp.uint8) * BEFORE + now.astype(jnp.uint8) * NOW


def kept(bits: jax.Array) -> jax.Array:
    """The current mask."""
    return bits >= NOW


def unchanged(bits: jax.Array) -> jax.Array:
    """The bits after an update step that leaves this mask as it is."""
    return encode(kept(bits), kept(bits))


def changed(bits: jax.Array) -> jax.Array:
    """Where the last update dropped or grew a weight."""
    return (bits == BEFORE) | (bits == NOW)


def newborn(bits: jax.Array, updated: jax.Array) -> jax.Array:
    """Where a weight was grown on this very step."""
    return (bits == NOW) & updated


@jax.jit  # traced once for each shape
def kept_on_entry(bits: jax.Array, updated: jax.Array) -> jax.Array:
    """The mask with which this step began."""
    return bits & jnp.where(updated, jnp.uint8(BEFORE), jnp.uint8(NOW)) != 0


@jax.jit
def kept_throughout(bits: jax.Array, updated: jax.Array) -> jax.Array:
    """Where a weight may be non-zero after this step: kept, and not just grown."""
    return bits >= jnp.uint8(NOW) + updated


@jax.jit
def tally(flags: jax.Array) -> jax.Array:
    """How many flags are set, as a float32, which cannot overflow."""
    rows = None if flags.size < 2**31 else (flags.ndim - 1,)
    return total(flags.astype(jnp.int32), rows).sum(dtype=jnp.float32)
