"""Ranking weights of many shapes with a few compiled programs, as vectors in a few lengths."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxsparse._core.trees import PyTree
from jaxsparse._masks import scores
from jaxsparse._masks.algorithm import Chooser
from jaxsparse._masks.layers import Job, layer_of
from jaxsparse._masks.ranking import checked
from jaxsparse._numerics.patterns import Grid

_FEW_SHAPES = 4  # up to here, each shape's own program compiles about as fast
_FREE_PADDING = 1 << 20  # entries that take a millisecond or two to rank


def bucket_lengths(grids: Mapping[str, Grid]) -> dict[str, int]:
    """The padded length of each weight that is ranked whole.

    A bucket's padding is at most half of its weights' entries, plus what is free.
    """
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


class Bucket(NamedTuple):
    """What padded weights must have in common to share a program."""

    grid: Grid
    chooser: Chooser
    dtypes: Any


def in_bucket(chooser: Chooser, grid: Grid, job: Job, length: int) -> tuple[Bucket, Job]:
    """The same job on padded vectors, which are made when its turn comes."""
    entries, types = (lambda: job.entries), job.entries
    if chooser not in scores.ENTRYWISE:
        # It may look at the shape. So it goes ahead of the padding, and its result is the state.
        entries, types = _traced_once(functools.partial(_with_choice, chooser, grid, job))
        chooser = scores.tracked
    vector = Grid((length,), (length,), (), (0,), 0)
    bucket = Bucket(vector, chooser, jax.tree.map(lambda x: x.dtype, types))
    return bucket, job._replace(
        entries=lambda: _padded(entries(), length), size=np.int32(grid.size)
    )


def _with_choice(chooser: Chooser, grid: Grid, job: Job) -> PyTree:
    return job.entries._replace(state=checked(chooser(layer_of(grid, job)), grid))


def _traced_once(function: Callable[[], PyTree]) -> tuple[Callable[[], PyTree], PyTree]:
    """`function`, and the types of its results. A user's function may draw from NumPy."""
    program, types = jax.make_jaxpr(function, return_shape=True)()
    return lambda: jax.tree.unflatten(jax.tree.structure(types), jaxpr_as_fun(program)()), types


@functools.partial(jax.jit, static_argnames="length")  # traced once for each shape
def _padded(arrays: PyTree, length: int) -> PyTree:
    """Each array's entries in row-major order, which keeps ties and noise in place, then zeros."""
    return jax.tree.map(lambda x: jnp.pad(x.ravel(), (0, length - x.size)), arrays)
