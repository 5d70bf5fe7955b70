"""Keeping the optimizer's own state in step with the masks, and leaving all other state alone."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.trees import Arrays
from jaxsparse._core.xla import after
from jaxsparse._numerics import mask_bits
from jaxsparse._stages import optimizer_arrays as roles
from jaxsparse._stages.optimizer_arrays import OptimizerArrays
from jaxsparse._stages.sparsity_state import Mask, masks_are_new
from jaxsparse._step.new_weights import Constraints

_RESET = (roles.MOMENT, roles.UNKNOWN, roles.DIVISOR, roles.ORIGIN, roles.REFERENCE)


def reset_moments(
    state: OptimizerArrays, constraints: Constraints, weights: Arrays
) -> dict[int, jax.Array]:
    """New values, by place, in which pruned and newly grown weights have no past.

    State that comes ahead of the sparsifier in the chain sees dense gradients, and is left alone.
    """
    masks: dict[str, tuple[int, Any]] = {}
    for name, own in constraints.items():
        for place, each in own.items():
            if isinstance(each, Mask) and each.residual is None:
                masks[name] = place, each
    slots = {
        i: slot
        for i, slot in state.others()
        if slot.name in masks and slot.is_entrywise(weights) and slot.role in _RESET
        if not state.chained(i, masks[slot.name][0])
    }
    if not slots:
        return {}

    def reset(values: dict[int, jax.Array]) -> dict[int, jax.Array]:
        # The update of the weights reads the moments, so this has to wait for it.
        keep = {name: after(weights[name], mask.keep) for name, (_, mask) in masks.items()}
        results = {}
        for i, slot in slots.items():
            name = str(slot.name)
            results[i] = _reset(values[i], slot.role, masks[name][1], keep[name], weights[name])
        return results

    stages = [stage for _, stage in state.stages() if stage.sparsity is not None]
    values = {i: slot.value for i, slot in slots.items()}
    return jax.lax.cond(masks_are_new(stages), reset, lambda same: same, values)


def _reset(value: Any, role: str, mask: Mask, keep: jax.Array, weight: jax.Array) -> jax.Array:
    if role == roles.DIVISOR:  # a typical value, since a zero would make the next step huge
        return jnp.where(keep, value, jnp.mean(value, where=keep | ~keep.any()))
    if role != roles.UNKNOWN:
        return jnp.where(keep, value, 0)
    is_moment, at_rest = _evidence(value, mask_bits.kept_on_entry(mask.bits, mask.updated), weight)
    return jnp.where(keep | ~is_moment, value, at_rest)


@jax.jit
def _evidence(value: jax.Array, active: jax.Array, weight: jax.Array) -> tuple[Any, Any]:
    """Whether a user's array behaves as a moment does, and what it holds for a pruned weight.

    A moment gets no gradient at pruned weights, so there it holds one value, or next to nothing.
    Stored weights, and what was gathered from dense gradients, do neither. Weights that were
    stored once pruned are told by their likeness to the present ones. A model that is still dense
    shows nothing, and its state is left alone.
    """
    wide = value.astype(jnp.float32)
    lowest = jnp.min(wide, where=~active, initial=jnp.inf)
    highest = jnp.max(wide, where=~active, initial=-jnp.inf)
    kept, weight = jnp.where(active, wide, 0), weight.astype(jnp.float32)
    size, weight_size, distance = (jnp.sum(x * x) for x in (kept, weight, kept - weight))
    has_faded = jnp.maximum(-lowest, highest) <= 0.01 * jnp.sqrt(size / active.sum(dtype=float))
    is_like_weights = distance < jnp.sqrt(size) * jnp.sqrt(weight_size)
    is_moment = ((lowest == highest) | has_faded) & ~is_like_weights & ~active.all()
    return is_moment, jnp.where(lowest == highest, lowest, 0).astype(value.dtype)


def restrict_copies(
    state: OptimizerArrays, constraints: Constraints, weights: Arrays
) -> dict[int, jax.Array]:
    """New values, by place, for the copies from which evaluation weights are made."""
    copies = {}
    for i, slot in state.others():
        if slot.name in constraints and slot.is_entrywise(weights) and slot.role == roles.EVALUATED:
            copies[i] = slot.value
            for each in constraints[slot.name].values():
                copies[i] = each.restrict_copy(copies[i], weights[slot.name])
    return copies
