"""OCP Microscaling (MX) numerics, in integer arithmetic so that every backend agrees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse._core.layouts import Shape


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


class Codec(NamedTuple):
    """How one weight is cut into blocks, and their format."""

    format: str
    block_size: int
    view: Shape
    axis: int

    @property
    def blocks(self) -> Shape:
        """The view, with the input axis padded and split into (blocks, block size)."""
        length = self.view[self.axis]
        size = max(min(self.block_size, length), 1)
        return (*self.view[: self.axis], -(-length // size), size, *self.view[self.axis + 1 :])


def quantise(values: jax.Array, codec: Codec) -> jax.Array:
    """The nearest float32 values on the MX grid.

    NaN and infinities stay as they are, and have no say in their block's scale.
    """
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32).reshape(codec.view)
    axis, length = codec.axis, codec.view[codec.axis]
    padded = codec.blocks[axis] * codec.blocks[axis + 1]
    bits = jnp.pad(bits, [(0, padded - length if i == axis else 0) for i in range(bits.ndim)])
    rounded = _round_blocks(bits.reshape(codec.blocks), axis + 1, FORMATS[codec.format])
    rounded = lax.slice_in_dim(rounded.reshape(bits.shape), 0, length, axis=axis)
    return lax.bitcast_convert_type(rounded, jnp.float32).reshape(values.shape)


def _round_blocks(bits: jax.Array, axis: int, element: Format) -> jax.Array:
    magnitude = bits & _MAGNITUDE
    finite = magnitude < _INFINITY
    peak = jnp.where(finite, magnitude, 0).max(axis, keepdims=True, initial=0)
    top = jnp.maximum(peak >> 23, element.emax)  # the scale's biased exponent, plus emax

    exponent = jnp.maximum(magnitude >> 23, 1)
    base = (exponent - 1) << 23
    significand = magnitude - base
    leading = (lax.bitcast_convert_type(significand.astype(jnp.float32), jnp.int32) >> 23) - 127
    least = top - exponent + (23 + element.emin - element.emax)  # where element subnormals begin
    dropped = jnp.minimum(jnp.maximum(leading, least) - element.mantissa, 25)
    to_even = (1 << (dropped - 1)) - 1 + ((significand >> dropped) & 1)
    significand = (significand + to_even) & -(1 << dropped)

    fraction = int(np.float32(element.largest).view(np.int32)) & _FRACTION
    largest = jnp.where(top > 0, (top << 23) | fraction, (1 << 22) | (fraction >> 1))
    rounded = jnp.where(significand > 0, jnp.minimum(base + significand, largest), 0)
    signed = rounded | (bits & ~_MAGNITUDE)
    if not element.negative_zero:
        signed = jnp.where(rounded > 0, signed, 0)
    return jnp.where(finite, signed, bits)
