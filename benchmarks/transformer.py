"""A Flax language model over bytes, and its training step, dense or sparse."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxsparse

LENGTH = 128


class Transformer(nn.Module):
    """Pre-norm blocks with heads of 64, and a feed-forward layer four times as wide."""

    width: int
    depth: int = 2
    dtype: Any = None

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width, dtype, causal = self.width, self.dtype, nn.make_causal_mask(tokens)
        x = nn.Embed(256, width)(tokens) + nn.Embed(LENGTH, width)(jnp.arange(tokens.shape[1]))
        for _ in range(self.depth):
            attention = nn.MultiHeadDotProductAttention(width // 64, dtype=dtype)
            x += attention(nn.LayerNorm()(x), mask=causal)
            hidden = nn.gelu(nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm()(x)))
            x += nn.Dense(width, dtype=dtype)(hidden)
        return nn.Dense(256, name="lm_head")(nn.LayerNorm()(x))

    @nn.nowrap
    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        """Nats for each byte, given the bytes before it."""
        logits = self.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def trainer(
    model: Transformer,
    sparsity: Any,
    optimizer: Any,
    compact: bool = True,
    backend: str | None = "auto",
) -> Any:
    """`step(params, state, tokens, scale)`, and its first `(params, state)`.

    With no `sparsity`, the step uses nothing from jaxsparse. With no `backend`, its products are
    dense. `scale` multiplies the updates.
    """
    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, LENGTH), int))
    if sparsity is None:
        tx, start = optimizer, (params, optimizer.init(params))
    else:
        tx = (jaxsparse.compact if compact else optax.chain)(sparsity, optimizer)
        start = jaxsparse.apply_masks(params, tx.init(params))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, tokens: jax.Array, scale: float) -> tuple[Any, Any]:
        if sparsity is None or backend is None:
            _, grads = jax.value_and_grad(model.loss)(params, tokens)
        else:
            gradient = jaxsparse.value_and_grad(model.loss, sparsity, backend=backend)
            _, grads = gradient(params, state, tokens)
        updates, state = tx.update(grads, state, params)
        updates = jax.tree.map(lambda update: scale * update, updates)
        if sparsity is None:
            return optax.apply_updates(params, updates), state
        return jaxsparse.apply_updates(params, updates, state)

    return step, start
