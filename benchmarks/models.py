"""The framework models and files that `speed` measures."""

import functools
import pathlib
import tempfile
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import jaxsparse
from benchmarks.timing import Timed, looping, seconds


def train_state(tx: Any, params: Any, grads: Any) -> Timed:
    """One step of a stock `TrainState`."""
    state = TrainState.create(apply_fn=None, params=jax.tree.map(jnp.copy, params), tx=tx)
    step = jax.jit(lambda state, g: (state.apply_gradients(grads=g),), donate_argnums=0)
    return looping(step, (state,), grads)


def nnx_optimizer(tx: Any, params: Any, grads: Any) -> Timed:
    """One step of a stock `nnx.Optimizer`."""
    from flax import nnx

    def module(tree: Any) -> Any:
        return nnx.Dict(
            {n: nnx.Dict(kernel=nnx.Param(w["kernel"].copy())) for n, w in tree.items()}
        )

    model, grads = module(params), nnx.state(module(grads))
    graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, grads: Any) -> tuple[Any]:
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, grads)
        return (nnx.state((model, optimizer)),)

    return looping(step, (state,), grads)


class Transformer(nn.Module):
    """Two blocks of width 256, over bytes."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, causal = nn.Embed(256, 256)(tokens), nn.make_causal_mask(tokens)
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=causal)
            x += nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.LayerNorm()(x))))
        return nn.Dense(256, name="lm_head")(x)


def language_model(tx: Any) -> tuple[Any, ...]:
    """A whole training step on 8 sequences of 128 tokens, as the arguments of `looping`."""
    tokens = jax.random.randint(jax.random.key(0), (8, 129), 0, 256)
    params = Transformer().init(jax.random.key(1), tokens)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        logits = Transformer().apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    return step, (params, tx.init(params)), tokens


def file_figures(params: Any, state: Any) -> tuple[str, ...]:
    """The size against dense float32, and the times to save and to load."""
    dense = sum(4 * leaf.size for leaf in jax.tree.leaves(jax.block_until_ready(params)))
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.safetensors")
        save, load = (
            seconds(lambda: jaxsparse.save(path, params, state)),
            seconds(lambda: jaxsparse.load(path)),
        )
        return (
            f"{dense / path.stat().st_size:.1f}x smaller",
            f"save {save:.2f} s",
            f"load {load:.2f} s",
        )
