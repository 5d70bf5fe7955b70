"""Hashes of positions: the same on any device layout, and far cheaper than a general PRNG."""

import functools
import math
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.options import OptionError
from jaxsparse._core.reductions import total

_MULTIPLIERS = {4: (0x85EBCA6B, 0xC2B2AE35), 8: (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53)}


@jax.jit
def mix(words: Any) -> Any:
    """A bijection on 32- or 64-bit unsigned integers, with MurmurHash3's multipliers."""
    half = 4 * words.dtype.itemsize
    for multiplier in _MULTIPLIERS[words.dtype.itemsize]:
        words = (words ^ (words >> half)) * words.dtype.type(multiplier)
    return words ^ (words >> half)


def positions(shape: tuple[int, ...], dtype: Any = np.uint32) -> jax.Array:
    """Each entry's flat index, wrapping around, built without a reshape."""
    wrap = int(np.iinfo(dtype).max) + 1
    index = jnp.zeros(shape, dtype)
    for axis in range(len(shape)):
        stride = dtype(math.prod(shape[axis + 1 :]) % wrap)
        index += jax.lax.broadcasted_iota(dtype, shape, axis) * stride
    return index


def seed_word(seed: Any) -> jax.Array:
    """An integer, a typed key or a raw key, as 32 bits."""
    if isinstance(seed, int):
        seed = np.array(divmod(seed % 2**64, 2**32), np.uint32)
    elif jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    word = jnp.uint32(0)
    for part in jnp.ravel(seed).astype(jnp.uint32):
        word = mix(word) ^ part
    return word


def check_seed(seed: Any) -> None:
    """Refuses what is neither an integer nor a key."""
    dtype = getattr(seed, "dtype", int if isinstance(seed, int) else object)
    if not (jnp.issubdtype(dtype, jnp.integer) or jnp.issubdtype(dtype, jax.dtypes.prng_key)):
        raise OptionError("seed", f"got {seed!r}. Give an integer or a jax.random.key.")


def name_word(name: str) -> np.uint32:
    """A name as 32 bits, the same in every process."""
    return np.uint32(zlib.crc32(name.encode()))


@jax.jit  # traced once for all parameters
def key_for(seed: jax.Array, name: Any, step: jax.Array) -> jax.Array:
    """A PRNG key that depends on the seed word, the name word and the step alone."""
    first = mix(mix(seed) ^ name)
    second = mix(mix(first ^ step.astype(jnp.uint32)) + seed)
    return jax.random.wrap_key_data(jnp.stack([first, second]), impl="threefry2x32")


@functools.partial(jax.jit, static_argnames="shape")
def noise(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform float32 in [1, 2), where the bit patterns are evenly spaced too."""
    first, second = jax.random.key_data(key)
    bits = mix(mix(positions(shape) ^ second) + first)
    return jax.lax.bitcast_convert_type((bits >> 9) | 0x3F800000, jnp.float32)


def checksum(arrays: Iterable[jax.Array]) -> jax.Array:
    """32 bits that depend on every entry of some unsigned arrays, and on its position."""
    return sum(map(_checksum, arrays), jnp.uint32(0))


@jax.jit  # traced once for each shape
def _checksum(words: jax.Array) -> jax.Array:
    return total(mix(words.astype(jnp.uint32) ^ mix(positions(words.shape))))
