"""The masks at step 0, for each `init_method`."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.layouts import Layout, untransposed
from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.trees import Arrays
from jaxsparse._masks import scores
from jaxsparse._masks.choose import Clock, Inputs, choose
from jaxsparse._masks.plan import Plan
from jaxsparse._numerics import mask_bits

_RANKED = {"random": scores.random, "topk": scores.magnitude}


def first_bits(plan: Plan, seed: jax.Array, inputs: Inputs) -> Arrays:
    """The mask bits of each of the rule's parameters."""
    rule, start = plan.rule, plan.rule.start
    with jax.ensure_compile_time_eval():
        clock = Clock(jnp.int32(0), seed, rule.level(jnp.int32(0), jnp.int32(0)))
    if isinstance(start, dict):
        masks = {name: start[name] != 0 for name in plan.names}
    elif start == "from_zeros":
        masks = _from_zeros(plan, clock, inputs)
    elif not rule.starts_sparse():
        masks = {name: jnp.ones(grid.shape, bool) for name, grid in plan.grids.items()}
    elif start == "checkerboard":
        masks = {
            name: untransposed(_checkerboard(layout, clock.level), grid.shape, layout.order)
            for (name, layout), grid in zip(plan.layouts.items(), plan.grids.values())
        }
    else:
        return choose(plan, start if callable(start) else _RANKED[start], clock, inputs)
    return {name: mask_bits.encode(mask, mask) for name, mask in masks.items()}


def _from_zeros(plan: Plan, clock: Clock, inputs: Inputs) -> Arrays:
    """The non-zero weights. A layer of nothing but zeros was initialised so, and must train."""
    fresh = choose(plan, scores.random, clock, inputs) if plan.rule.pattern.n_of_m else {}
    masks = {}
    for name, layout in plan.layouts.items():
        nonzero = inputs.weights[name] != 0
        layer_axes = layout.axes("iowe")[: nonzero.ndim]
        untrained = mask_bits.kept(fresh[name]) if fresh else True
        masks[name] = jnp.where(nonzero.any(layer_axes, keepdims=True), nonzero, untrained)
    return masks


def _checkerboard(layout: Layout, level: Scalar) -> jax.Array:
    """Cerebras's evenly spread mask: each output reads one long row from its own offset."""
    if isinstance(level, jax.core.Tracer):
        raise OptionError("init_method", "'checkerboard' needs a level that is not traced.")
    view, density, slack = layout.view, 1 - float(level), 1e-5
    if density == 0:
        return jnp.zeros(view, bool)
    inputs, place = 1, jnp.zeros(view, jnp.int32)
    for axis in reversed(range(layout.stacked, len(view))):
        if axis != layout.outputs or axis == layout.inputs:
            place += inputs * jax.lax.broadcasted_iota(jnp.int32, view, axis)
            inputs *= view[axis]
    length = inputs + math.ceil(inputs / density + slack) - 1
    row = np.diff(np.floor(np.arange(length + 1) * density + slack)) > 0
    if layout.outputs != layout.inputs:
        shift = math.floor(1 / density - slack)
        place += shift * jax.lax.broadcasted_iota(jnp.int32, view, layout.outputs)
    return jnp.asarray(row)[place % length]
