"""The back end for blocks on any platform, in plain XLA.

The kept blocks of a column are stacked in chunks, each of which is one small dense product with
the inputs gathered for it. A loop takes `batch` chunks at a time, and stops after the last one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.trees import PyTree
from jaxsparse._products.chunks import Block, Chunks, chunks_of, kept_blocks, most_chunks, split
from jaxsparse._products.product import Backend


@dataclasses.dataclass(frozen=True)
class Blocks(Backend):
    """Blocks of any size. `capacity` counts blocks."""

    name = "blocks"
    block: Block
    precision: Any
    chunk: int  # blocks in a chunk
    batch: int

    def index(self, weight: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        return kept_blocks(weight, mask, self.block, self.capacity)

    def times(self, x: jax.Array, weight: jax.Array, index: Any, transposed: bool) -> jax.Array:
        kept = index.T if transposed else index
        inputs, blocks = _by_block(x, len(kept)), split(weight, self.block)

        def add(y: jax.Array, rows: jax.Array, columns: jax.Array, _: Any) -> jax.Array:
            own = _chunk_blocks(blocks, rows, columns, transposed)
            return _add(y, columns, self._dot("ckio,ckit->cot", own, _take(inputs, rows)))

        shape = kept.shape[1], self.block[0 if transposed else 1], len(x)
        return _by_token(self._loop(self._list(kept), add, _zeros(x, shape)))

    def gradients(
        self, x: jax.Array, dy: jax.Array, weight: jax.Array, index: Any, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        kept = index if transposed else index.T  # a column for each block of inputs
        outputs, inputs = _by_block(dy, len(kept)), _by_block(x, kept.shape[1])
        chunks, blocks = self._list(kept), split(weight, self.block)

        def add(totals: PyTree, rows: jax.Array, columns: jax.Array, first: Any) -> PyTree:
            own = _chunk_blocks(blocks, rows, columns, not transposed)
            gathered = _take(outputs, rows)  # one gather serves both gradients
            dx = _add(totals[0], columns, self._dot("ckoi,ckot->cit", own, gathered))
            down = self._dot("ckot,cit->ckoi", gathered, _take(inputs, columns))
            return dx, jax.lax.dynamic_update_slice_in_dim(totals[1], down, first, 0)

        listed = (*chunks.rows.shape, outputs.shape[1], inputs.shape[1])
        dx, dblocks = self._loop(chunks, add, (_zeros(x, inputs.shape), _zeros(x, listed)))
        dblocks = _take(jax.lax.collapse(dblocks, 0, 2), chunks.slots)
        dweight = dblocks.transpose((0, 2, 1, 3) if transposed else (1, 3, 0, 2))
        return _by_token(dx), dweight.reshape(weight.shape)

    def _list(self, kept: jax.Array) -> Chunks:
        rounds = -(-most_chunks(self.capacity, kept.shape[1], self.chunk) // self.batch)
        return chunks_of(kept, self.chunk, rounds * self.batch)

    def _loop(self, chunks: Chunks, add: Callable[..., PyTree], zeros: PyTree) -> PyTree:
        def body(i: Any, totals: PyTree) -> PyTree:
            rows = chunks.rows.reshape(-1, self.batch, self.chunk)[i]
            return add(totals, rows, chunks.columns.reshape(-1, self.batch)[i], i * self.batch)

        if len(chunks.rows) == self.batch:
            return body(0, zeros)
        return jax.lax.fori_loop(0, -(-chunks.used // self.batch), body, zeros)

    def _dot(self, axes: str, left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.einsum(
            axes, left, right, precision=self.precision, preferred_element_type=jnp.float32
        )


def _zeros(like: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Inside `shard_map`, these vary over the same mesh axes as `like`, as a loop's carry must."""
    return jnp.zeros_like(like, jnp.float32, shape)


def _add(total: jax.Array, columns: jax.Array, parts: jax.Array) -> jax.Array:
    return total.at[columns].add(parts, mode="drop", indices_are_sorted=True)


def _by_block(x: jax.Array, blocks: int) -> jax.Array:
    """(tokens, features) as (blocks, features in a block, tokens)."""
    return x.T.reshape(blocks, -1, len(x))


def _by_token(x: jax.Array) -> jax.Array:
    return jax.lax.collapse(x, 0, 2).T


def _take(array: jax.Array, index: Any) -> jax.Array:
    """`array[index]`, with zeros for padding."""
    return array.at[index].get(mode="fill", fill_value=0)


def _chunk_blocks(
    blocks: jax.Array, rows: jax.Array, columns: jax.Array, transposed: bool
) -> jax.Array:
    """The blocks that some chunks name, in a matrix or in its transpose."""
    if transposed:
        return _take(blocks, (columns[:, None], slice(None), rows)).swapaxes(2, 3)
    return _take(blocks, (rows, slice(None), columns[:, None]))
