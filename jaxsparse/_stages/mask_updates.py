"""Counting a step, and changing the masks on an update step. `sparsify` and `compact` share it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core.trees import Arrays, arrays, put
from jaxsparse._core.xla import anywhere
from jaxsparse._masks.choose import Request, choose
from jaxsparse._masks.layers import Clock, Inputs, track
from jaxsparse._masks.plan import Plans

Carry = TypeVar("Carry")


def step_masks(
    plans: Plans,
    state: Any,
    inputs: Inputs,
    ok: jax.Array | None,
    carry: Carry,
    read: Callable[[Carry], Arrays],
    write: Callable[[Carry, Arrays], Carry],
) -> tuple[Any, Carry]:
    """The next sparsity state, and the `carry` in which the caller keeps its masks.

    `read(carry)` gives the mask bits. On an update step, `write(carry, bits)` stores the new ones.
    """
    clocks, state = _tick(plans, state)
    if state.tracked is not None:
        inputs = inputs._replace(bits=read(carry), tracked=arrays(state.tracked))
        tracked = dict(inputs.tracked)
        for i, clock in clocks.items():
            if function := plans[i].rule.algorithm.track:
                tracked |= track(plans[i], function, clock, inputs)
        inputs = inputs._replace(tracked=tracked)
        state = state._replace(tracked=put(state.tracked, tracked))
    if not clocks:
        return state, carry

    def update(carry: Carry) -> Carry:
        return write(carry, _next_bits(plans, clocks, inputs._replace(bits=read(carry))))

    # Waiting for the check, which reads the old masks, lets XLA change them in place.
    due = state.updated if ok is None else state.updated & ok
    return state, jax.lax.cond(anywhere(due), update, lambda same: same, carry)


def _tick(plans: Plans, state: Any) -> tuple[dict[int, Clock], Any]:
    """Counts one step. Returns the clock of each rule that may change its masks."""
    step, clocks = optax.safe_increment(state.step), {}
    rounds, targets, updated = state.rounds, state.targets, jnp.zeros_like(state.updated)
    for i, plan in plans.items():
        rule = plan.rule
        if not rule.changes_masks:
            continue
        due = rule.updates.due(step)
        level = rule.level(step, rounds[i] + rule.starts_sparse())
        drop = None if rule.drop_fraction is None else rule.drop_fraction.at(step, rounds[i])
        clocks[i] = Clock(step, state.seeds[i], level, targets[i], drop, due, state.updated)
        mine = due & (jnp.arange(len(rounds)) == i)
        rounds, targets, updated = rounds + mine, jnp.where(mine, level, targets), updated | due
    return clocks, state._replace(step=step, updated=updated, rounds=rounds, targets=targets)


def _next_bits(plans: Plans, clocks: dict[int, Clock], inputs: Inputs) -> Arrays:
    """The bits after a step on which at least one rule is due."""
    choosers: dict[int, Any] = {i: plans[i].rule.algorithm.update_mask for i in clocks}
    requests = [Request(plans[i], choosers[i], clock) for i, clock in clocks.items()]
    return {**inputs.bits, **choose(requests, inputs)}
