"""The methods that prune one layer: Wanda, SparseGPT and ADMM."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._calibration.hessian import damped, diagonal, inverse, inverse_factor, objective
from jaxsparse._calibration.layers import Layers, grouped, ungrouped
from jaxsparse._calibration.statistics import Statistics, hessians, input_norms, with_errors
from jaxsparse._calibration.sweep import BLOCK, rows_at, sweep
from jaxsparse._core.layouts import Layout
from jaxsparse._masks.rule import Rule
from jaxsparse._numerics.patterns import FAN_IN, UNSTRUCTURED, Grid, Pattern, grid_of
from jaxsparse._numerics.topk import order_keys, top

_PENALTIES = (0.3, 1.0, 3.0)  # ADMM's rho: the mask moves freely at first, then settles
_ROUNDS = 8  # at each penalty
_ROUNDS_WITH_FINAL_MASK = 3


class Selection(NamedTuple):
    """A rule's pattern, on the matrices of some `Layers`."""

    pattern: Pattern
    balance: tuple[int, int]
    layout: Layout
    feature_groups: int

    @classmethod
    def of(cls, rule: Rule, layers: Layers) -> "Selection":
        """It names neither the weight nor the layer, so that like layers are compiled once."""
        return cls(rule.pattern, rule.balance, layers.matrix_layout, layers.feature_groups)

    @property
    def grid(self) -> Grid:
        """The grid of one matrix."""
        return grid_of("", self.layout.shape, self.layout, self.pattern, self.balance)

    @property
    def is_free(self) -> bool:
        """Whether any weights may be kept."""
        return self.pattern == UNSTRUCTURED and self.balance == (1, 1)

    def keys(self, scores: jax.Array) -> jax.Array:
        """The units' scores as ordered integers, with one layer in each row."""
        matrices = ungrouped(scores, self.feature_groups).reshape(-1, *self.grid.shape)
        return order_keys(jax.vmap(self.grid.pool)(matrices))

    def best(self, scores: jax.Array, counts: jax.Array) -> jax.Array:
        """The mask. `counts` is (layers, 1), or has an entry for each ranked group of a layer."""
        grid = self.grid

        def select(keys: jax.Array, count: jax.Array) -> jax.Array:
            count = count.reshape(grid.groups if count.size > 1 else ())
            return grid.spread(top([keys], [grid.ranked], count)[0])

        masks = jax.lax.map(lambda layer: select(*layer), (self.keys(scores), counts))
        return grouped(masks.reshape(len(masks), scores.shape[1], -1), self.feature_groups)


@functools.partial(jax.jit, static_argnums=0)
def magnitude(selection: Selection, weights: jax.Array, counts: jax.Array) -> jax.Array:
    """Keeps the largest weights."""
    return jnp.where(selection.best(jnp.abs(weights), counts), weights, 0)


@functools.partial(jax.jit, static_argnums=0)
def wanda(
    selection: Selection, weights: jax.Array, counts: jax.Array, statistics: Statistics
) -> jax.Array:
    """Keeps the weights with the largest |w| times the norm of their input (Sun et al.)."""
    if selection.is_free:  # each output is ranked alone, and the first ones take the remainder
        outputs = selection.layout.size("o")
        counts = counts // outputs + (jnp.arange(outputs)[None] < counts % outputs)
        selection = selection._replace(pattern=FAN_IN)
    scores = jnp.abs(weights) * jnp.sqrt(_revived(statistics.hessian))
    return jnp.where(selection.best(scores, counts), weights, 0)


def _revived(norms: jax.Array) -> jax.Array:
    """Dead inputs rank last, but among themselves still by magnitude."""
    floor = 1e-12 * norms.max(axis=1, keepdims=True)
    return jnp.maximum(norms, jnp.where(floor > 0, floor, 1))


@functools.partial(jax.jit, static_argnums=0)
def sparsegpt(
    selection: Selection, weights: jax.Array, counts: jax.Array, statistics: Statistics
) -> jax.Array:
    """Prunes from the first input to the last, and updates the rest (Frantar and Alistarh)."""
    layout, inputs = selection.layout, weights.shape[1]
    # The inputs of one place in a window come together, as N:M groups have them.
    order = np.arange(inputs).reshape(layout.shape[:-1])
    order = order.transpose(layout.axes("w") + layout.axes("i")).ravel()
    restore = np.argsort(order)
    mean = _revived(diagonal(statistics.hessian)).mean(axis=1, keepdims=True)
    hessian = damped(statistics.hessian / mean, 0.01)
    factor = inverse_factor(hessian[:, order][:, :, order])
    n_of_m = selection.pattern.n_of_m
    run = n_of_m[1] if n_of_m else min(BLOCK, inputs)
    allowed = weights != 0
    # Other patterns reach across the runs of a sweep, so their mask is chosen ahead of it.
    is_gradual = n_of_m or (selection.is_free and len(weights) == 1)
    if not is_gradual:
        allowed &= selection.best((weights / diagonal(factor)[:, restore]) ** 2, counts)

    def solve(weights: jax.Array, factor: jax.Array, allowed: jax.Array) -> jax.Array:
        # Each run gets a share of the count in proportion to the non-zeros that it starts with.
        share = jnp.pad(allowed.sum(axis=1).cumsum(), (1, 0))
        quotas = jnp.round(share / jnp.maximum(share[-1], 1) * counts[0, 0]).astype(int)
        quotas = jnp.where(share == share[-1], counts[0, 0], quotas)

        def choose(part: jax.Array, cost: jax.Array, start: jax.Array) -> jax.Array:
            free = rows_at(allowed, start, run)
            if not is_gradual:
                return free
            keys = order_keys(jnp.where(free, part**2 * cost, -1))
            if n_of_m:
                return free & top([keys], [(0,)], n_of_m[0])[0]
            count = quotas[jnp.minimum(start + run, inputs)] - quotas[start]
            return free & top([keys], [(0, 1)], count)[0]

        return sweep(weights, factor, choose, lambda row, kept: jnp.where(kept, row, 0), run)

    return jax.vmap(solve)(weights[:, order], factor, allowed[:, order])[:, restore]


@functools.partial(jax.jit, static_argnums=0)
def admm(
    selection: Selection, weights: jax.Array, counts: jax.Array, statistics: Statistics
) -> jax.Array:
    """Alternates between fitting the layer's outputs and pruning (after Boža)."""
    hessian, scale, target = objective(weights, statistics)
    importance = statistics.importance
    mean = importance.mean()
    importance = jnp.where(mean > 0, importance / mean, 0) + 0.02
    allowed, rounds = weights != 0, len(_PENALTIES) * _ROUNDS

    def at_penalty(state: tuple[jax.Array, ...], stage: tuple[jax.Array, ...]) -> tuple:
        penalty, first = stage
        inverted = inverse(damped(hessian, penalty))

        def one_round(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            sparse, dual, mask = state
            wish = target + inverted @ (penalty * (sparse - target) - dual) + dual / penalty
            mask = jax.lax.cond(
                first + index < rounds - _ROUNDS_WITH_FINAL_MASK,
                lambda: allowed & selection.best(allowed * importance * wish**2, counts),
                lambda: mask,
            )
            sparse = jnp.where(mask, wish, 0)
            return sparse, penalty * (wish - sparse), mask

        return jax.lax.fori_loop(0, _ROUNDS, one_round, state), None

    stages = jnp.array(_PENALTIES, jnp.float32), jnp.arange(0, rounds, _ROUNDS)
    (sparse, _, _), _ = jax.lax.scan(at_penalty, (target, jnp.zeros_like(target), allowed), stages)
    return sparse / scale


# name: (what it measures, how it prunes)
METHODS = {
    "admm": (with_errors, admm),
    "sparsegpt": (hessians, sparsegpt),
    "wanda": (input_norms, wanda),
}
