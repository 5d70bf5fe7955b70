"""Ways to score the weights of a layer. The highest scores are kept."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core import options
from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import PyTree, arrays
from jaxsparse._masks.algorithm import Algorithm, Chooser, Layer

ScoreSpec = str | Chooser | PyTree


def magnitude(layer: Layer) -> jax.Array:
    """|w|."""
    return jnp.abs(layer.weights)


def gradient(layer: Layer) -> jax.Array:
    """|g|."""
    return jnp.abs(_grads(layer))


def saliency(layer: Layer) -> jax.Array:
    """|w * g|."""
    return jnp.abs(_weight_times_gradient(layer))


def random(layer: Layer) -> jax.Array:
    """A random score, with zeros last so that a model that is already sparse survives."""
    return layer.noise * jnp.where(layer.weights != 0, jnp.float32(1), jnp.float32(2**-20))


def tracked(layer: Layer) -> jax.Array:
    """The layer's own state."""
    return layer.state


def add_movement(layer: Layer) -> jax.Array:
    """The running sum of -w * g, which grows while a weight moves away from zero."""
    return layer.state - _weight_times_gradient(layer)


def smallest_out_random_in(layer: Layer) -> tuple[jax.Array, jax.Array]:
    """SET: drop the smallest weights, and grow at random."""
    return magnitude(layer), layer.noise


def smallest_out_steepest_in(layer: Layer) -> tuple[jax.Array, jax.Array]:
    """RigL: drop the smallest weights, and grow where the gradient is largest."""
    return magnitude(layer), gradient(layer)


# These treat each entry alone and never read the level, so they can score any shape for any rule.
ENTRYWISE = (magnitude, saliency, random, tracked, smallest_out_random_in, smallest_out_steepest_in)


def _grads(layer: Layer) -> jax.Array:
    if layer.grads is None:
        raise OptionError("score", "needs gradients, and there are none. Give prune grads=.")
    return layer.grads


def _weight_times_gradient(layer: Layer) -> jax.Array:
    wide = jnp.promote_types(layer.weights.dtype, jnp.float32)  # it would underflow in float16
    return layer.weights.astype(wide) * _grads(layer).astype(wide)


# name: (the score, and what it needs tracked)
_SCORES: dict[str, tuple[Chooser, Chooser | None]] = {
    "magnitude": (magnitude, None),
    "random": (random, None),
    "saliency": (saliency, None),
    "movement": (tracked, add_movement),
}


def with_score(algorithm: Algorithm, spec: ScoreSpec) -> Algorithm:
    """`algorithm`, ranking by the option `score`: a name, a function, or arrays."""
    changes: dict[str, Any]
    if isinstance(spec, str):
        update_mask, track = _SCORES[options.choice("score", spec, _SCORES)]
        changes = {"update_mask": update_mask} | ({"track": track} if track else {})
    elif given := arrays(spec):
        scores = {name: jnp.asarray(values) for name, values in given.items()}
        changes = {"update_mask": tracked, "first_mask": tracked, "scores": scores}
    elif callable(spec):
        changes = {"update_mask": spec}
    else:
        raise OptionError(
            "score",
            f"got a {type(spec).__name__} with no arrays in it. Give one of {', '.join(_SCORES)}, "
            "a function of a Layer, or scores in the parameters' shapes, as a tree or by name.",
        )
    if algorithm.track and changes["update_mask"] is tracked:
        raise OptionError("track", "and this score would both set layer.state. Give a function.")
    return dataclasses.replace(algorithm, **changes)
