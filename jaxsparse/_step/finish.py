"""The second half of a step: holding the weights, and the optimizer's moments, to the states."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.sharding import mesh_of, with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree, arrays, put
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.packing import PackedUpdate, add_at, unpack
from jaxsparse._stages.opt_state import Survey, claimed, dense_codes, states_in
from jaxsparse._stages.states import (
    CompactState,
    SelectiveGradState,
    SparsityState,
)
from jaxsparse._step.moments import check_chain, clear_moments, hold_weight_copies, may_be_stale
from jaxsparse._step.weights import Hold, apply_hold, carry_residuals, holds_of


def _apply_packed(state: CompactState, weights: Arrays, updates: dict[str, Any]) -> Arrays:
    """Touches only the kept weights, except on the first step and on update steps."""
    indices = arrays(state.indices)
    moved = {n: add_at(weights[n], indices[n], update.values) for n, update in updates.items()}

    def prune(moved: Arrays) -> Arrays:
        codes, updated = dense_codes(state), state.sparsity.updated
        return {
            n: jnp.where(mask_bits.kept_throughout(codes[n], updated), w, 0)
            for n, w in moved.items()
        }

    return jax.lax.cond(may_be_stale([state.sparsity]), prune, lambda moved: moved, moved)


def _settled(state: Any, holds: dict[str, Hold]) -> Any:
    if isinstance(state, CompactState):
        return state
    state = put(state, {"settled": jnp.bool(True), "checksum": jnp.uint32(0)})  # keeps NNX's boxes
    if isinstance(state, SelectiveGradState):
        return state
    field = "pruned" if isinstance(state, SparsityState) else "rounded_off"
    residuals = {name: getattr(holds[name], field) for name in arrays(state.residual)}
    return state._replace(residual=put(state.residual, residuals))


def _settle(
    weights: Arrays, updates: dict[str, Any], opt_state: PyTree, fold: bool
) -> tuple[Arrays, PyTree]:
    survey, states = Survey(opt_state, weights), states_in(opt_state)
    check_chain(survey, weights)
    holds, results, moved = holds_of(states, weights), {}, dict(weights)

    for state in (state for state in states if isinstance(state, CompactState)):
        indices = arrays(state.indices)
        packed = {n: updates[n] for n in indices if isinstance(updates.get(n), PackedUpdate)}
        in_place = not fold and mesh_of(weights) is None  # a flat scatter would reshard a weight
        alone = [
            n for n in packed if in_place and holds[n].trainable is None and not holds[n].codec
        ]
        results.update(_apply_packed(state, weights, {name: packed.pop(name) for name in alone}))
        updates = updates | {n: unpack(weights[n].shape, indices[n], *u) for n, u in packed.items()}
    totals, one = {}, jax.lax.optimization_barrier(jnp.float32(1))
    for name in sorted(holds.keys() - results.keys()):
        before = weights[name]
        weight, update, totals[name] = apply_hold(before, updates.get(name), holds[name], one)
        results[name] = update if fold else weight
        # The very sum that the caller will compute, so that the compiler merges the two.
        moved[name] = (before + update).astype(weight.dtype) if fold else weight

    carry_residuals(holds, totals, moved)
    clear_moments(survey, holds, moved)
    hold_weight_copies(survey, holds, moved)
    for i, state in survey.states():
        survey.nodes[i] = _settled(state, holds)
    return results, survey.rebuild()


@functools.partial(jax.jit, static_argnames="fold")
def settle(
    weights: Arrays, updates: dict[str, Any], opt_state: PyTree, fold: bool
) -> tuple[Arrays, PyTree]:
    """The new value of each held weight, or with `fold` its update, and the new state."""
    states = states_in(opt_state)
    held = {name: weights.get(name, 0) for state in states for name in claimed(state)}
    function = functools.partial(_settle, fold=fold)
    return with_automatic_axes(function, weights, updates, opt_state, like=(held, opt_state))
