"""A sparse matrix as a list of entries for each line, where a line is a row or a column.

The other axis is cut into panels, so that the part of a product's input that one panel reads
fits a core's cache, and a position within it fits 16 bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

PANEL = 1024


class Lists(NamedTuple):
    """Within a panel, a line's entries are `starts[panel, slot]` up to `starts[panel, slot + 1]`.

    A line's slot is `line + line // PANEL`. The spare slot after every `PANEL` lines lets threads
    fill the squares of a matrix in any order. A stack of matrices adds a first axis to `starts`.
    """

    starts: Any  # int32
    places: Any  # uint16: each entry's position within its panel
    values: Any  # float32


def panels(size: int) -> int:
    """How many panels cover an axis."""
    return -(-size // PANEL)


def starts_shape(lines: int, length: int) -> tuple[int, int]:
    """The shape of `starts` for `lines` lines of `length` entries."""
    return panels(length), lines + panels(lines)


def from_dense(matrices: np.ndarray) -> Lists:
    """The non-zero entries of each row of a stack of matrices."""
    layers, lines, length = matrices.shape
    counts = np.zeros((layers, *starts_shape(lines, length)), np.int64)
    slots = np.arange(lines) + np.arange(lines) // PANEL
    places, values = [], []
    for layer, panel in np.ndindex(layers, panels(length)):
        part = matrices[layer, :, panel * PANEL : (panel + 1) * PANEL]
        rows, columns = np.nonzero(part)
        counts[layer, panel, slots] = np.bincount(rows, minlength=lines)
        places.append(columns.astype(np.uint16))
        values.append(part[rows, columns])
    starts = np.cumsum(counts).reshape(counts.shape) - counts
    arrays = starts.astype(np.int32), np.concatenate(places), np.concatenate(values)
    return Lists(*map(jnp.asarray, arrays))


def coordinates(lists: Lists) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The layer, row and column of each entry of a result of `from_dense`.

    An entry before the first start or after the last falls in a spare slot, past the last row.
    """
    begun = jnp.zeros(len(lists.places), jnp.int32).at[lists.starts.ravel()].add(1, mode="drop")
    layer, panel, slot = jnp.unravel_index(jnp.cumsum(begun) - 1, lists.starts.shape)
    return layer, slot - slot // (PANEL + 1), panel * PANEL + lists.places.astype(jnp.int32)


def to_dense(lists: Lists, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `from_dense`. Entries of layers that `starts` leaves out are dropped."""
    zeros = jnp.zeros(shape, lists.values.dtype)
    return zeros.at[coordinates(lists)].set(lists.values, mode="drop")
