"""One step of each framework's stock trainer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax.training.train_state import TrainState

from benchmarks.timing import Timed, looping


def train_state(tx: Any, params: Any, grads: Any) -> Timed:
    """One step of a stock `TrainState`."""
    state = TrainState.create(apply_fn=None, params=jax.tree.map(jnp.copy, params), tx=tx)
    step = jax.jit(lambda state, g: (state.apply_gradients(grads=g),), donate_argnums=0)
    return looping(step, (state,), grads)


def nnx_optimizer(tx: Any, params: Any, grads: Any) -> Timed:
    """One step of a stock `nnx.Optimizer`."""
    from flax import nnx

    class Module(nnx.Module):
        def __init__(self, tree: Any) -> None:
            for key, node in tree.items():
                setattr(
                    self, key, Module(node) if isinstance(node, dict) else nnx.Param(node.copy())
                )

    model, grads = Module(params), nnx.state(Module(grads))
    graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, grads: Any) -> tuple[Any]:
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, grads)
        return (nnx.state((model, optimizer)),)

    return looping(step, (state,), grads)
