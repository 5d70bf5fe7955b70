"""Whole tensors as MX codes and back, on the host, and finding a tensor's grid from its values."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxsparse._core.layouts import Shape
from jaxsparse._numerics.mx import FORMATS, Codec, block_scales, from_codes, to_codes

_TILE = 1 << 16  # entries at a time, so that the temporaries stay in the CPU's cache
_SAMPLE = 1 << 12
_BLOCK_SIZES = (32, 128, 64, 16, 8)
_DISTINCT_FORMATS = (
    *("mxfp4", "mxfp6-e2m3", "mxfp6-e3m2"),
    *("mxfp8", "mxfp8-e5m2", "mx8-e3m4", "mxint8", "mx9", "mx10"),
)


class Coded(NamedTuple):
    """A tensor on an MX grid."""

    codec: Codec
    codes: np.ndarray  # unsigned, in the tensor's shape
    scales: np.ndarray  # uint8, in the shape `codec.view` with one entry a block along the axis


def coded(array: np.ndarray, codec: Codec) -> Coded | None:
    """The codes and scales of `array`, or None unless they give it back bit for bit."""
    element, values = FORMATS[codec.format], _around(codec.to_view(array), codec.axis)
    codes = np.empty(values.shape, np.uint8 if element.bits <= 8 else np.uint16)
    scales = np.empty(_scales_shape(codec), np.uint8)
    for entries, blocks, shape in _tiles(codec):
        tile = np.ascontiguousarray(values[entries]).reshape(shape)
        with np.errstate(all="ignore"):  # what overflows, or is NaN, fails the comparison below
            single = tile.astype(np.float32, copy=False)
            scale = block_scales(single, 2, element, saturate=False)
            found = to_codes(single, scale, element)
            restored = from_codes(found, scale, element).astype(array.dtype, copy=False)
        if restored.tobytes() != tile.tobytes():
            return None
        codes[entries] = found.reshape(codes[entries].shape)
        _around(scales, codec.axis)[blocks] = scale[:, :, 0]
    return Coded(codec, codec.from_view(codes, array.shape), scales)


def decode_into(array: np.ndarray, codec: Codec, codes: np.ndarray, scales: np.ndarray) -> None:
    """The inverse of `coded`. It fills a C-contiguous `array`."""
    codes = _around(codec.to_view(codes.reshape(array.shape)), codec.axis)
    scales = _around(scales.reshape(_scales_shape(codec)), codec.axis)
    values = np.empty(codes.shape, array.dtype) if codec.order else array.reshape(codes.shape)
    for entries, blocks, shape in _tiles(codec):
        scale = scales[blocks][:, :, None]
        tile = from_codes(codes[entries].reshape(shape), scale, FORMATS[codec.format])
        values[entries] = tile.reshape(values[entries].shape)
    if codec.order:
        array[...] = codec.from_view(values, array.shape)


def find_grid(array: np.ndarray, block_sizes: Sequence[int] = _BLOCK_SIZES) -> Coded | None:
    """`array` on the MX grid that takes the fewest bits, if it is a matrix and lies on any.

    Blocks may run along any axis, or along neighbouring axes taken as one. A wrong guess nearly
    always fails on its first tile, so the search costs little more than one pass.
    """
    if array.ndim < 2 or array.itemsize < 2 or not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    needed = _mantissa_bits(array)
    formats = [name for name in _DISTINCT_FORMATS if FORMATS[name].mantissa >= needed]
    if not formats or not array.any():
        return None
    spans = itertools.combinations(range(array.ndim + 1), 2)
    merged = dict.fromkeys(_merged(array.shape, start, stop) for start, stop in spans)
    # In blocks of one, every bfloat16 value would be on a grid.
    views = [view for view in merged if view[1] >= min(block_sizes)]
    codecs = [
        Codec(name, size, view, 1) for name in formats for size in block_sizes for view in views
    ]
    for codec in sorted(codecs, key=_stored_bits):
        if found := coded(array, codec):
            return found
    return None


def _mantissa_bits(array: np.ndarray) -> int:
    """How many bits after the leading one a sample of the entries uses. The rest may use more."""
    with np.errstate(over="ignore"):
        sample = array.flat[:: array.size // _SAMPLE | 1].astype(np.float32)
    used = int(np.bitwise_or.reduce(sample.view(np.uint32))) | 1 << 23
    return 24 - (used & -used).bit_length()


def _merged(shape: Shape, start: int, stop: int) -> Shape:
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


def _around(array: np.ndarray, axis: int) -> np.ndarray:
    return array.reshape(_merged(array.shape, axis, axis + 1))


def _scales_shape(codec: Codec) -> Shape:
    return codec.blocks[: codec.axis + 1] + codec.blocks[codec.axis + 2 :]


def _stored_bits(codec: Codec) -> int:
    return FORMATS[codec.format].bits * math.prod(codec.view) + 8 * math.prod(_scales_shape(codec))


def _tiles(codec: Codec) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], Shape]]:
    """Cuts (before, length, after) into runs of equal blocks.

    Yields the index of a tile's entries, that of its scales, and its shape as
    (before, blocks, block size, after). A short last block is a tile of its own.
    """
    before, length, after = _merged(codec.view, codec.axis, codec.axis + 1)
    size = codec.blocks[codec.axis + 1]
    width = max(min(after, _TILE // size), 1)
    run = max(_TILE // (size * width), 1) * size
    height = max(_TILE // max(length * width, 1), 1)
    edges = sorted({*range(0, length, run), length - length % size, length})
    for top in range(0, before, height):
        rows = slice(top, min(top + height, before))
        for start, stop in itertools.pairwise(edges):
            blocks = slice(start // size, -(-stop // size))
            for left in range(0, after, width):
                columns = slice(left, min(left + width, after))
                shape = rows.stop - top, blocks.stop - blocks.start, -1, columns.stop - left
                yield (rows, slice(start, stop), columns), (rows, blocks, columns), shape
