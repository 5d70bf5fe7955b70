"""Making a Hessian safe to invert, and the weights that undo earlier layers' errors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._calibration.statistics import Statistics

# Undoing the whole error would also fit the part of it that is peculiar to the calibration data.
_CORRECTED_SHARE = 0.6
_LARGEST_ELIMINATED = 300


class Objective(NamedTuple):
    """The loss `trace(D' hessian D)`, where `D = scale * weights - target`.

    `scale` is the size of what each input says beyond the others. In these units, zeroing one
    weight costs its square once the others have made up for it.
    """

    hessian: jax.Array
    scale: jax.Array  # (groups, inputs, 1)
    target: jax.Array


def objective(weights: jax.Array, statistics: Statistics) -> Objective:
    """The layer's output error on the data, plus a pull towards `weights` where data is scarce.

    An input that is rare or dead here will not be so elsewhere. So each one is damped by a share
    of the typical input as well as of itself, and more so with few tokens for each input.
    """
    own = diagonal(statistics.hessian)
    live = jnp.where(own > 0, own, jnp.nan)
    typical = jnp.nan_to_num(jnp.nanmedian(live, axis=1, keepdims=True), nan=1)
    scarcity = weights.shape[1] / jnp.float32(statistics.tokens)
    damping = 0.01 * own + scarcity * (0.2 * own + 0.7 * typical)

    size = jnp.sqrt(own + damping)
    hessian = damped(statistics.hessian, damping) / size / size.mT
    inverted = inverse(hessian)
    target = weights * size + _CORRECTED_SHARE * inverted @ (statistics.drift / size)
    unexplained = jax.lax.rsqrt(diagonal(inverted))
    hessian = hessian / unexplained / unexplained.mT
    return Objective(hessian, size * unexplained, target * unexplained)


def damped(matrices: jax.Array, damping: jax.typing.ArrayLike) -> jax.Array:
    """`matrices`, with `damping` added to their diagonals."""
    return matrices + damping * jnp.eye(matrices.shape[1], dtype=matrices.dtype)[None]


def diagonal(matrices: jax.Array) -> jax.Array:
    """As (groups, inputs, 1)."""
    return jnp.diagonal(matrices, axis1=1, axis2=2)[..., None]


def inverse(matrices: jax.Array) -> jax.Array:
    """Of positive definite matrices."""
    factor = inverse_factor(matrices)
    return factor.mT @ factor


def inverse_factor(matrices: jax.Array) -> jax.Array:
    """The upper triangular U for which U'U is the inverse of each positive definite matrix."""
    # LAPACK would do this, but its threads spin after each call and take the cores from XLA's.
    # So it goes by halves, with the Schur complement.
    size = matrices.shape[1]
    if size <= _LARGEST_ELIMINATED:
        return _eliminated(matrices)
    half = size // 2
    last = inverse_factor(matrices[:, half:, half:])
    coupling = matrices[:, :half, half:] @ last.mT
    first = inverse_factor(matrices[:, :half, :half] - coupling @ coupling.mT)
    corner = -first @ coupling @ last
    return jnp.block([[first, corner], [jnp.zeros_like(corner.mT), last]])


@jax.jit
def _eliminated(matrices: jax.Array) -> jax.Array:
    """`inverse_factor`, by Gaussian elimination from the last row to the first."""
    size = matrices.shape[1]
    rows = jnp.arange(size)[None, :, None]

    def eliminate(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        rest, factor = state
        pivot = size - 1 - step
        column = rest[:, pivot, :, None]
        multiples = jnp.where(rows < pivot, column / column[:, pivot, None], 0)
        return rest - multiples * column.mT, factor - multiples * factor[:, pivot, None]

    identity = damped(jnp.zeros_like(matrices), 1)
    rest, factor = jax.lax.fori_loop(0, size, eliminate, (matrices, identity))
    return factor * jax.lax.rsqrt(diagonal(rest))
