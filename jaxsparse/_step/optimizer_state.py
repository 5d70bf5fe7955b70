"""Holding the optimizer's own state to the masks, and checking its place in the chain."""

import functools

import jax
import jax.numpy as jnp

from jaxsparse._core.sharding import anywhere
from jaxsparse._core.trees import Arrays, arrays, listing, put
from jaxsparse._stages.opt_state import (
    NOT_MOMENTS,
    WEIGHT_COPIES,
    Survey,
    claimed,
    sparsity_of,
)
from jaxsparse._stages.states import (
    CompactState,
    SparsityState,
    read_settings,
)
from jaxsparse._step.weights import Hold


def may_be_stale(states: list[SparsityState]) -> jax.Array:
    """Whether a pruned position may hold something: masks are new, or have just changed."""
    flags = (jnp.logical_or(state.updated, jnp.less_equal(state.step, 1)) for state in states)
    return anywhere(functools.reduce(jnp.logical_or, flags))


def clear_moments(survey: Survey, holds: dict[str, Hold], weights: Arrays) -> None:
    """Zeroes the moments of pruned and of newly grown weights."""
    states = [state for _, state in survey.states() if isinstance(state, SparsityState)]
    names = {name for state in states for name in claimed(state) if holds[name].pruned is None}
    moments = {
        i: {name: leaf for name, leaf in survey.copies(i, weights).items() if name in names}
        for i in survey.mirrors
        if survey.field(i) not in NOT_MOMENTS + WEIGHT_COPIES
    }
    if not any(moments.values()):
        return

    def clear(moments: dict[int, Arrays]) -> dict[int, Arrays]:
        # Reading the new weights orders this after their update, or XLA would copy the moments.
        live = {name: holds[name].keep() | (jnp.abs(weights[name]) > 0) for name in names}
        return {
            i: {n: jnp.where(live[n], m, 0) for n, m in own.items()} for i, own in moments.items()
        }

    for i, cleared in jax.lax.cond(may_be_stale(states), clear, lambda m: m, moments).items():
        survey.nodes[i] = put(survey.nodes[i], cleared)


def hold_weight_copies(survey: Survey, holds: dict[str, Hold], weights: Arrays) -> None:
    for i in survey.mirrors:
        if survey.field(i) not in WEIGHT_COPIES:
            continue
        copies = {n: copy for n, copy in survey.copies(i, weights).items() if n in holds}
        for name, copy in copies.items():
            hold = holds[name]
            if hold.pruned is not None:
                raise ValueError(
                    f"ste hides pruned weights of {name!r} from the optimizer, but a schedule-free "
                    "optimizer must see them. Choose another optimizer or algorithm."
                )
            if hold.trainable is not None:
                copy = jnp.where(hold.trainable, copy, weights[name].astype(copy.dtype))
            copies[name] = copy if hold.codes is None else jnp.where(hold.keep(), copy, 0)
        survey.nodes[i] = put(survey.nodes[i], copies)


def check_chain(survey: Survey, weights: Arrays) -> None:
    """Refuses a chain in which masks could not do their job."""
    for place, state in survey.states():
        if not isinstance(state, SparsityState | CompactState):
            continue
        rules, masked = read_settings(sparsity_of(state).settings)["rules"], claimed(state)
        changing = any(rule["algorithm"] not in ("static", "dense") for rule in rules)
        if changing and survey.is_flattened(weights):
            raise ValueError(
                "The optimizer keeps one flat vector of moments, in which those of pruned weights "
                "cannot be found. Remove optax.flatten."
            )
        for i in survey.mirrors:
            names = [n for n, leaf in arrays(survey.nodes[i]).items() if n in masked and leaf.ndim]
            if not names:
                continue
            if survey.chained(i, place) and any(rule.get("ranks_gradients") for rule in rules):
                raise ValueError(
                    f"sparsify comes after an optimizer, so it would rank the updates of "
                    f"{listing(names)} in place of their gradients. Put it first: "
                    "optax.chain(sparsify(...), optimizer)."
                )
            if survey.chained(place, i) and survey.field(i) == "acc_grads" and changing:
                raise ValueError(
                    "sparsify is outside MultiSteps, so it would count and rank micro-batches. "
                    "Put it inside: optax.MultiSteps(optax.chain(sparsify(...), optimizer), k)."
                )
