"""Refusing a chain in which the stages could not do their job."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.trees import Arrays, arrays, listing
from jaxsparse._stages import optimizer_arrays as roles
from jaxsparse._stages.elementwise import unnamed_state
from jaxsparse._stages.optimizer_arrays import OptimizerArrays, Slot

_SHOW_THEM = (
    "ste hides the pruned weights of {!r} from the optimizer, and this one {}. Wrap the chain in "
    "jaxsparse.enforce(tx), which shows them to it, and finish the step with optax.apply_updates."
)


def check_chain(state: OptimizerArrays, weights: Arrays, hidden_weights_are_seen: bool) -> None:
    """Goes by what each array in `opt_state` is for, and by its place beside each stage."""
    for place, stage in state.stages():
        check_not_reset(stage)
        taken, hidden, carried = stage.taken(), stage.hidden(), arrays(stage.residual)
        slots = {i: slot for i, slot in state.others() if slot.name in taken and slot.value.ndim}
        if stage.sparsity is not None and stage.sparsity.changes_masks:
            _check_changing_masks(state, place, slots, weights)
        for i, slot in slots.items():
            if slot.name in carried and type(slot.owner[1]).__name__ == "SAMState":
                raise ValueError(
                    f"optimizer: sam returns to the weights of {slot.name!r} that it has stored, "
                    f"which would lose what {stage.kind} carries beside them. Give it "
                    "opaque_mode=True."
                )
            if slot.name in hidden and not state.chained(i, place):
                _check_hidden_weights(slot, hidden_weights_are_seen)


def check_not_reset(stage: Any) -> None:
    """A reset under `jit` blends a state with a fresh one, which turns its flags into numbers."""
    flags = [] if stage.is_enforced else jax.tree.leaves(stage.settled)
    if any(jnp.result_type(flag) != jnp.bool for flag in flags):
        raise ValueError(
            f"reset_state: a wrapper such as lookahead resets the state of {stage.kind} along with "
            "the optimizer's, which would undo its masks and its schedule. Give reset_state=False."
        )


def _check_changing_masks(
    state: OptimizerArrays, place: int, slots: dict[int, Slot], weights: Arrays
) -> None:
    stage = state.slots[place]
    if state.is_flattened(weights):
        raise ValueError(
            "The optimizer keeps one flat vector of moments, in which those of pruned weights "
            "cannot be found. Remove optax.flatten."
        )
    masked = {name: weights[name] for name in stage.value.taken() if name in weights}
    if any(state.chained(place, i) for i in unnamed_state(state, masked)):
        raise ValueError(
            "The optimizer keeps arrays of a masked weight's shape outside a tree like params, so "
            "the moments of pruned weights cannot be found. Build its state with jax.tree.map."
        )
    if any(s.role == roles.ACCUMULATOR and state.chained(place, i) for i, s in slots.items()):
        raise ValueError(
            "sparsify is outside MultiSteps or ahead of apply_every, so it would count and rank "
            "micro-batches. Write optax.MultiSteps(optax.chain(sparsify(...), optimizer), k)."
        )
    # A user's own state may just watch the gradients, unless no later link is the optimizer.
    ahead = [slot for i, slot in slots.items() if state.chained(i, place)]
    if _optimizer_follows(stage):
        ahead = [slot for slot in ahead if slot.role not in (roles.UNKNOWN, roles.LEFT_ALONE)]
    if ahead and stage.value.sparsity.reads_gradients:
        names = listing(sorted({str(slot.name) for slot in ahead}))
        raise ValueError(
            f"sparsify comes after an optimizer, so it would rank the updates of {names} in place "
            "of their gradients. Put it first: optax.chain(sparsify(...), optimizer)."
        )


def _optimizer_follows(stage: Slot) -> bool:
    """Whether a later link has arrays, or is a chain as Optax's optimizers are. A scaling isn't."""
    if hasattr(stage.value, "inner_state"):  # `compact` holds its optimizer
        return True
    later: list[Any] = []
    for parent, child in zip(stage.parents, [*stage.parents[1:], stage.value]):
        if roles.is_chain(parent):
            links = list(parent.values() if isinstance(parent, dict) else parent)
            later += links[[link is child for link in links].index(True) + 1 :]
    return any(map(roles.is_chain, later)) or any(map(jnp.ndim, jax.tree.leaves(later)))


def _check_hidden_weights(slot: Slot, are_seen: bool) -> None:
    if slot.role == roles.EVALUATED:
        raise ValueError(
            f"ste hides pruned weights of {slot.name!r}, but a schedule-free optimizer makes its "
            "evaluation weights from all of them. Choose another optimizer or algorithm."
        )
    if are_seen:
        return
    if slot.role in (roles.ORIGIN, roles.REFERENCE):
        raise ValueError(_SHOW_THEM.format(slot.name, "computes its steps from the weights"))
    if _has_weight_decay(slot):
        raise ValueError(_SHOW_THEM.format(slot.name, "may decay only the weights that it sees"))


def _has_weight_decay(slot: Slot) -> bool:
    """Whether a link with no arrays stands between the moments and the learning rate.

    Weight decay keeps no state, so its place in AdamW and its kin is all that shows it.
    """
    depth, owner = slot.owner
    chain = slot.parents[depth - 1] if owner is not None and depth else None
    if type(chain) is not tuple or type(owner).__name__.startswith(("ScaleByRms", "ScaleByRStd")):
        return False  # RMSProp has its learning rate there
    between = chain[slot.path[depth - 1].idx + 1 : -1]  # type: ignore[attr-defined]
    return any(not jax.tree.leaves(link) or "Decay" in type(link).__name__ for link in between)
