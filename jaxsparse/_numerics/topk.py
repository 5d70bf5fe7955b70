"""Exact top-k without a sort or a scatter: a search for the threshold, by counting."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse._core.layouts import Axes
from jaxsparse._core.reductions import reduce_together, total
from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.xla import anywhere, opaque
from jaxsparse._numerics.counts import count_type, counting_to
from jaxsparse._numerics.hashing import mix, positions

_MOST_COMPARED_IN_PAIRS = 16
_FEW_ARRAYS = 4  # more keep the threads busy by running side by side
_MOST_GUESSES = 24  # then plain bisection, which bounds the worst case


def topk_mask(scores: jax.typing.ArrayLike, k: int | jax.Array) -> jax.Array:
    """Marks exactly the `k` highest of `scores`, without sorting them.

    NaN ranks lowest. Ties break in a fixed, scrambled order of positions.

    Args:
      scores: a real array of any shape.
      k: how many entries to mark. It may be traced, and is then clipped to [0, size].

    Returns:
      A boolean array of the shape of `scores`.

    Example:
      >>> topk_mask(jnp.array([0.1, 3.0, -5.0, 2.0]), 2).tolist()
      [False, True, False, True]
    """
    scores = jnp.asarray(scores)
    if jnp.iscomplexobj(scores):
        raise ValueError(f"scores: {scores.dtype} has no order. Pass jnp.abs(scores).")
    whole = jnp.ndim(k) == 0 and jnp.issubdtype(jnp.result_type(k), jnp.integer)
    if not whole or not (isinstance(k, jax.core.Tracer) or 0 <= k <= scores.size):
        raise ValueError(f"k: got {k!r}. Give a whole number from 0 to {scores.size}.")
    with counting_to(scores.size):
        return _topk_mask(scores, k)


@jax.jit
def _topk_mask(scores: jax.Array, k: jax.Array) -> jax.Array:
    def select(scores: jax.Array, k: jax.Array) -> jax.Array:
        k = jnp.clip(k.astype(count_type(scores.size)), 0, scores.size)
        return top([order_keys(scores)], [tuple(range(scores.ndim))], k)[0]

    return with_automatic_axes(select, scores, k, like=scores)


@jax.jit  # traced once for each shape
def order_keys(scores: jax.Array) -> jax.Array:
    """Unsigned integers in the order of `scores`. For floats NaN is 1, and 0 stays free."""
    if scores.dtype.itemsize == 1:
        scores = scores.astype(jnp.bfloat16)  # holds every 8-bit value
    unsigned = np.dtype(f"uint{8 * scores.dtype.itemsize}").type
    bits = lax.bitcast_convert_type(scores, unsigned)
    sign = unsigned(1 << (8 * scores.dtype.itemsize - 1))
    if jnp.issubdtype(scores.dtype, jnp.integer):
        return bits ^ sign if jnp.issubdtype(scores.dtype, jnp.signedinteger) else bits
    return jnp.where(jnp.isnan(scores), 1, jnp.where(bits > sign, -bits, bits | sign))


def _per_group(reduced: jax.Array, axes: Axes) -> jax.Array:
    """A reduction's result, ready to broadcast. One group gives a scalar, whatever the rank."""
    return jnp.expand_dims(reduced, axes) if reduced.ndim else reduced


def group_size(arrays: Sequence[Any], axes: Sequence[Axes]) -> int:
    """How many entries are ranked together."""
    return sum(math.prod(x.shape[axis] for axis in over) for x, over in zip(arrays, axes))


def count(masks: Sequence[jax.Array], axes: Sequence[Axes]) -> jax.Array:
    """The number of True entries in each ranked group."""
    dtype = count_type(group_size(masks, axes))
    counts = (_per_group(total(mask.astype(dtype), over), over) for mask, over in zip(masks, axes))
    return functools.reduce(jnp.add, counts)


def count_both(
    first: Sequence[jax.Array], second: Sequence[jax.Array], axes: Sequence[Axes]
) -> Sequence[jax.Array]:
    """Two `count`s, in one pass."""
    dtype = count_type(group_size(first, axes))
    terms = [[mask.astype(dtype) for mask in pair] for pair in zip(first, second)]
    return _reduce_groups(terms, (lax.add, lax.add), (0, 0), axes)


def _reduce_groups(
    terms: Sequence[Sequence[jax.Array]], merges: Any, neutral: Any, axes: Sequence[Axes]
) -> Sequence[jax.Array]:
    """Several reductions over each group, given each array's terms for all of them."""
    parts, by_rows = [], len(terms) <= _FEW_ARRAYS
    for own, over in zip(terms, axes):
        results = reduce_together(own, merges, neutral, over, by_rows)
        parts.append([_per_group(result, over) for result in results])
    return [functools.reduce(merge, results) for merge, results in zip(merges, zip(*parts))]


def top(keys: Sequence[jax.Array], axes: Sequence[Axes], k: Any) -> list[jax.Array]:
    """Marks the `k` highest keys of each group.

    A group spans `axes` of one array, or all axes of several arrays.
    """
    k = jnp.asarray(k, count_type(group_size(keys, axes)))
    return _top(list(keys), tuple(axes), k)


@functools.partial(jax.jit, static_argnames="axes")  # traced once for dropping and growing
def _top(keys: Sequence[jax.Array], axes: Sequence[Axes], k: jax.Array) -> list[jax.Array]:
    size = group_size(keys, axes)
    word = np.uint32 if size < 2**31 else np.uint64
    starts = np.cumsum([1, *(key.size for key in keys[:-1])]).astype(word)
    offsets: Any = opaque(list(starts)) if len(keys) > 1 else starts

    if len(keys) == len(axes[0]) == 1 and 0 < size <= _MOST_COMPARED_IN_PAIRS:
        return [_places(keys[0], _tiebreak(keys[0], offsets[0]), axes[0][0]) < k]

    others = [n for axis, n in enumerate(keys[0].shape) if axis not in axes[0]]
    k = k + _per_group(jnp.zeros(others, k.dtype), axes[0])  # one for each group
    cut = _search(keys, axes, k, jnp.full_like(k, size))

    def with_every_tie() -> list[jax.Array]:
        return [(k > 0) & (key >= cut.low) for key in keys]

    def with_some_ties() -> list[jax.Array]:
        orders = map(_tiebreak, keys, offsets)
        ties = [jnp.where(key == cut.low, order, 0) for key, order in zip(keys, orders)]
        least = _search(ties, axes, k - cut.above, cut.reached - cut.above).low
        return [
            (k > 0) & ((key > cut.low) | ((key == cut.low) & (tie >= least)))
            for key, tie in zip(keys, ties)
        ]

    has_too_many = anywhere(jnp.any((cut.reached > k) & (k > 0)))
    return lax.cond(has_too_many, with_some_ties, with_every_tie)


@jax.jit
def _tiebreak(keys: jax.Array, offset: jax.Array) -> jax.Array:
    """A scrambled order of positions, with no two equal. Zero stays free."""
    return mix(positions(keys.shape, offset.dtype.type) + offset)


def _places(keys: jax.Array, ties: jax.Array, axis: int) -> jax.Array:
    """How many entries beat each entry, along a short axis."""
    places = jnp.zeros(keys.shape, jnp.int32)
    for i in range(keys.shape[axis]):
        key, tie = lax.index_in_dim(keys, i, axis), lax.index_in_dim(ties, i, axis)
        places += (key > keys) | ((key == keys) & (tie > ties))
    return places


class _Bracket(NamedTuple):
    """The k-th highest key lies in [low, high]."""

    low: jax.Array
    high: jax.Array
    reached: jax.Array  # how many keys are at least `low`
    above: jax.Array  # how many keys exceed `high`
    guess: jax.Array  # the next key to try
    last_key: jax.Array  # the end that the last probe moved
    last_count: jax.Array  # what that probe counted
    guesses: jax.Array


def _search(
    keys: Sequence[jax.Array], axes: Sequence[Axes], k: jax.Array, size: jax.Array
) -> _Bracket:
    """Narrows a bracket until exactly `k` keys reach it, or it holds one value."""
    rank = keys[0].ndim
    last = tuple(range(rank - len(axes[0]), rank))
    if axes[0] != last:  # a CPU counts along rows ten times as fast as along columns
        key, k, size = (jnp.moveaxis(x, axes[0], last) for x in (keys[0], k, size))
        found = _search([key], [last], k, size)
        return jax.tree.map(lambda x: jnp.moveaxis(x, last, axes[0]) if x.ndim else x, found)

    def narrow(bracket: _Bracket) -> _Bracket:
        return _narrowed(bracket, k, *_probe(keys, axes, bracket.guess, k.dtype))

    lowest, none = jnp.zeros_like(k, keys[0].dtype), jnp.zeros_like(k)
    guess = _middle(lowest, ~lowest)
    start = _Bracket(lowest, ~lowest, size, none, guess, lowest, none, jnp.int32(0))
    return lax.while_loop(lambda bracket: _is_open(bracket, k).any(), narrow, start)


def _is_open(b: _Bracket, k: jax.Array) -> jax.Array:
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
    return _reduce_groups(terms, (lax.add, lax.max, lax.min), (0, 0, int(highest)), axes)


@jax.jit  # traced once for all shapes
def _narrowed(
    b: _Bracket, k: jax.Array, counted: jax.Array, next_below: jax.Array, next_above: jax.Array
) -> _Bracket:
    """The bracket after a probe, and a guess by the secant method, or else by bisection."""
    rise, fall = _is_open(b, k) & (counted >= k), _is_open(b, k) & (counted < k)
    low, high = jnp.where(rise, next_above, b.low), jnp.where(fall, next_below, b.high)
    reached, above = jnp.where(rise, counted, b.reached), jnp.where(fall, counted, b.above)

    end, span = jnp.where(rise, low, high), high - low
    keys_apart = _distance(end, b.last_key) / jnp.maximum(_distance(counted, b.last_count), 1)
    stride = _distance(counted, k) * keys_apart
    is_sound = (stride < span.astype(jnp.float32)) & (b.guesses > 0) & (b.guesses < _MOST_GUESSES)
    stride = jnp.minimum(stride.astype(span.dtype), span - 1)
    secant = jnp.where(rise, low + 1 + stride, high - stride)
    guess = jnp.where(is_sound, secant, _middle(low, high))
    return _Bracket(low, high, reached, above, guess, end, counted, b.guesses + 1)


def _distance(a: jax.Array, b: jax.Array) -> jax.Array:
    return (jnp.maximum(a, b) - jnp.minimum(a, b)).astype(jnp.float32)
