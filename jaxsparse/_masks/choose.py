"""The next masks: score each parameter and rank, with one program for all that are alike."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.shape_loops import map_alike
from jaxsparse._core.sharding import mesh_of
from jaxsparse._core.trees import Arrays
from jaxsparse._core.xla import anywhere, opaque
from jaxsparse._masks import scores
from jaxsparse._masks.algorithm import Chooser
from jaxsparse._masks.buckets import bucket_lengths, padded, vector_grid
from jaxsparse._masks.layers import Clock, Inputs, Job, jobs_of, layer_of
from jaxsparse._masks.plan import Plan, Terms
from jaxsparse._masks.ranking import Ranking, Scored, checked
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.counts import counting_to
from jaxsparse._numerics.patterns import Grid


class Request(NamedTuple):
    """A rule that wants masks from what `chooser` returns for each layer."""

    plan: Plan
    chooser: Chooser
    clock: Clock


class _Program(NamedTuple):
    """What parameters must have in common, besides their types, to share compiled code."""

    terms: Terms
    grid: Grid
    chooser: Any  # None if the job's entries are `Scored` already
    dtypes: Any = None  # of entries that are yet to be padded


def choose(requests: Sequence[Request], inputs: Inputs) -> Arrays:
    """The mask bits of the rules' parameters. A rule that is not due keeps its masks."""
    may_idle = bool(inputs.bits) and len(requests) > 1  # or the caller has seen that it is due
    bits: Arrays = {}
    jobs: dict[str, tuple[_Program, Job]] = {}
    with counting_to(max((request.plan.largest_count for request in requests), default=0)):
        for plan, chooser, clock in requests:
            own = jobs_of(plan, clock, inputs)
            if plan.rule.distribution == "global":
                bits |= dict(zip(own, _bits(_together(plan, chooser, clock, own), may_idle)))
                continue
            if chooser not in scores.ENTRYWISE:
                # It may be unhashable, or need its level as a Python number. So no rule shares it.
                chooser = functools.partial(chooser)
            for name, job in own.items():
                jobs[name] = _Program(plan.terms, plan.grids[name], chooser), job

        # Flattening a sharded weight would gather it.
        grids = {name: program.grid for name, (program, _) in jobs.items()}
        lengths = bucket_lengths(grids) if mesh_of(inputs.weights) is None else {}
        jobs |= {name: _as_vector(*jobs[name], length) for name, length in lengths.items()}
        bits |= map_alike(functools.partial(_run, may_idle), jobs)
    for name in lengths:
        bits[name] = bits[name][: grids[name].size].reshape(grids[name].shape)
    return bits


def _together(plan: Plan, chooser: Chooser, clock: Clock, jobs: dict[str, Job]) -> Ranking:
    words, grids = opaque([job.name for job in jobs.values()]), plan.grids.values()
    layers = [
        _score(chooser, grid, job._replace(name=word))
        for grid, job, word in zip(grids, jobs.values(), words)
    ]
    return Ranking(plan.terms, grids, layers, clock, plan.wider_sides)


def _as_vector(program: _Program, job: Job, length: int) -> tuple[_Program, Job]:
    """The same job on padded vectors. A function that may look at the shape is called first."""
    terms, grid, chooser, _ = program
    is_entrywise = chooser in scores.ENTRYWISE

    def entries() -> Any:
        return job.entries if is_entrywise else _score(chooser, grid, job)._replace(target=None)

    dtypes = jax.tree.map(
        lambda x: x.dtype, job.entries if is_entrywise else jax.eval_shape(entries)
    )
    program = _Program(terms, vector_grid(length), chooser if is_entrywise else None, dtypes)
    return program, job._replace(
        entries=lambda: padded(entries(), length), size=np.int32(grid.size)
    )


def _run(may_idle: bool, program: _Program, job: Job) -> jax.Array:
    if program.chooser is None:
        layer = job.entries._replace(target=job.target, size=job.size)
    else:
        layer = _score(program.chooser, program.grid, job)
    return _bits(Ranking(program.terms, [program.grid], [layer], job.clock), may_idle)[0]


def _score(chooser: Chooser, grid: Grid, job: Job) -> Scored:
    layer, bits = layer_of(grid, job), job.entries.bits
    newborn = ~layer.mask if bits is None else mask_bits.newborn(bits, job.clock.follows_update)
    return Scored(checked(chooser(layer), grid), layer.mask, newborn, job.target, job.size)


def _bits(ranking: Ranking, may_idle: bool) -> list[jax.Array]:
    clock, before = ranking.clock, [layer.active for layer in ranking.layers]
    if clock.last_level is None:
        return [mask_bits.encode(mask, mask) for mask in ranking.masks()]
    if may_idle:
        masks = jax.lax.cond(anywhere(clock.due), ranking.masks, lambda: before)
    else:
        masks = ranking.masks()
    # Under `vmap` this runs as soon as one member of the batch is due.
    return [
        mask_bits.encode(old, jnp.where(clock.due, new, old)) for old, new in zip(before, masks)
    ]
