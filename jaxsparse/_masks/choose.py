"""The next mask of each of a rule's parameters: show the algorithm a `Layer`, and rank."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.shape_loops import map_alike
from jaxsparse._core.sharding import mesh_of
from jaxsparse._core.trees import Arrays
from jaxsparse._masks.algorithm import Chooser, Layer
from jaxsparse._masks.buckets import bucket_lengths, padded, vector_grid
from jaxsparse._masks.plan import Plan
from jaxsparse._masks.ranking import Ranking, Scored, checked
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.counts import counting_to
from jaxsparse._numerics.hashing import key_for, name_word, noise
from jaxsparse._numerics.patterns import Grid


class Clock(NamedTuple):
    """One rule's scalars at one step."""

    step: jax.Array
    seed: jax.Array
    level: Scalar
    last_level: Scalar | None = None  # that of the last mask update; None at `init`
    drop: Scalar | None = None
    due: Any = True
    follows_update: Any = False


class Inputs(NamedTuple):
    """The arrays that masks are chosen from, each by the name of its parameter."""

    weights: Arrays
    grads: Arrays
    bits: Mapping[str, jax.Array] = {}  # the masks so far
    hidden: Mapping[str, Any] = {}  # under straight-through, what to add to the weights
    tracked: Mapping[str, jax.Array] = {}


class Job(NamedTuple):
    """One parameter's share of the `Inputs`."""

    weights: jax.Array
    hidden: Any
    grads: jax.Array | None
    bits: Any  # None at `init`
    state: jax.Array | None
    name: Any
    target: Any


def choose(plan: Plan, chooser: Chooser, clock: Clock, inputs: Inputs) -> Arrays:
    """The mask bits that follow from what `chooser` returns for each layer."""

    def score(grid: Grid, job: Job) -> Scored:
        layer = layer_of(grid, job, clock)
        newborn = ~layer.mask
        if job.bits is not None:
            newborn = mask_bits.newborn(job.bits, clock.follows_update)
        return Scored(checked(chooser(layer), grid), layer.mask, newborn, job.target)

    def rank(grids: list[Grid], layers: list[Scored]) -> list[jax.Array]:
        masks = Ranking(plan, grids, layers, clock.level, clock.last_level).masks(clock.drop)
        if not inputs.bits:
            return [mask_bits.encode(mask, mask) for mask in masks]
        # Under `vmap` this runs as soon as one member of the batch is due.
        return [
            mask_bits.encode(layer.active, jnp.where(clock.due, mask, layer.active))
            for layer, mask in zip(layers, masks)
        ]

    with counting_to(plan.largest_count):
        jobs, grids = _jobs(plan, clock, inputs), plan.grids
        if plan.rule.distribution == "global":
            layers = [score(grids[name], job) for name, job in jobs.items()]
            return dict(zip(jobs, rank(list(grids.values()), layers)))
        # Flattening a sharded weight would gather it.
        lengths = bucket_lengths(grids) if mesh_of(inputs.weights) is None else {}
        shaped = {name: (grids[name], job) for name, job in jobs.items() if name not in lengths}
        bits = map_alike(lambda grid, job: rank([grid], [score(grid, job)])[0], shaped)
        flat = {
            name: (vector_grid(length), padded(score(grids[name], jobs[name]), length))
            for name, length in lengths.items()
        }
        for name, own in map_alike(lambda grid, layer: rank([grid], [layer])[0], flat).items():
            bits[name] = own[: grids[name].size].reshape(grids[name].shape)
        return bits


def track(plan: Plan, function: Chooser, clock: Clock, inputs: Inputs) -> Arrays:
    """The next `Layer.state` of each parameter."""
    states = {}
    with counting_to(plan.largest_count):
        for name, job in _jobs(plan, clock, inputs).items():
            state = function(layer_of(plan.grids[name], job, clock))
            if getattr(state, "shape", None) != job.weights.shape:
                raise OptionError(
                    "track",
                    f"returned {getattr(state, 'shape', type(state).__name__)} for {name!r}. "
                    f"Return one array of its shape, {job.weights.shape}.",
                )
            states[name] = state.astype(jnp.float32)
    return states


def _jobs(plan: Plan, clock: Clock, inputs: Inputs) -> dict[str, Job]:
    states = plan.rule.algorithm.scores or inputs.tracked
    return {
        name: Job(
            inputs.weights[name],
            inputs.hidden.get(name),
            inputs.grads.get(name),
            inputs.bits.get(name),
            states.get(name),
            name_word(name),
            target,
        )
        for name, target in plan.counts(clock.level).items()
    }


def layer_of(grid: Grid, job: Job, clock: Clock) -> Layer:
    """What the algorithm sees. The compiler drops the fields that it does not read."""
    mask = jnp.ones(grid.shape, bool) if job.bits is None else mask_bits.kept(job.bits)
    weights = jnp.where(mask, job.weights, 0) if job.hidden is None else job.weights + job.hidden
    count = jnp.broadcast_to(job.target, grid.groups).sum() * grid.unit_size
    key = key_for(clock.seed, job.name, clock.step)
    units = tuple(1 if axis in grid.pooled else n for axis, n in enumerate(grid.split))
    chance = grid.spread(noise(key, units))
    return Layer(weights, job.grads, mask, count, clock.level, clock.step, key, chance, job.state)
