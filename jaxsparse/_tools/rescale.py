"""`rescale`: an initialisation that suits the first masks."""

import functools

import jax
import jax.numpy as jnp

from jaxsparse._core.layout_guess import SIDES, STACK
from jaxsparse._core.layout_options import LayoutSpec, parse_layout, require_clear
from jaxsparse._core.layouts import Axes
from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.trees import PyTree, arrays, put
from jaxsparse._stages.stage import facts_of


def rescale(params: PyTree, opt_state: PyTree, *, layout: LayoutSpec = None) -> PyTree:
    """Scales fresh weights up to make up for the pruned ones, so that signals keep their size.

    Initialisers assume a dense layer. At 95% sparsity each layer shrinks its signal about 4.5
    times, and a deep network hardly trains. Call this once, between `init` and `apply_masks`, and
    not on trained weights.

    Args:
      params: freshly initialised weights.
      opt_state: from `tx.init(params)`.
      layout: as for `sparsify`. It is needed only where names and biases do not show the outputs.

    Returns:
      `params`, with each output of a masked weight times `sqrt(fan-in / kept fan-in)`.

    Example:
      >>> import jaxsparse
      >>> params = {"kernel": jnp.ones((8, 2))}
      >>> opt_state = jaxsparse.sparsify(0.75, pattern="fan_in").init(params)
      >>> params, opt_state = jaxsparse.apply_masks(rescale(params, opt_state), opt_state)
      >>> (params["kernel"] ** 2).sum(0).tolist()
      [8.0, 8.0]
    """
    weights = arrays(params)
    facts = {name: own for name, own in facts_of(opt_state, weights).items() if "mask" in own}
    layouts = {name: own["layout"] for name, own in facts.items()}
    if layout is not None:
        given = parse_layout(layout).resolve(facts, weights)
        layouts |= {name: each for name, each in given.items() if not each.doubts}
    require_clear(layouts, [SIDES, STACK])
    scaled = {
        name: _scaled(weights[name], own["mask"], layouts[name].axes("iw"))
        for name, own in facts.items()
        if layouts[name].axes("iw")
    }
    return put(params, scaled)


@functools.partial(jax.jit, static_argnames="inputs")
def _scaled(weight: jax.Array, mask: jax.Array, inputs: Axes) -> jax.Array:
    def scale(weight: jax.Array, mask: jax.Array) -> jax.Array:
        density = mask.mean(inputs, jnp.float32, keepdims=True)
        return (weight / jnp.sqrt(jnp.where(density > 0, density, 1))).astype(weight.dtype)

    return with_automatic_axes(scale, weight, mask, like=weight)
