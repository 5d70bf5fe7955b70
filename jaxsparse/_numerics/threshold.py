"""Finding the k-th highest of some unsigned keys, by counting how many reach a guess."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse._core.layouts import Axes
from jaxsparse._core.sharding import mesh_of
from jaxsparse._core.xla import on_one_device
from jaxsparse._numerics.groups import reduce_groups

_MOST_GUESSES = 24  # then plain bisection, which bounds the worst case
_LEAST_SAMPLED = 1 << 19  # for fewer keys, a sample saves less than it takes to compile
_RUN, _ONE_IN = 64, 31  # a sample takes one run of keys in so many; a prime, to meet every column


class Bracket(NamedTuple):
    """The k-th highest key lies in [low, high]."""

    low: jax.Array
    high: jax.Array
    reached: jax.Array  # how many keys are at least `low`
    above: jax.Array  # how many keys exceed `high`
    guess: jax.Array  # the next key to try
    last_key: jax.Array  # the end that the last probe moved
    last_count: jax.Array  # what that probe counted
    guesses: jax.Array


def search(
    keys: Sequence[jax.Array],
    axes: Sequence[Axes],
    k: jax.Array,
    size: jax.Array,
    sampled: bool = False,
) -> Bracket:
    """Narrows a bracket until exactly `k` keys reach it, or it holds one value.

    If `sampled`, a large array's first guess comes from a sample. That changes the time alone.
    """
    rank = keys[0].ndim
    last = tuple(range(rank - len(axes[0]), rank))
    if axes[0] != last:  # a CPU counts along rows ten times as fast as along columns
        key, k, size = (jnp.moveaxis(x, axes[0], last) for x in (keys[0], k, size))
        found = search([key], [last], k, size)
        return jax.tree.map(lambda x: jnp.moveaxis(x, last, axes[0]) if x.ndim else x, found)

    def narrow(bracket: Bracket) -> Bracket:
        return _narrowed(bracket, k, *_probe(keys, axes, bracket.guess, k.dtype))

    lowest, none = jnp.zeros_like(k, keys[0].dtype), jnp.zeros_like(k)
    guess = _middle(lowest, ~lowest)
    start = Bracket(lowest, ~lowest, size, none, guess, ~lowest, none, jnp.int32(0))
    is_large_and_whole = len(keys) == 1 and not k.ndim and keys[0].size >= _LEAST_SAMPLED
    if sampled and is_large_and_whole and mesh_of(keys) is None:  # or it would be gathered
        start = lax.cond(on_one_device(), lambda: _from_sample(start, keys[0], k), lambda: start)
    return lax.while_loop(lambda bracket: _is_open(bracket, k).any(), narrow, start)


def _from_sample(start: Bracket, keys: jax.Array, k: jax.Array) -> Bracket:
    """`start`, with the threshold of a sample as its guess, and the sample's slope there."""
    whole = keys.size - keys.size % (_ONE_IN * _RUN)
    sample = keys.ravel()[:whole].reshape(-1, _ONE_IN, _RUN)[:, 0].ravel()
    found = search([sample], [(0,)], k // _ONE_IN + 1, jnp.full_like(k, sample.size))
    guess = jnp.maximum(found.low, 1)
    return start._replace(guess=guess, last_key=found.high, last_count=found.above * _ONE_IN)


def _is_open(b: Bracket, k: jax.Array) -> jax.Array:
    return (b.low < b.high) & (b.reached > k) & (k > 0)


def _middle(low: jax.Array, high: jax.Array) -> jax.Array:
    return high - (high - low) // 2


def _probe(
    keys: Sequence[jax.Array], axes: Sequence[Axes], guess: jax.Array, counter: Any
) -> Sequence[jax.Array]:
    """How many keys reach `guess`, and the nearest key on either side of it."""
    highest = guess.dtype.type(np.iinfo(guess.dtype).max)
    terms = []
    for key in keys:
        hit = key >= guess
        terms.append([hit.astype(counter), jnp.where(hit, 0, key), jnp.where(hit, key, highest)])
    return reduce_groups(terms, (lax.add, lax.max, lax.min), (0, 0, int(highest)), axes)


@jax.jit  # traced once for all shapes
def _narrowed(
    b: Bracket, k: jax.Array, counted: jax.Array, next_below: jax.Array, next_above: jax.Array
) -> Bracket:
    """The bracket after a probe, and a guess by the secant method, or else by bisection."""
    rise, fall = _is_open(b, k) & (counted >= k), _is_open(b, k) & (counted < k)
    low, high = jnp.where(rise, next_above, b.low), jnp.where(fall, next_below, b.high)
    reached, above = jnp.where(rise, counted, b.reached), jnp.where(fall, counted, b.above)

    end, span = jnp.where(rise, low, high), high - low
    keys_apart = _distance(end, b.last_key) / jnp.maximum(_distance(counted, b.last_count), 1)
    stride = _distance(counted, k) * keys_apart
    is_sound = (stride < span.astype(jnp.float32)) & (b.guesses < _MOST_GUESSES)
    stride = jnp.minimum(stride.astype(span.dtype), span - 1)
    secant = jnp.where(rise, low + 1 + stride, high - stride)
    guess = jnp.where(is_sound, secant, _middle(low, high))
    return Bracket(low, high, reached, above, guess, end, counted, b.guesses + 1)


def _distance(a: jax.Array, b: jax.Array) -> jax.Array:
    return (jnp.maximum(a, b) - jnp.minimum(a, b)).astype(jnp.float32)
