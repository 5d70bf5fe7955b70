"""`rescale`: an initialisation that suits the first masks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.layout_guess import SIDES, STACK
from jaxsparse._core.layout_options import LayoutOptions, LayoutSpec, parse_layout, require_clear
from jaxsparse._core.layouts import Axes, Layout
from jaxsparse._core.options import OptionError
from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree, arrays, put
from jaxsparse._stages.stage import stages_in
from jaxsparse._stages.stored import check_fit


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
    masks: Arrays = {}
    layouts: dict[str, Layout] = {}
    for state in stages_in(opt_state):
        if state.sparsity is not None:
            masks |= state.masks()
            layouts |= _layouts(state, weights, layout)
    check_fit(masks, weights)
    require_clear(layouts, [SIDES, STACK])
    inputs = {name: each.axes("iw") for name, each in layouts.items()}
    scaled = {n: _scaled(weights[n], masks[n], axes) for n, axes in inputs.items() if axes}
    return put(params, scaled)


def _layouts(state: Any, weights: Arrays, layout: LayoutSpec) -> dict[str, Layout]:
    if layout is not None:
        return parse_layout(layout).resolve(state.taken(), weights)
    first, *others = map(LayoutOptions.restored, state.sparsity.rules() or [{}])
    if all(options == first for options in others):
        return first.resolve(state.taken(), weights)
    if isinstance(state.sparsity.owners, jax.core.Tracer):
        raise OptionError(
            "layout", "is needed under jit and vmap where rules differ in theirs. Give it here too."
        )
    return {name: facts["layout"] for name, facts in state.describe(weights).items()}


@functools.partial(jax.jit, static_argnames="inputs")
def _scaled(weight: jax.Array, mask: jax.Array, inputs: Axes) -> jax.Array:
    def scale(weight: jax.Array, mask: jax.Array) -> jax.Array:
        density = mask.mean(inputs, jnp.float32, keepdims=True)
        return (weight / jnp.sqrt(jnp.where(density > 0, density, 1))).astype(weight.dtype)

    return with_automatic_axes(scale, weight, mask, like=weight)
