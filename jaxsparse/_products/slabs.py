"""A sparse matrix laid out for fast products with a batch of dense vectors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_WIDTH = 8  # entries of a row that one pass over the result adds
_TILE = 64  # vectors at a time, so that they stay in the cache
_FULL_ROWS = 0.25  # padding costs about a quarter of what an entry left to BCSR does


class Slabs(NamedTuple):
    """The first entries of every row, in padded slabs, and what long rows have left.

    XLA fuses a slab's gathers and sums into one vectorised loop, which beats BCSR's own product.
    """

    columns: jax.Array  # (slabs, rows, _WIDTH)
    values: jax.Array
    rest: Any  # a BCSR array

    def times(self, x: jax.Array) -> jax.Array:
        """The product with each row of `x`."""
        if len(x) <= 2 * _TILE:
            return self._times_columns(x.T).T
        tiles = jnp.pad(x, [(0, -len(x) % _TILE), (0, 0)]).reshape(-1, _TILE, x.shape[1])
        return jax.lax.collapse(jax.lax.map(self.times, tiles), 0, 2)[: len(x)]

    def _times_columns(self, x: jax.Array) -> jax.Array:
        def add_slab(total: jax.Array, slab: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            columns, values = slab
            for i in range(_WIDTH):
                total += values[:, i, None] * x.at[columns[:, i]].get(mode="promise_in_bounds")
            return total, None

        return jax.lax.scan(add_slab, self.rest @ x, (self.columns, self.values))[0]


def bcsr(dense: np.ndarray) -> Any:
    """`dense` as a BCSR array. NumPy does this far faster than `BCSR.fromdense`."""
    from jax.experimental import sparse

    rows, columns = np.nonzero(dense)
    starts = np.searchsorted(rows, np.arange(len(dense) + 1))
    indices = jnp.asarray(columns, jnp.int32), jnp.asarray(starts, jnp.int32)
    return sparse.BCSR((jnp.asarray(dense[rows, columns]), *indices), shape=dense.shape)


def slabs(dense: np.ndarray) -> Slabs:
    """`dense` in as many slabs as the share `_FULL_ROWS` of its rows can fill."""
    rows, columns = np.nonzero(dense)
    lengths = np.bincount(rows, minlength=len(dense))
    count = round(np.quantile(lengths, 1 - _FULL_ROWS) / _WIDTH)
    places = np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]
    rows, columns, places = (x[places < count * _WIDTH] for x in (rows, columns, places))

    def padded(entries: np.ndarray) -> jax.Array:
        result = np.zeros((count, len(dense), _WIDTH), entries.dtype)
        result[places // _WIDTH, rows, places % _WIDTH] = entries
        return jnp.asarray(result)

    rest = dense.copy()
    rest[rows, columns] = 0
    return Slabs(padded(columns.astype(np.uint32)), padded(dense[rows, columns]), bcsr(rest))
