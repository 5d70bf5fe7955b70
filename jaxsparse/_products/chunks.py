"""Where the kept blocks of a matrix are, as arrays of a fixed size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

Block = tuple[int, int]


class Chunks(NamedTuple):
    """The kept blocks, column by column, in chunks that lie in one column each.

    Every column has at least one chunk. Padding is an index past the end.
    """

    rows: jax.Array  # (chunks, blocks in a chunk)
    columns: jax.Array  # (chunks,)
    used: jax.Array  # how many chunks are not padding
    slots: jax.Array  # for each block of the matrix, its place in `rows.ravel()`


def kept_blocks(
    weight: jax.Array, mask: jax.Array, block: Block, capacity: int
) -> tuple[jax.Array, jax.Array]:
    """A flag for each block, and whether the kept ones are whole, fit, and hold all non-zeros."""
    mask, weight = split(mask, block), split(weight, block)
    kept = mask[:, :1, :, :1]
    in_blocks = jnp.all((mask == kept) & (mask | (weight == 0)))
    return kept[:, 0, :, 0], in_blocks & (kept.sum() <= capacity)


def split(matrix: jax.Array, block: Block) -> jax.Array:
    """`matrix` as (rows of blocks, height, columns of blocks, width)."""
    return matrix.reshape(len(matrix) // block[0], block[0], -1, block[1])


def most_chunks(blocks: int, columns: int, size: int) -> int:
    """How many chunks of `size` any mask of `blocks` blocks can need."""
    return blocks // size + columns


def chunks_of(kept: jax.Array, size: int, room: int) -> Chunks:
    """The first `room` chunks of `size` blocks."""
    height = len(kept)
    needed = jnp.maximum(1, -(-kept.sum(0, dtype=jnp.int32) // size))
    ends = jnp.cumsum(needed)
    slots = (ends - needed)[None] * size + jnp.cumsum(kept, 0, jnp.int32) - 1
    slots = jnp.where(kept, slots, room * size)
    own_rows = jax.lax.broadcasted_iota(jnp.int32, kept.shape, 0)
    rows = jnp.full(room * size, height, jnp.int32).at[slots].set(own_rows, mode="drop")
    columns = jnp.searchsorted(ends, jnp.arange(room), side="right", method="compare_all")
    return Chunks(rows.reshape(room, size), columns, jnp.minimum(ends[-1], room), slots)
