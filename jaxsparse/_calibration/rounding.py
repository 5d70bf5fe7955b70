"""Putting one layer on an MX grid."""

import functools

import jax
import jax.numpy as jnp

from jaxsparse._calibration.hessian import diagonal, inverse_factor, objective
from jaxsparse._calibration.layers import grouped, ungrouped
from jaxsparse._calibration.statistics import Statistics
from jaxsparse._calibration.sweep import BLOCK, rows_at, sweep
from jaxsparse._numerics.mx import FORMATS, Codec, block_scales, quantise, round_to_scale


def _best_scales(weights: jax.Array, cost: jax.Array, codec: Codec) -> jax.Array:
    """For each weight, the scale that gives its block the least squared error, times `cost`.

    The standard's scale may clip a block's peak. Twice that scale never does, but is coarser.
    """
    element, axis = FORMATS[codec.format], codec.axis + 1
    blocks, costs = codec.to_blocks(weights), codec.to_blocks(jnp.broadcast_to(cost, weights.shape))
    peak = jnp.abs(blocks).max(axis, keepdims=True)

    def error(scales: jax.Array) -> jax.Array:
        relative = (round_to_scale(blocks, scales, element) - blocks) / peak  # cannot underflow
        return jnp.sum(costs * relative**2, axis, keepdims=True)

    standard = block_scales(blocks, axis, element)
    scales = standard + (error(standard + 1) < error(standard))
    return codec.from_blocks(jnp.broadcast_to(scales, blocks.shape), weights.shape)


def _stored(rounded: jax.Array, codec: Codec, dtype: jnp.dtype) -> jax.Array:
    """`rounded` as `compress` would leave it, with no negative zeros for `save` to keep."""
    # In E4M3 a larger scale can give a peak that the standard scale clips.
    rounded = quantise(rounded, codec)
    if dtype == jnp.float16:  # it can also round a peak up past what float16 holds
        largest = float(jnp.finfo(dtype).max)
        clipped = jnp.where(jnp.isfinite(rounded), jnp.clip(rounded, -largest, largest), rounded)
        rounded = quantise(clipped, codec)
    return jnp.where(rounded == 0, 0, rounded).astype(dtype)


@functools.partial(jax.jit, static_argnums=0)
def nearest(codec: Codec, weights: jax.Array) -> jax.Array:
    """Each weight rounded, at its block's best scale."""
    wide = weights.astype(jnp.float32)
    scales = _best_scales(wide, jnp.float32(1), codec)
    return _stored(round_to_scale(wide, scales, FORMATS[codec.format]), codec, weights.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def corrected(
    codec: Codec, feature_groups: int, dtype: jnp.dtype, weights: jax.Array, statistics: Statistics
) -> jax.Array:
    """Rounds the largest inputs' weights first, while the others can still make up for it.

    `codec` cuts the (layers, inputs, outputs) that the groups in `weights` make up.
    """
    hessian, scale, target = objective(weights, statistics)
    element, kept = FORMATS[codec.format], weights != 0
    target = target / scale
    cost = jnp.broadcast_to((scale / scale.max()) ** 2, weights.shape)
    matrices, cost = ungrouped(target * kept, feature_groups), ungrouped(cost, feature_groups)
    scales = grouped(_best_scales(matrices, cost, codec), feature_groups)
    orders = jnp.argsort(-(diagonal(hessian) * scale**2)[..., 0], axis=1)
    run = min(BLOCK, weights.shape[1])

    def solve(order: jax.Array, hessian: jax.Array, *arrays: jax.Array) -> jax.Array:
        scale, target, scales, kept = (array[order] for array in arrays)
        factor = inverse_factor(hessian[None, order][:, :, order])[0] / scale.T

        def choose(_: jax.Array, __: jax.Array, start: jax.Array) -> tuple[jax.Array, ...]:
            return rows_at(scales, start, run), rows_at(kept, start, run)

        def fix(row: jax.Array, choices: tuple[jax.Array, ...]) -> jax.Array:
            return jnp.where(choices[1], round_to_scale(row, choices[0], element), 0)

        return sweep(target, factor, choose, fix, run)[jnp.argsort(order)]

    rounded = jax.vmap(solve)(orders, hessian, scale, target, scales, kept)
    return grouped(_stored(ungrouped(rounded, feature_groups), codec, dtype), feature_groups)
