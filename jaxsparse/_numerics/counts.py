"""How many entries to keep, exactly, without float64 on the device."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.compat import enable_x64
from jaxsparse._core.schedules import Scalar

_ONE = 10**7  # float32 tells all fractions of seven decimals apart
_INT32_MAX = 2**31 - 1


def count_type(most: int) -> np.dtype:
    """The integer type for counts up to `most`. Use it inside `counting_to(most)`."""
    return np.dtype(np.int32 if most <= _INT32_MAX else np.int64)


def counting_to(most: int) -> contextlib.AbstractContextManager[Any]:
    """Allows 64-bit integers where 32 bits would overflow."""
    return contextlib.nullcontext() if most <= _INT32_MAX else enable_x64(True)


def remaining(size: int | jax.Array, removed: Scalar) -> Any:
    """`round((1 - removed) * size)`, with a traced fraction read to seven decimals."""
    if isinstance(size, int):
        if isinstance(removed, float):
            return round((1 - removed) * size)
        size = jnp.asarray(size, count_type(size))
    return _remaining(size, jnp.asarray(removed, jnp.float32))


@jax.jit  # traced once for all sizes and rules
def _remaining(size: jax.Array, removed: jax.Array) -> jax.Array:
    parts = _ONE - jnp.round(removed * _ONE).astype(size.dtype)
    whole, rest = jnp.divmod(size, _ONE)
    # `rest * parts` may wrap around, but its distance from a float estimate is small and exact.
    estimate = (rest.astype(jnp.float32) * parts.astype(jnp.float32) / _ONE).astype(size.dtype)
    correction, remainder = jnp.divmod(rest * parts - estimate * _ONE, _ONE)
    floor = whole * parts + estimate + correction
    return floor + (2 * remainder + floor % 2 > _ONE)


def apportion(sparsity: Scalar, sizes: np.ndarray, densities: np.ndarray) -> Any:
    """Counts that add up exactly, with densities in the given ratios but none above 1."""
    total = int(sizes.sum())
    budget = remaining(total, sparsity)
    xp: Any = np if isinstance(budget, int) else jnp

    # One candidate scale for each number of layers that go dense. The right one is the largest.
    order = np.argsort(-densities)
    dense = (np.cumsum(sizes[order]) - sizes[order]).astype(float)
    others = np.cumsum((sizes * densities)[order][::-1])[::-1]
    scale = xp.max((budget - xp.asarray(dense)) / xp.asarray(others))
    ideal = xp.minimum(scale * xp.asarray(densities), 1) * xp.asarray(sizes.astype(float))

    sizes = xp.asarray(sizes, count_type(total))
    carried = xp.round(xp.cumsum(ideal % 1)).astype(sizes.dtype)
    counts = xp.minimum(ideal.astype(sizes.dtype) + xp.diff(carried, prepend=0), sizes)
    # What float rounding left over goes to the first layers that have room.
    error = budget - counts.sum(dtype=sizes.dtype)
    room = xp.where(error > 0, sizes - counts, counts)
    repair = xp.clip(abs(error) - (xp.cumsum(room) - room), 0, room)
    return (counts + xp.sign(error) * repair).astype(sizes.dtype)
