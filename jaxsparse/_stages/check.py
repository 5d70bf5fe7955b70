"""Right or loud: noticing that the weights are not what the second half of a step would give.

A state's `settled` is True while the weights can be trusted. The first half of a step clears it,
and `apply_updates` sets it again. If it is still clear at the next step, the weights are inspected,
and `checksum` is what the stage's `fixed` values must add up to, or 0 if that is not known. Where
nothing is fixed, the first half leaves 1, which shows that a mask update was never finished.

`enforce` cannot see what happens to its updates, so it leaves `settled` clear after a mask update
and on every seventh step, which it counts in `checksum`. In between it glances at a few weights.
It inspects all stages at once, and hands them `Enforced` to say so.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.alarm import require_none
from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.trees import Arrays, arrays
from jaxsparse._core.xla import anywhere
from jaxsparse._numerics.hashing import checksum
from jaxsparse._numerics.topk import order_keys
from jaxsparse._stages.interface import Enforced

_PERIOD = 7  # a prime, so that what comes every k steps does not slip between inspections for good
_FAILED = 2**31 - 1
_UNCLEARED = "the optimizer's state was not cleared after a mask update"
_NO_SECOND_HALF = (
    "{}. Call jaxsparse.apply_updates(params, updates, opt_state) in place of "
    "optax.apply_updates and keep both its results, or wrap the whole chain in "
    "jaxsparse.enforce(tx)."
)
_UNDONE = (
    "{}, so something changed the updates or the weights after jaxsparse.enforce. It goes "
    "outermost: move what follows it inside, as in enforce(optax.chain(sparsify(...), optimizer, "
    "the_rest)). After setting weights yourself, call jaxsparse.apply_masks."
)


@functools.partial(jax.jit, keep_unused=True)
def at_init(beside: Arrays) -> tuple[jax.Array, jax.Array]:
    """The first `settled` and `checksum`, on the devices of `beside`, for Orbax to restore to."""
    return with_automatic_axes(lambda _: (jnp.bool(True), jnp.uint32(0)), beside, like=(0, 0))


def first_half(state: Any, weights: Arrays) -> tuple[jax.Array | None, Any]:
    """Whether all is well, and the state, now waiting for its second half."""
    if not state.taken():
        return None, state
    if state.is_enforced:
        return state.checksum != _FAILED, state
    ok = _inspect([state], weights, _NO_SECOND_HALF, spare_cache=False)
    # The second half discards this checksum, and then the compiler never computes it.
    waiting = jnp.zeros_like(state.settled)
    _, fixed = state.fixed(weights)
    total = _checksum(fixed) if fixed else jnp.ones_like(state.checksum)
    return ok, state._replace(settled=waiting, checksum=total)


def second_half(state: Any) -> Any:
    """The state after `apply_updates` or `apply_masks`."""
    return state.replace(settled=jnp.bool(True), checksum=jnp.uint32(0))


@jax.jit
def before_enforce(states: Sequence[Any], weights: Arrays) -> jax.Array:
    """Whether all is well."""

    def inspect(states: Sequence[Any], weights: Arrays) -> jax.Array:
        return _inspect([_glanced(state, weights) for state in states], weights, _UNDONE, True)

    return with_automatic_axes(inspect, states, weights, like=0)


def _glanced(state: Any, weights: Arrays) -> Any:
    """The state, due for inspection if it looks wrong. A first step may start from any weights."""
    is_suspect = state.looks_wrong(weights) & state.settled & (state.checksum != 0)
    checksum = jnp.where(is_suspect, 0, state.checksum)
    return state.replace(settled=state.settled & ~is_suspect, checksum=checksum)


def handed_on(state: Any, weights: Arrays, ok: jax.Array) -> Any:
    """The state that `enforce` gives to a stage, with the steps since the last inspection."""
    age = jnp.where(state.settled, state.checksum, jnp.ones_like(state.checksum))
    visible = Enforced({name: weights[name] for name in state.hidden()})
    return state.replace(settled=visible, checksum=jnp.where(ok, age, _FAILED))


def after_enforce(state: Any, weights: Arrays) -> Any:
    """The state after a step, given the `weights` that its updates should lead to."""
    age = state.checksum
    due = age % _PERIOD == 0
    if state.sparsity is not None:
        due |= state.sparsity.updated
    total = jnp.uint32(0)
    # Where there is a residual, the sum is there to notice a lost one, and `enforce` loses none.
    if not arrays(state.residual) and state.fixed(weights)[1]:
        total = jax.lax.cond(
            anywhere(due), lambda: _checksum(state.fixed(weights)[1]), lambda: total
        )
    return state.replace(settled=~due, checksum=jnp.where(due, total, age + 1))


def poisoned(values: Arrays, ok: jax.Array | None) -> Arrays:
    """`values`, or NaN after a failed check, in case its error could not be raised."""
    if ok is None:
        return values
    return {name: jnp.where(ok, value, jnp.nan) for name, value in values.items()}


def _inspect(states: Sequence[Any], weights: Arrays, message: str, spare_cache: bool) -> jax.Array:
    def inspect() -> jax.Array:
        ok = jnp.bool(True)
        for state in states:
            found, (words, fixed) = state.faults(weights), state.fixed(weights)
            is_known = state.checksum != 0
            if fixed:
                found[words] = is_known & (_checksum(fixed) != state.checksum)
            elif state.sparsity is not None:
                found[_UNCLEARED] = is_known & state.sparsity.updated
            ok &= require_none(found, message, spare_cache, when=~state.settled)
        return ok

    unsettled = jnp.array([~state.settled for state in states]).any()
    return jax.lax.cond(anywhere(unsettled), inspect, lambda: jnp.bool(True))


def _checksum(fixed: Arrays) -> jax.Array:
    return checksum(map(order_keys, fixed.values()))
