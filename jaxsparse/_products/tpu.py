"""The TPU back end: Pallas kernels whose grid runs over the kept blocks alone.

They read the blocks straight from the dense weight. On other platforms Pallas interprets them.
They are tested that way and by lowering, and have not run on a TPU.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxsparse._products.chunks import Block, Chunks, chunks_of, kept_blocks, most_chunks
from jaxsparse._products.product import Backend

_TOKENS = 512  # in a tile; with blocks of 512, all buffers take 7 MiB of the core's 16 or more


@dataclasses.dataclass(frozen=True)
class Tpu(Backend):
    """Blocks whose sides are multiples of 128. `capacity` counts blocks."""

    name = "tpu"
    block: Block
    precision: Any = None

    def index(self, weight: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        return kept_blocks(weight, mask, self.block, self.capacity)

    def _list(self, kept: jax.Array) -> Chunks:
        return chunks_of(kept, 1, most_chunks(self.capacity, kept.shape[1], 1))

    def times(self, x: jax.Array, weight: jax.Array, index: Any, transposed: bool) -> jax.Array:
        order = -1 if transposed else 1
        kept, (inputs, outputs) = index.T if transposed else index, self.block[::order]
        chunks, padded, last = self._list(kept), _padded(x), len(kept) - 1
        tile = min(_TOKENS, len(padded))

        def kernel(rows: Any, columns: Any, x: Any, w: Any, y: Any, total: Any) -> None:
            i = pl.program_id(1)

            @pl.when((i == 0) | (columns[i] != columns[jnp.maximum(i - 1, 0)]))
            def start() -> None:
                total[...] = jnp.zeros_like(total)

            @pl.when(rows[i] <= last)
            def add() -> None:
                total[...] += self._dot(x[...], w[...], 1, int(transposed))

            y[...] = total[...].astype(y.dtype)

        def weight_block(t: Any, i: Any, rows: Any, columns: Any) -> Any:
            return (jnp.minimum(rows[i], last), columns[i])[::order]

        grid = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(len(padded) // tile, chunks.used),
            in_specs=[
                pl.BlockSpec((tile, inputs), lambda t, i, rows, _: (t, jnp.minimum(rows[i], last))),
                pl.BlockSpec(self.block, weight_block),
            ],
            out_specs=pl.BlockSpec((tile, outputs), lambda t, i, _, columns: (t, columns[i])),
            scratch_shapes=[pltpu.VMEM((tile, outputs), jnp.float32)],
        )
        result = jax.ShapeDtypeStruct((len(padded), kept.shape[1] * outputs), jnp.float32)
        return _launch(kernel, result, grid, chunks, padded, weight)[: len(x)]

    def gradients(
        self, x: jax.Array, dy: jax.Array, weight: jax.Array, index: Any, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        left, right = map(_padded, (dy, x) if transposed else (x, dy))
        chunks, tile, last = self._list(index), min(_TOKENS, len(left)), len(index) - 1

        def kernel(rows: Any, columns: Any, left: Any, right: Any, zeros: Any, out: Any) -> None:
            @pl.when(pl.program_id(1) == 0)
            def start() -> None:
                out[...] = jnp.zeros_like(out)

            @pl.when(rows[pl.program_id(0)] <= last)
            def add() -> None:
                out[...] += self._dot(left[...], right[...], 0, 0)

        def own(i: Any, t: Any, rows: Any, columns: Any) -> Any:
            return jnp.minimum(rows[i], last), columns[i]

        grid = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(chunks.used, len(left) // tile),
            in_specs=[
                pl.BlockSpec((tile, self.block[0]), lambda i, t, *at: (t, own(i, t, *at)[0])),
                pl.BlockSpec((tile, self.block[1]), lambda i, t, *at: (t, own(i, t, *at)[1])),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=pl.BlockSpec(self.block, own),
        )
        # The result takes over the buffer of the zeros, so blocks that are not visited stay zero.
        zeros = jnp.zeros(weight.shape, jnp.float32)
        dweight = _launch(
            kernel, zeros, grid, chunks, left, right, zeros, input_output_aliases={4: 0}
        )
        return self.times(dy, weight, index, not transposed), dweight

    def _dot(self, left: jax.Array, right: jax.Array, *contracted: int) -> jax.Array:
        axes, common = (contracted[:1], contracted[1:]), jnp.result_type(left, right)
        operands = left.astype(common), right.astype(common)
        return jax.lax.dot_general(*operands, (axes, ((), ())), self.precision, jnp.float32)


def _padded(x: jax.Array) -> jax.Array:
    """`x`, with zero tokens up to whole tiles."""
    return jnp.pad(x, [(0, -len(x) % (_TOKENS if len(x) > _TOKENS else 16)), (0, 0)])


def _launch(
    kernel: Callable[..., None], like: Any, grid: Any, chunks: Chunks, *arrays: Any, **options: Any
) -> jax.Array:
    shape = jax.ShapeDtypeStruct(like.shape, like.dtype)
    call = functools.partial(pl.pallas_call, kernel, shape, grid_spec=grid, **options)
    arguments = chunks.rows[:, 0], chunks.columns, *arrays
    return jax.lax.platform_dependent(*arguments, tpu=call(), default=call(interpret=True))
