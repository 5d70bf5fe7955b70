"""Ways to score the weights of a layer. The highest scores are kept."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core import options as _options
from jaxsparse._core.options import OptionError
from jaxsparse._masks.rule import Chooser, Layer


def magnitude(layer: Layer) -> jax.Array:
    """|w|."""
    return jnp.abs(layer.weights)


def gradient(layer: Layer) -> jax.Array:
    """|g|."""
    if layer.grads is None:
        raise OptionError("score", "needs gradients, and there are none. Give prune grads=.")
    return jnp.abs(layer.grads)


def saliency(layer: Layer) -> jax.Array:
    """|w * g|, in float32 at least, since small products underflow in float16."""
    wide = jnp.promote_types(layer.weights.dtype, jnp.float32)
    return magnitude(layer).astype(wide) * gradient(layer).astype(wide)


def random(layer: Layer) -> jax.Array:
    """A random score, with zeros last so that a model that is already sparse survives."""
    return layer.noise * jnp.where(layer.weights != 0, jnp.float32(1), jnp.float32(2**-20))


_SCORES = {"magnitude": magnitude, "random": random, "saliency": saliency}


def parse_score(spec: Any) -> Chooser:
    """The function that the option `score` names."""
    return spec if callable(spec) else _SCORES[_options.choice("score", spec, _SCORES)]
