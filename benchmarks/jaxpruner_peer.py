"""JaxPruner's steps, from a checkout of google-research/jaxpruner, for `speed peers`."""

import importlib
import sys
from typing import Any

import jax
import optax

from benchmarks.timing import Timed, looping


def load(path: str) -> Any:
    """The package. It calls `jax.tree_map`, which JAX has dropped, with None as a leaf."""

    def tree_map(function: Any, *trees: Any, is_leaf: Any = None) -> Any:
        def stops(node: Any) -> bool:
            return node is None or bool(is_leaf and is_leaf(node))

        def apply(first: Any, *rest: Any) -> Any:
            return None if first is None and not rest else function(first, *rest)

        return jax.tree.map(apply, *trees, is_leaf=stops)

    jax.tree_map = tree_map  # type: ignore[attr-defined]
    sys.path.append(path)
    return importlib.import_module("jaxpruner")


def training(jaxpruner: Any, freq: int | None, params: Any, grads: Any) -> Timed:
    """One more Adam step at 90% on each call: static, or RigL with an update every `freq` steps."""
    distribution = importlib.import_module("jaxpruner.sparsity_distributions")
    options = {"sparsity_distribution_fn": lambda params: distribution.uniform(params, 0.9)}
    if freq is None:
        updater = jaxpruner.StaticRandomSparse(**options)
    else:
        schedule = jaxpruner.PeriodicSchedule(freq, update_start_step=1, update_end_step=10**9)
        updater = jaxpruner.RigL(scheduler=schedule, drop_fraction_fn=lambda _: 0.3, **options)
    tx = updater.wrap_optax(optax.adam(1e-3))

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return updater.post_gradient_update(optax.apply_updates(params, updates), state), state

    params = jax.tree.map(lambda weight: weight.copy(), params)
    state = jax.tree.map(jax.numpy.array, tx.init(params))
    return looping(jax.jit(step, donate_argnums=(0, 1)), (params, state), grads)
