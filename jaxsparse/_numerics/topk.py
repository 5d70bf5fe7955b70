"""Exact top-k without a sort or a scatter: a search for the threshold, by counting."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse._core.layouts import Axes
from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.xla import on_one_device
from jaxsparse._numerics.counts import count_type, counting_to
from jaxsparse._numerics.hashing import mix, positions

_MOST_COMPARED_IN_PAIRS = 16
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
    counts = (_per_group(mask.sum(over, dtype), over) for mask, over in zip(masks, axes))
    return functools.reduce(jnp.add, counts)


def top(keys: Sequence[jax.Array], axes: Sequence[Axes], k: Any) -> list[jax.Array]:
    """Marks the `k` highest keys of each group.

    A group spans `axes` of one array, or all axes of several arrays.
    """
    size = group_size(keys, axes)
    word = np.uint32 if size < 2**31 else np.uint64
    offsets = list(itertools.accumulate((key.size for key in keys), initial=1))

    def tiebreak(i: int) -> jax.Array:
        return mix(positions(keys[i].shape, word, offsets[i]))

    if len(keys) == len(axes[0]) == 1 and 0 < size <= _MOST_COMPARED_IN_PAIRS:
        return [_places(keys[0], tiebreak(0), axes[0][0]) < k]

    shape = jax.eval_shape(lambda key: count([key], axes[:1]), keys[0]).shape
    k = jnp.broadcast_to(jnp.asarray(k, count_type(size)), shape)
    cut = _search(lambda: keys, keys[0].dtype, axes, k, jnp.full_like(k, size))
    tie = _search(
        lambda: [jnp.where(key == cut.low, tiebreak(i), 0) for i, key in enumerate(keys)],
        np.dtype(word),
        axes,
        k - cut.above,
        cut.reached - cut.above,
    )
    return [
        (k > 0) & ((key > cut.low) | ((key == cut.low) & (tiebreak(i) >= tie.low)))
        for i, key in enumerate(keys)
    ]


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
    caution: jax.Array  # how far to pull the next guess towards the middle
    guesses: jax.Array


def _search(
    read: Callable[[], Sequence[jax.Array]],
    dtype: np.dtype,
    axes: Sequence[Axes],
    k: jax.Array,
    size: jax.Array,
) -> _Bracket:
    """Narrows a bracket until exactly `k` keys reach it, or it holds one value."""

    def is_open(b: _Bracket) -> jax.Array:
        return (b.low < b.high) & (b.reached > k) & (k > 0)

    def narrow(b: _Bracket) -> _Bracket:
        inside = b.reached - b.above
        share = (b.reached - k).astype(jnp.float32) / jnp.maximum(inside, 1).astype(jnp.float32)
        edge = jnp.minimum(jnp.minimum(share, 1 - share) * b.caution, 0.5)
        span = b.high - b.low
        stride = (edge * span.astype(jnp.float32)).astype(dtype)
        guess = jnp.where(share < 0.5, b.low + 1 + stride, b.high - stride)
        guess = jnp.where(b.guesses < _MOST_GUESSES, guess, b.high - span // 2)

        reached, next_below, next_above = _probe(read, axes, guess, k.dtype)
        rise, fall = is_open(b) & (reached >= k), is_open(b) & (reached < k)
        left = jnp.where(rise, reached - b.above, b.reached - reached)
        return _Bracket(
            low=jnp.where(rise, next_above, b.low),
            high=jnp.where(fall, next_below, b.high),
            reached=jnp.where(rise, reached, b.reached),
            above=jnp.where(fall, reached, b.above),
            caution=jnp.where(left > inside // 2, jnp.minimum(4 * b.caution, 2.0**32), 1),
            guesses=b.guesses + 1,
        )

    lowest = jnp.zeros_like(k, dtype)
    start = _Bracket(
        lowest, ~lowest, size, jnp.zeros_like(k), jnp.ones_like(k, jnp.float32), jnp.int32(0)
    )
    return lax.while_loop(lambda b: is_open(b).any(), narrow, start)


def _probe(
    read: Callable[[], Sequence[jax.Array]], axes: Sequence[Axes], guess: jax.Array, counter: Any
) -> Sequence[jax.Array]:
    """How many keys reach `guess`, and the nearest key on either side of it."""
    lowest, highest = guess.dtype.type(0), guess.dtype.type(np.iinfo(guess.dtype).max)
    neutral, merges = (counter.type(0), lowest, highest), (lax.add, lax.max, lax.min)

    def merge(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return tuple(op(x, y) for op, x, y in zip(merges, a, b))

    def at_once(terms: Sequence[jax.Array], over: Axes) -> Sequence[jax.Array]:
        if terms[0].ndim == 1:  # padding would allow any number of rows, but is far slower
            rows = math.gcd(len(terms[0]), 64)
            terms, over = tuple(x.reshape(rows, -1) for x in terms), (0, 1)
        if len(over) > 1:  # by rows first, which a CPU spreads over its threads
            terms, over = lax.reduce(terms, neutral, merge, over[1:]), over[:1]
        return lax.reduce(terms, neutral, merge, over)

    def in_turn(terms: Sequence[jax.Array], over: Axes) -> Sequence[jax.Array]:
        return [lax.reduce(x, zero, op, over) for x, zero, op in zip(terms, neutral, merges)]

    def scan(reduce: Callable[..., Sequence[jax.Array]]) -> Sequence[jax.Array]:
        parts = []
        for key, over in zip(read(), axes):
            hit = key >= guess
            terms = hit.astype(counter), jnp.where(hit, lowest, key), jnp.where(hit, key, highest)
            parts.append(tuple(_per_group(x, over) for x in reduce(terms, over)))
        return functools.reduce(merge, parts)

    # One three-way reduction reads the keys once, but across devices it becomes an all-gather.
    return lax.cond(on_one_device(), lambda: scan(at_once), lambda: scan(in_turn))
