"""The masks at step 0, for each `init_method`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.layouts import Layout, untransposed
from jaxsparse._core.options import OptionError
from jaxsparse._core.reductions import any_of
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.trees import Arrays
from jaxsparse._masks import scores
from jaxsparse._masks.algorithm import Chooser
from jaxsparse._masks.choose import Request, choose
from jaxsparse._masks.layers import Clock, Inputs
from jaxsparse._masks.plan import Plan, Plans
from jaxsparse._masks.rule import Rule
from jaxsparse._numerics import mask_bits

_RANKED = {"random": scores.random, "topk": scores.magnitude}


def first_bits(plans: Plans, seeds: Sequence[jax.Array], inputs: Inputs) -> Arrays:
    """The mask bits of each masked parameter, given the seed of each rule."""
    with jax.ensure_compile_time_eval():
        zero = jnp.int32(0)
        clocks = {
            i: Clock(zero, seeds[i], plan.rule.level(zero, zero)) for i, plan in plans.items()
        }
    requests = []
    for i, plan in plans.items():
        if chooser := _chooser(plan.rule):
            requests.append(Request(plan, chooser, clocks[i]))
    bits = choose(requests, inputs)
    for i, plan in plans.items():
        masks = _unranked(plan, clocks[i].level, inputs.weights, bits)
        bits |= {name: mask_bits.encode(mask, mask) for name, mask in masks.items()}
    return bits


def _chooser(rule: Rule) -> Chooser | None:
    """What scores the weights, if the first masks need a ranking."""
    if rule.start == "from_zeros":
        return scores.random if rule.pattern.n_of_m else None
    if isinstance(rule.start, dict) or not rule.starts_sparse():
        return None
    return rule.start if callable(rule.start) else _RANKED.get(rule.start)


def _unranked(plan: Plan, level: Scalar, weights: Arrays, ranked: Arrays) -> Arrays:
    """The masks of a rule that does not take the `ranked` bits as they are."""
    start = plan.rule.start
    if isinstance(start, dict):
        return {name: start[name] != 0 for name in plan.names}
    if start == "from_zeros":
        return _from_zeros(plan, weights, ranked)
    if not plan.rule.starts_sparse():
        return {name: jnp.ones(grid.shape, bool) for name, grid in plan.grids.items()}
    if start == "checkerboard":
        return {
            name: untransposed(_checkerboard(layout, level), weights[name].shape, layout.order)
            for name, layout in plan.layouts.items()
        }
    return {}


def _from_zeros(plan: Plan, weights: Arrays, ranked: Arrays) -> Arrays:
    """The non-zero weights. A layer of nothing but zeros was initialised so, and must train."""
    masks = {}
    for name, layout in plan.layouts.items():
        nonzero = weights[name] != 0
        layer_axes = layout.axes("iowe")[: nonzero.ndim]
        untrained = mask_bits.kept(ranked[name]) if name in ranked else True
        is_trained = jnp.expand_dims(any_of(nonzero, layer_axes), layer_axes)
        masks[name] = jnp.where(is_trained, nonzero, untrained)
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
