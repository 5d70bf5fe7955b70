"""What an algorithm is shown of each parameter: its `Layer`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.trees import Arrays
from jaxsparse._masks.algorithm import Chooser, Layer
from jaxsparse._masks.plan import Plan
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

    @property
    def is_first(self) -> bool:
        """Whether these are the masks of `init`."""
        return self.last_level is None


class Inputs(NamedTuple):
    """The arrays that masks are chosen from, each by the name of its parameter."""

    weights: Arrays
    grads: Arrays
    bits: Mapping[str, jax.Array] = {}  # the masks so far
    hidden: Mapping[str, Any] = {}  # under straight-through, what to add to the weights
    tracked: Mapping[str, jax.Array] = {}


class Entries(NamedTuple):
    """One parameter's share of the `Inputs`."""

    weights: jax.Array
    grads: jax.Array | None = None
    bits: jax.Array | None = None  # None at `init`
    hidden: jax.Array | None = None
    state: jax.Array | None = None


class Job(NamedTuple):
    """All that one parameter's next mask depends on."""

    entries: Any  # `Entries`, or for `map_alike` a function that makes them
    clock: Clock
    name: Any  # as a word
    target: Any  # how many units each ranked group keeps
    size: Any = None  # of a padded vector: how many of its entries are real


def jobs_of(plan: Plan, clock: Clock, inputs: Inputs) -> dict[str, Job]:
    """The job of each of a rule's parameters."""
    states = plan.rule.algorithm.scores or inputs.tracked
    jobs = {}
    for name, target in plan.counts(clock.level).items():
        others = [each.get(name) for each in (inputs.grads, inputs.bits, inputs.hidden, states)]
        jobs[name] = Job(Entries(inputs.weights[name], *others), clock, name_word(name), target)
    return jobs


def layer_of(grid: Grid, job: Job) -> Layer:
    """What the algorithm sees. The compiler drops the fields that it does not read."""
    (weights, grads, bits, hidden, state), clock = job.entries, job.clock
    mask = jnp.ones(grid.shape, bool) if bits is None else mask_bits.kept(bits)
    weights = jnp.where(mask, weights, 0) if hidden is None else weights + hidden
    count = jnp.broadcast_to(job.target, grid.groups).sum() * grid.unit_size
    key = key_for(clock.seed, job.name, clock.step)
    units = tuple(1 if axis in grid.pooled else n for axis, n in enumerate(grid.split))
    chance = grid.spread(noise(key, units))
    return Layer(weights, grads, mask, count, clock.level, clock.step, key, chance, state)


def track(plan: Plan, function: Chooser, clock: Clock, inputs: Inputs) -> Arrays:
    """The next `Layer.state` of each parameter."""
    states = {}
    with counting_to(plan.largest_count):
        for name, job in jobs_of(plan, clock, inputs).items():
            state, shape = function(layer_of(plan.grids[name], job)), plan.grids[name].shape
            if getattr(state, "shape", None) != shape:
                raise OptionError(
                    "track",
                    f"returned {getattr(state, 'shape', type(state).__name__)} for {name!r}. "
                    f"Return one array of its shape, {shape}.",
                )
            states[name] = state.astype(jnp.float32)
    return states
