"""The next masks: score each parameter and rank, with one program for all that are alike."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._core.shape_loops import map_alike
from jaxsparse._core.sharding import mesh_of
from jaxsparse._core.trees import Arrays, PyTree
from jaxsparse._core.xla import anywhere, opaque
from jaxsparse._masks import scores
from jaxsparse._masks.algorithm import Chooser
from jaxsparse._masks.buckets import bucket_lengths, in_bucket
from jaxsparse._masks.layers import Clock, Inputs, Job, jobs_of, layer_of
from jaxsparse._masks.plan import Plan
from jaxsparse._masks.ranking import Ranking, Scored, checked
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.counts import counting_to
from jaxsparse._numerics.patterns import Grid


class Request(NamedTuple):
    """A rule that wants masks from what `chooser` returns for each layer."""

    plan: Plan
    chooser: Chooser
    clock: Clock


def choose(requests: Sequence[Request], inputs: Inputs) -> Arrays:
    """The mask bits of the rules' parameters. At least one rule is due, and the others idle."""
    alike = collections.defaultdict(list)
    for i, request in enumerate(requests):
        plan, chooser, _ = request
        can_share = chooser in scores.ENTRYWISE and plan.rule.distribution != "global"
        alike[(chooser, plan.terms) if can_share else i].append(request)

    bits: Arrays = {}
    for rules in alike.values():
        rank = _together if rules[0].plan.rule.distribution == "global" else _one_by_one
        before = {name: inputs.bits.get(name) for rule in rules for name in rule.plan.names}
        due = jnp.array([rule.clock.due for rule in rules]).any() if len(alike) > 1 else None
        with counting_to(max(rule.plan.largest_count for rule in rules)):
            bits |= _if_due(due, functools.partial(rank, rules, inputs), before)
    return bits


def _if_due(due: Any, rank: Callable[[], PyTree], bits: PyTree) -> PyTree:
    """`rank()`, or else `bits` with no change on record. Without `due` or `bits`, it ranks."""
    if due is None or not jax.tree.leaves(bits):
        return rank()
    return jax.lax.cond(anywhere(due), rank, lambda: jax.tree.map(mask_bits.unchanged, bits))


def _together(rules: Sequence[Request], inputs: Inputs) -> Arrays:
    """One ranking over all the parameters of one rule."""
    ((plan, chooser, clock),) = rules
    jobs, grids = jobs_of(plan, clock, inputs), plan.grids.values()
    words = opaque([job.name for job in jobs.values()])
    named = [job._replace(name=word) for job, word in zip(jobs.values(), words)]
    layers = [_score(chooser, grid, job) for grid, job in zip(grids, named)]
    return dict(zip(jobs, _bits(Ranking(plan.terms, grids, layers, clock, plan.wider_sides))))


def _one_by_one(rules: Sequence[Request], inputs: Inputs) -> Arrays:
    """A ranking for each parameter of some rules that have the same function and terms."""
    terms, chooser = rules[0].plan.terms, rules[0].chooser
    grids: dict[str, Grid] = {}
    jobs: dict[str, Job] = {}
    for plan, _, clock in rules:
        grids |= plan.grids
        jobs |= jobs_of(plan, clock, inputs)

    def run(chooser: Chooser, grid: Grid, job: Job) -> jax.Array:
        def rank() -> jax.Array:
            return _bits(Ranking(terms, [grid], [_score(chooser, grid, job)], job.clock))[0]

        return _if_due(job.clock.due if len(rules) > 1 else None, rank, job.entries.bits)

    # Flattening a sharded weight would gather it.
    lengths = bucket_lengths(grids) if mesh_of(inputs.weights) is None else {}
    shaped = {name: (grids[name], job) for name, job in jobs.items() if name not in lengths}
    flat = {n: in_bucket(chooser, grids[n], jobs[n], length) for n, length in lengths.items()}
    bits = map_alike(functools.partial(run, chooser), shaped)
    vectors = map_alike(lambda bucket, job: run(bucket.chooser, bucket.grid, job), flat)
    return bits | {n: own[: grids[n].size].reshape(grids[n].shape) for n, own in vectors.items()}


def _score(chooser: Chooser, grid: Grid, job: Job) -> Scored:
    layer, bits = layer_of(grid, job), job.entries.bits
    newborn = ~layer.mask if bits is None else mask_bits.newborn(bits, job.clock.follows_update)
    return Scored(checked(chooser(layer), grid), layer.mask, newborn, job.target, job.size)


def _bits(ranking: Ranking) -> list[jax.Array]:
    masks, clock = ranking.masks(), ranking.clock
    if clock.is_first:
        return [mask_bits.encode(mask, mask) for mask in masks]
    # Under `vmap` this runs as soon as one member of the batch is due.
    pairs = zip([layer.active for layer in ranking.layers], masks)
    return [mask_bits.encode(old, jnp.where(clock.due, new, old)) for old, new in pairs]
