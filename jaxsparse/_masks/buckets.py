"""Ranking weights of many shapes with a few compiled programs, as vectors in a few lengths."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxsparse._core.trees import PyTree
from jaxsparse._numerics.patterns import Grid

_FEW_SHAPES = 4  # up to here, each shape's own program compiles about as fast
_FREE_PADDING = 1 << 20  # entries that take a millisecond or two to rank


def bucket_lengths(grids: Mapping[str, Grid]) -> dict[str, int]:
    """The padded length of each weight that is ranked whole. Padding adds at most half in all."""
    sizes = {name: grid.size for name, grid in grids.items() if _is_whole(grid)}
    if len({grids[name] for name in sizes}) <= _FEW_SHAPES:
        return {}
    lengths, length, allowance = {}, 0, 0
    for name, size in sorted(sizes.items(), key=lambda item: -item[1]):
        allowance += size // 2 - (length - size)
        if not length or allowance < 0:
            length = -(-size // 64) * 64  # top-k counts in 64 rows
            allowance = _FREE_PADDING + size // 2
        lengths[name] = length
    return lengths


def _is_whole(grid: Grid) -> bool:
    return 0 < grid.size == math.prod(grid.shape) < 2**30 and not grid.order and not grid.groups


def vector_grid(length: int) -> Grid:
    """The grid of a padded weight."""
    return Grid((length,), (length,), (), (0,), 0)


@functools.partial(jax.jit, static_argnames="length")  # traced once for each shape
def padded(arrays: PyTree, length: int) -> PyTree:
    """Each array's entries in row-major order, which keeps ties and noise in place, then zeros."""
    return jax.tree.map(lambda x: jnp.pad(x.ravel(), (0, length - x.size)), arrays)
