"""Exact top-k without a sort or a scatter: all that reaches a threshold, and some ties."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse._core.layouts import Axes
from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.xla import anywhere, opaque
from jaxsparse._numerics.counts import count_type, counting_to
from jaxsparse._numerics.groups import group_size, per_group
from jaxsparse._numerics.hashing import mix, positions
from jaxsparse._numerics.threshold import search

_MOST_COMPARED_IN_PAIRS = 16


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
    # Inside `shard_map`, these vary over the same mesh axes as the keys, as a loop's carry must.
    zeros = jnp.zeros_like(keys[0], k.dtype, others)
    k += per_group(zeros, axes[0])
    cut = search(keys, axes, k, jnp.full_like(k, size), sampled=True)

    def with_every_tie() -> list[jax.Array]:
        return [(k > 0) & (key >= cut.low) for key in keys]

    def with_some_ties() -> list[jax.Array]:
        orders = map(_tiebreak, keys, offsets)
        ties = [jnp.where(key == cut.low, order, 0) for key, order in zip(keys, orders)]
        least = search(ties, axes, k - cut.above, cut.reached - cut.above).low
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
