"""States that `vmap` or `pmap` made, whose arrays all have leading axes for the runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.layouts import Shape
from jaxsparse._core.trees import Arrays, PyTree
from jaxsparse._tools.values import is_nonzero, on_host


def runs_of(states: list[Any]) -> Shape:
    """The shape of the leading axes. It is empty for the state of one run."""
    return np.shape(states[0].checksum) if states else ()


def weights_have_runs(weights: Arrays, states: list[Any]) -> bool:
    """Whether the weights have the states' leading axes too, or were unreplicated."""
    runs = runs_of(states)
    for state in states:
        for name in state.taken().keys() & weights.keys():
            return bool(runs) and weights[name].ndim == state.taken()[name].ndim
    return bool(runs) and all(weight.shape[: len(runs)] == runs for weight in weights.values())


def first_replica(tree: PyTree, runs: Shape) -> PyTree:
    """One of the copies that `pmap` keeps. Refuses runs that differ in their zeros or counts."""

    def first(leaf: Any) -> Any:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf[(0,) * len(runs)]
        copies = on_host(leaf).reshape(-1, *leaf.shape[len(runs) :])
        compared = is_nonzero(copies) if jnp.issubdtype(leaf.dtype, jnp.floating) else copies
        if (compared != compared[:1]).any():
            raise ValueError(
                f"opt_state holds {len(copies)} runs that differ, as vmap makes them. Choose one, "
                "with jax.tree.map(lambda x: x[0], (params, opt_state))."
            )
        return copies[0]

    return jax.tree.map(first, tree) if runs else tree
