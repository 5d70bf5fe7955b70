"""What an algorithm's function reads and returns, as tracing it shows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._core.dataflow import depends_on
from jaxsparse._core.trees import Arrays
from jaxsparse._masks import scores
from jaxsparse._masks.layers import Clock, Entries, Job, layer_of
from jaxsparse._masks.plan import Plan
from jaxsparse._masks.ranking import is_mask, is_pair
from jaxsparse._numerics.counts import counting_to
from jaxsparse._numerics.hashing import name_word


class Traits(NamedTuple):
    """They are all False for a mask that never changes."""

    ranks_gradients: bool = False  # on update steps
    tracks_gradients: bool = False  # on every step
    drops_and_grows: bool = False  # it returns a pair of scores
    builds_masks: bool = False  # it returns masks, so the number of kept weights is its own affair


def traits_of(plan: Plan, weights: Arrays) -> Traits:
    """Traces the rule's functions once for each shape that they might tell apart."""
    if not plan.rule.changes_masks:
        return Traits()
    examples = {(grid, weights[name].dtype): name for name, grid in plan.grids.items()}
    names, algorithm = list(examples.values()), plan.rule.algorithm
    if algorithm.update_mask in scores.ENTRYWISE and algorithm.track is None:
        names = names[:1]
    with counting_to(plan.largest_count):
        each = [_trace(plan, name, weights[name]) for name in names]
    return Traits(*map(any, zip(*each)))


def _trace(plan: Plan, name: str, weight: Any) -> Traits:
    rule, algorithm = plan.rule, plan.rule.algorithm
    has_state = algorithm.track is not None or algorithm.scores is not None

    def call(function: Any, grads: jax.Array, weights: jax.Array, step: jax.Array) -> Any:
        clock = Clock(step, jnp.uint32(0), rule.level(step, step))
        state = weights.astype(jnp.float32) if has_state else None
        entries = Entries(weights, grads, state=state)
        job = Job(entries, clock, name_word(name), plan.grids[name].size)
        return function(layer_of(plan.grids[name], job))

    def trace(function: Any) -> tuple[bool, Any]:
        like = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
        traced = jax.make_jaxpr(functools.partial(call, function), return_shape=True)
        program, result = traced(like, like, jnp.int32(0))
        return depends_on(program.jaxpr, program.jaxpr.invars[:1]), result

    ranks_gradients, choice = trace(algorithm.update_mask)
    tracks_gradients = algorithm.track is not None and trace(algorithm.track)[0]
    return Traits(ranks_gradients, tracks_gradients, is_pair(choice), is_mask(choice))
