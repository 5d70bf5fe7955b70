"""The first mask of each of a rule's parameters, and the next one."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.layouts import Layout
from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.shape_loops import map_alike
from jaxsparse._core.sharding import sharded_as
from jaxsparse._core.trees import Arrays
from jaxsparse._masks import scores as _scores
from jaxsparse._masks.distributions import Plan
from jaxsparse._masks.ranking import Ranking
from jaxsparse._masks.rule import Chooser, Layer
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.counts import counting_to
from jaxsparse._numerics.hashing import key_for, name_word, noise
from jaxsparse._numerics.patterns import Grid


class Clock(NamedTuple):
    """One rule's scalars at one step."""

    step: jax.Array
    seed: jax.Array
    level: Scalar
    drop: Scalar | None = None
    due: Any = True
    follows_update: Any = False


class _Job(NamedTuple):
    """One parameter's arrays."""

    weights: jax.Array
    residual: jax.Array | None
    grads: jax.Array | None
    codes: jax.Array | None
    name: Any
    target: Any


def first_codes(plan: Plan, seed: jax.Array, weights: Arrays, grads: Arrays) -> Arrays:
    """The codes at step 0."""
    rule, start = plan.rule, plan.rule.start
    if isinstance(start, dict):
        masks = {name: start[name] != 0 for name in plan.names}
    elif start == "from_zeros":
        masks = {name: weights[name] != 0 for name in plan.names}
    elif not rule.starts_sparse():
        masks = {name: jnp.ones(weights[name].shape, bool) for name in plan.names}
    else:
        with jax.ensure_compile_time_eval():
            clock = Clock(jnp.int32(0), seed, rule.level(jnp.int32(0), jnp.int32(0)))
        if start != "checkerboard":
            chooser = {"random": _scores.random, "topk": _scores.magnitude}.get(start, start)  # type: ignore[arg-type]
            return _choose(plan, chooser, clock, weights, {}, grads, {})  # type: ignore[arg-type]
        masks = {
            name: _checkerboard(layout, clock.level).reshape(weights[name].shape)
            for name, layout in plan.layouts.items()
        }
    return {name: sharded_as(weights[name], mask_bits.encode(m, m)) for name, m in masks.items()}


def next_codes(
    plan: Plan, clock: Clock, weights: Arrays, residuals: Arrays, grads: Arrays, codes: Arrays
) -> Arrays:
    """The codes after an update step."""
    assert plan.rule.update_mask is not None
    return _choose(plan, plan.rule.update_mask, clock, weights, residuals, grads, codes)


def _choose(
    plan: Plan,
    chooser: Chooser,
    clock: Clock,
    weights: Arrays,
    residuals: Arrays,
    grads: Arrays,
    codes: Arrays,
) -> Arrays:
    def rank(grids: list[Grid], jobs: list[_Job]) -> list[jax.Array]:
        layers = [_layer(grid, job, clock) for grid, job in zip(grids, jobs)]
        newborn = [
            ~layer.mask if job.codes is None else mask_bits.newborn(job.codes, clock.follows_update)
            for layer, job in zip(layers, jobs)
        ]
        ranking = Ranking(plan.rule, grids, jobs[0].target)
        masks = ranking.masks([chooser(layer) for layer in layers], layers, newborn, clock.drop)
        if not codes:
            return [sharded_as(job.weights, mask_bits.encode(m, m)) for job, m in zip(jobs, masks)]
        # Under `vmap` this runs as soon as one member of the batch is due.
        return [
            mask_bits.encode(layer.mask, jnp.where(clock.due, mask, layer.mask))
            for layer, mask in zip(layers, masks)
        ]

    with counting_to(plan.largest_count):
        jobs = {
            n: _Job(weights[n], residuals.get(n), grads.get(n), codes.get(n), name_word(n), target)
            for n, target in plan.counts(clock.level).items()
        }
        if plan.rule.distribution == "global":
            return dict(zip(jobs, rank(list(plan.grids.values()), list(jobs.values()))))
        return map_alike(
            lambda grid, job: rank([grid], [job])[0], {n: (plan.grids[n], jobs[n]) for n in jobs}
        )


def _layer(grid: Grid, job: _Job, clock: Clock) -> Layer:
    mask = jnp.ones(grid.shape, bool) if job.codes is None else mask_bits.kept(job.codes)
    weights = (
        jnp.where(mask, job.weights, 0) if job.residual is None else job.weights + job.residual
    )
    count = jnp.broadcast_to(job.target, grid.groups).sum() * grid.unit_size
    key = key_for(clock.seed, job.name, clock.step)
    units = tuple(1 if axis in grid.pooled else n for axis, n in enumerate(grid.split))
    chance = grid.spread(noise(key, units))
    return Layer(weights, job.grads, mask, count, clock.level, clock.step, key, chance)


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
