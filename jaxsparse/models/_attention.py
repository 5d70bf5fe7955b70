"""What the language models share."""

import jax
import jax.numpy as jnp


def causal_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """From (batch, time, heads, size) to (batch, time, heads * size). Heads may share keys."""
    batch, time, heads, size = query.shape
    key, value = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (key, value))
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    scores = (query * size**-0.5 @ key.mT).astype(jnp.float32)
    scores = jnp.where(jnp.tri(time, dtype=bool), scores, -jnp.inf)
    mixed = jax.nn.softmax(scores).astype(value.dtype) @ value
    return mixed.swapaxes(1, 2).reshape(batch, time, heads * size)
