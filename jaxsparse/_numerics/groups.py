"""Counting within ranked groups. A group spans some axes of one array, or all axes of several."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsparse._core.layouts import Axes
from jaxsparse._core.reductions import reduce_together, total
from jaxsparse._numerics.counts import count_type

_FEW_ARRAYS = 4  # more keep the threads busy by running side by side


def per_group(reduced: jax.Array, axes: Axes) -> jax.Array:
    """A reduction's result, ready to broadcast. One group gives a scalar, whatever the rank."""
    return jnp.expand_dims(reduced, axes) if reduced.ndim else reduced


def group_size(arrays: Sequence[Any], axes: Sequence[Axes]) -> int:
    """How many entries are ranked together."""
    return sum(math.prod(x.shape[axis] for axis in over) for x, over in zip(arrays, axes))


def count(masks: Sequence[jax.Array], axes: Sequence[Axes]) -> jax.Array:
    """The number of True entries in each ranked group."""
    dtype = count_type(group_size(masks, axes))
    counts = (per_group(total(mask.astype(dtype), over), over) for mask, over in zip(masks, axes))
    return functools.reduce(jnp.add, counts)


def count_both(
    first: Sequence[jax.Array], second: Sequence[jax.Array], axes: Sequence[Axes]
) -> Sequence[jax.Array]:
    """Two `count`s, in one pass."""
    dtype = count_type(group_size(first, axes))
    terms = [[mask.astype(dtype) for mask in pair] for pair in zip(first, second)]
    return reduce_groups(terms, (lax.add, lax.add), (0, 0), axes)


def reduce_groups(
    terms: Sequence[Sequence[jax.Array]], merges: Any, neutral: Any, axes: Sequence[Axes]
) -> Sequence[jax.Array]:
    """Several reductions over each group, given each array's terms for all of them."""
    parts, by_rows = [], len(terms) <= _FEW_ARRAYS
    for own, over in zip(terms, axes):
        results = reduce_together(own, merges, neutral, over, by_rows)
        parts.append([per_group(result, over) for result in results])
    return [functools.reduce(merge, results) for merge, results in zip(merges, zip(*parts))]
