"""Ranking weights of many shapes with a few compiled programs, as vectors in a few lengths."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._masks.ranking import Scored
from jaxsparse._numerics.patterns import Grid

_FEW_SHAPES = 4  # up to here, each shape's own program compiles about as fast, and needs no copies
_SMALL = 1 << 16  # padding a weight to this many entries costs next to nothing


def bucket_lengths(grids: Mapping[str, Grid]) -> dict[str, int]:
    """The padded length of each weight that is ranked whole. It at most doubles a large one."""
    whole = {name: grid for name, grid in grids.items() if _is_whole(grid)}
    if len(set(whole.values())) <= _FEW_SHAPES:
        return {}
    lengths, length = {}, 0
    for name in sorted(whole, key=lambda name: -whole[name].size):
        size = whole[name].size
        if not length or 2 * max(size, _SMALL // 2) < length:
            length = -(-size // 64) * 64  # top-k counts in 64 rows
        lengths[name] = length
    return lengths


def _is_whole(grid: Grid) -> bool:
    return 0 < grid.size == math.prod(grid.shape) < 2**30 and not grid.order and not grid.groups


def vector_grid(length: int) -> Grid:
    """The grid of a padded weight."""
    return Grid((length,), (length,), (), (0,), 0)


def padded(layer: Scored, length: int) -> Scored:
    """Each array's entries in row-major order, which keeps the order of ties, and then zeros."""
    size = layer.active.size

    def pad(values: jax.Array) -> jax.Array:
        return jnp.pad(values.ravel(), (0, length - size))

    choice, active, newborn = jax.tree.map(pad, layer[:3])
    target = np.int32(layer.target) if isinstance(layer.target, int) else layer.target
    return Scored(choice, active, newborn, target, np.int32(size))
