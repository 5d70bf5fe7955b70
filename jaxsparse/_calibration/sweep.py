"""Fixing one input's weights at a time, while the later ones make up for the error.

This is the solver of GPTQ and SparseGPT (Frantar et al.).
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# `choose(weights, cost, start)` sees a run of inputs as they are when the sweep gets there, and
# returns something for each weight, such as a mask. `fix(weights, choices)` applies it.
Choose = Callable[[jax.Array, jax.Array, jax.Array], Any]
Fix = Callable[[jax.Array, Any], jax.Array]

BLOCK = 128


def sweep(weights: jax.Array, factor: jax.Array, choose: Choose, fix: Fix, run: int) -> jax.Array:
    """The fixed (inputs, outputs). `factor` is the Hessian's `inverse_factor`.

    The inputs are padded to whole runs with zero weights, which `choose` sees too.
    """
    inputs = len(weights)
    block = run * max(min(BLOCK, inputs) // run, 1)
    padding = -inputs % block
    weights = jnp.pad(weights, [(0, padding), (0, 0)])
    factor = jnp.pad(factor, (0, padding)) + jnp.diag(jnp.arange(inputs + padding) >= inputs)

    def solve(
        weights: jax.Array, factor: jax.Array, start: Any, sizes: Sequence[int], choices: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The fixed weights and their errors, in parts of `sizes[0]` inputs, then `sizes[1]`..."""
        if choices is None and len(weights) == run:
            choices = choose(weights, jnp.diagonal(factor)[:, None] ** -2, start)
        if not sizes:
            fixed = fix(weights, choices)
            return fixed, (weights - fixed) / factor
        size = sizes[0]

        def step(errors: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
            def part(array: jax.Array, axis: int = 0) -> jax.Array:
                return lax.dynamic_slice_in_dim(array, first, size, axis)

            columns = part(factor, axis=1)
            updated = part(weights) - columns.T @ errors
            own_choices = jax.tree.map(part, choices)
            fixed, new = solve(updated, part(columns), start + first, sizes[1:], own_choices)
            return lax.dynamic_update_slice_in_dim(errors, new, first, 0), fixed

        errors, fixed = lax.scan(step, jnp.zeros_like(weights), jnp.arange(0, len(weights), size))
        return fixed.reshape(weights.shape), errors

    # Small parts update only their own block, so that most of the work is in large products.
    sizes = sorted({block, run, 1} | ({16} if run % 16 == 0 else set()), reverse=True)
    return solve(weights, factor, 0, sizes, None)[0][:inputs]


def rows_at(array: jax.Array, start: jax.Array, count: int) -> jax.Array:
    """`count` rows from `start`, for a `choose`. Past the end they are zeros."""
    return array.at[start + jnp.arange(count)].get(mode="fill", fill_value=0)
