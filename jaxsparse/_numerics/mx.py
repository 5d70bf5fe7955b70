"""OCP Microscaling (MX) numerics, in integer arithmetic so that every backend agrees.

A block's scale is a power of two. It is given as MX stores it (E8M0): the exponent plus 127.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse._core.layouts import Shape, transposed, untransposed


class Format(NamedTuple):
    """An element format: sign, exponent and mantissa, with subnormals."""

    bits: int
    mantissa: int
    emin: int
    emax: int
    largest: float
    negative_zero: bool = True


_E4M3 = Format(8, 3, -6, 8, 448)
_E2M7 = Format(10, 7, 0, 2, 7.96875)

FORMATS = {
    "mx8": _E4M3,
    "mx8-e4m3": _E4M3,
    "mxfp8": _E4M3,
    "mxfp8-e4m3": _E4M3,
    "mx8-e3m4": Format(8, 4, -2, 4, 31),
    "mx9": Format(9, 6, 0, 2, 7.9375),
    "mx10": _E2M7,
    "mx10-e2m7": _E2M7,
    "mxfp8-e5m2": Format(8, 2, -14, 15, 57344),
    "mxfp6-e2m3": Format(6, 3, 0, 2, 7.5),
    "mxfp6-e3m2": Format(6, 2, -2, 4, 28),
    "mxfp4": Format(4, 1, 0, 2, 6),
    "mxint8": Format(8, 6, 0, 0, 127 / 64, negative_zero=False),
}

_MAGNITUDE, _INFINITY, _FRACTION = 0x7FFFFFFF, 0x7F800000, 0x007FFFFF
_POWERS = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)  # by scale


class Codec(NamedTuple):
    """How one weight is cut into blocks, and their format.

    Blocks run along `axis` of `weight.transpose(order).reshape(view)`.
    """

    format: str
    block_size: int
    view: Shape
    axis: int
    order: tuple[int, ...] = ()  # empty if the axes stay as they are

    @property
    def blocks(self) -> Shape:
        """The view, with the input axis padded and split into (blocks, block size)."""
        length = self.view[self.axis]
        size = max(min(self.block_size, length), 1)
        return (*self.view[: self.axis], -(-length // size), size, *self.view[self.axis + 1 :])

    def to_view(self, weight: Any) -> Any:
        """A JAX or NumPy array of the weight's shape, in the shape `view`."""
        return transposed(weight, self.order).reshape(self.view)

    def from_view(self, viewed: Any, shape: Shape) -> Any:
        """The inverse of `to_view`, for a weight of this `shape`."""
        return untransposed(viewed, shape, self.order)

    def to_blocks(self, weight: jax.Array) -> jax.Array:
        """The weight in the shape `blocks`, padded with zeros. A block runs along `axis + 1`."""
        padding = [(0, 0)] * len(self.view)
        padded_length = self.blocks[self.axis] * self.blocks[self.axis + 1]
        padding[self.axis] = (0, padded_length - self.view[self.axis])
        return jnp.pad(self.to_view(weight), padding).reshape(self.blocks)

    def from_blocks(self, blocks: jax.Array, shape: Shape) -> jax.Array:
        """The inverse of `to_blocks`, for a weight of this `shape`."""
        padded = lax.collapse(blocks, self.axis, self.axis + 2)
        viewed = lax.slice_in_dim(padded, 0, self.view[self.axis], axis=self.axis)
        return self.from_view(viewed, shape)


@functools.partial(jax.jit, static_argnames="codec")  # traced once for each shape
def quantise(values: jax.Array, codec: Codec) -> jax.Array:
    """The nearest float32 values on the MX grid.

    NaN and infinities stay as they are, and have no say in their block's scale.
    """
    element = FORMATS[codec.format]
    bits = codec.to_blocks(values.astype(jnp.float32).view(jnp.int32))
    rounded = _round_bits(bits, block_scales(bits, codec.axis + 1, element), element)
    return codec.from_blocks(rounded, values.shape).view(jnp.float32)


def block_scales(blocks: Any, axis: int, element: Format, saturate: bool = True) -> Any:
    """The int32 scale of each block along `axis` of a float32 JAX or NumPy array.

    The standard's scale clips a peak that lies above the format's largest value and below the
    next power of two. Without `saturate`, such a block gets twice that scale.
    """
    xp = blocks.__array_namespace__()
    magnitude = blocks.view(np.int32) & _MAGNITUDE
    peak = xp.where(magnitude < _INFINITY, magnitude, 0).max(axis, keepdims=True, initial=0)
    if not saturate:
        peak += _FRACTION - _largest_fraction(element)  # carries into the exponent if it clips
    return xp.maximum((peak >> 23) - element.emax, 0)


def round_to_scale(values: jax.Array, scales: jax.Array, element: Format) -> jax.Array:
    """The nearest float32 values that `element` has at `scales`, which broadcast against them."""
    bits = values.astype(jnp.float32).view(jnp.int32)
    return _round_bits(bits, scales, element).view(jnp.float32)


def _largest_fraction(element: Format) -> int:
    return int(np.float32(element.largest).view(np.int32)) & _FRACTION


def _round_bits(bits: jax.Array, scales: jax.Array, element: Format) -> jax.Array:
    magnitude = bits & _MAGNITUDE
    top = jnp.minimum(scales + element.emax, 254)  # the biased exponent of the largest value

    exponent = jnp.maximum(magnitude >> 23, 1)
    base = (exponent - 1) << 23
    significand = magnitude - base
    leading = (significand.astype(jnp.float32).view(jnp.int32) >> 23) - 127
    least = top - exponent + (23 + element.emin - element.emax)  # where element subnormals begin
    dropped = jnp.minimum(jnp.maximum(leading, least) - element.mantissa, 25)
    to_even = (1 << (dropped - 1)) - 1 + ((significand >> dropped) & 1)
    significand = (significand + to_even) & -(1 << dropped)

    fraction = _largest_fraction(element)
    largest = jnp.where(top > 0, (top << 23) | fraction, (1 << 22) | (fraction >> 1))
    rounded = jnp.where(significand > 0, jnp.minimum(base + significand, largest), 0)
    signed = rounded | (bits & ~_MAGNITUDE)
    if not element.negative_zero:
        signed = jnp.where(rounded > 0, signed, 0)
    return jnp.where(magnitude < _INFINITY, signed, bits)


def to_codes(values: np.ndarray, scales: np.ndarray, element: Format) -> np.ndarray:
    """The sign, exponent and mantissa of float32 `values` that lie on the grid of `scales`.

    A value off the grid gets an arbitrary code, so that `from_codes` does not return it.
    """
    elements = values * _POWERS[254 - scales]
    return _code_table(element).take(elements.view(np.uint32) >> 16, mode="wrap")


def from_codes(codes: np.ndarray, scales: np.ndarray, element: Format) -> np.ndarray:
    """The float32 values of `codes` at `scales`, which broadcast against them."""
    return _value_table(element).take(codes) * _POWERS[scales]


@functools.cache
def _value_table(element: Format) -> np.ndarray:
    """The value of each code. Those that the format does not have are NaN."""
    exponent, mantissa = np.divmod(np.arange(1 << (element.bits - 1)), 1 << element.mantissa)
    significand = mantissa + (exponent > 0) * (1 << element.mantissa)
    values = significand * 2.0 ** (np.maximum(exponent, 1) - 1 + element.emin - element.mantissa)
    values[values > element.largest] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


@functools.cache
def _code_table(element: Format) -> np.ndarray:
    """The code of each value, by the upper half of its bits. No format needs the lower half."""
    values = _value_table(element)
    (codes,) = np.nonzero(np.isfinite(values))
    table = np.zeros(1 << 16, np.min_scalar_type(values.size - 1))
    table[values[codes].view(np.uint32) >> 16] = codes
    return table
