"""Noticing that a sparsity state's values do not belong to the config that now runs it.

The names and options that a state was made for are checked while tracing. Levels, masks and the
rule of each parameter are values, so they are checked as the program runs.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsparse._core.alarm import require_none, require_none_when
from jaxsparse._core.reductions import any_of
from jaxsparse._core.trees import Arrays
from jaxsparse._masks.plan import Plan, Plans
from jaxsparse._masks.validation import misfits
from jaxsparse._numerics.hashing import checksum
from jaxsparse._stages.stored import MISMATCH

PERIOD = 8  # steps between two looks at whole masks
FIRST_MASKS = (
    "init_method: {}. Load the pruned weights before tx.init, and give the pattern and layout that "
    "they were pruned with. To prune them now, use init_method='topk'."
)


def owners_of(plans: Plans) -> list[int]:
    """The rule of each masked parameter, in order of name."""
    owners = {name: i for i, plan in plans.items() for name in plan.names}
    return [owners[name] for name in sorted(owners)]


def changed_scalars(plans: Plans, state: Any) -> Arrays:
    """Flags for rules that have swapped parameters, and for levels that would be ignored."""
    swapped = jnp.any(state.owners != jnp.array(owners_of(plans)))
    found = {"its rules take other parameters": swapped}
    for i, plan in plans.items():
        rule = plan.rule
        is_injected = isinstance(rule.sparsity.constant, jax.Array)  # it may change as the run goes
        if is_injected or rule.ignores_level or rule.updates.steps is None:
            continue
        last = max(rule.updates.steps[-1], rule.sparsity.end or 0)
        level = rule.level(jnp.int32(last), state.rounds[i] - 1 + rule.starts_sparse())
        shown = f" {level:g}" if isinstance(level, float) else ""
        words = f"rule {i} had another level, and has no mask update left to reach its level{shown}"
        found[words] = (state.step >= last) & (jnp.abs(state.targets[i] - level) > 1e-5)
    return found


def verify(plans: Plans, state: Any) -> jax.Array:
    """Raises as the program runs, and returns whether all is well."""
    sparsity, spare_cache = state.sparsity, state.is_enforced

    def now_and_then(due: jax.Array, faults: Any, chosen: list[Plan], message: str) -> Any:
        def of_all() -> Arrays:
            masks = state.masks()
            return {words: flag for plan in chosen for words, flag in faults(plan, masks).items()}

        return require_none_when(due, of_all, message, spare_cache) if chosen else True

    given = [plan for plan in plans.values() if plan.rule.start_is_given]
    fixed = [plan for plan in given if plan.rule.ignores_level and plan.rule.start != "from_zeros"]
    return (
        require_none(changed_scalars(plans, sparsity), MISMATCH, spare_cache)
        & now_and_then(sparsity.step % PERIOD == 0, _other_masks, fixed, MISMATCH)
        & now_and_then(sparsity.step == 0, _unusable_first_masks, given, FIRST_MASKS)
    )


def _other_masks(plan: Plan, masks: Arrays) -> Arrays:
    given: Any = plan.rule.start
    with jax.ensure_compile_time_eval():  # or the program would hold the given masks
        expected = checksum(given[name] != 0 for name in plan.names)
    found = checksum(masks[name] for name in plan.names)
    return {"it holds other masks than init_method gives": found != expected}


def _unusable_first_masks(plan: Plan, masks: Arrays) -> Arrays:
    """`init` lets dense weights pass, since they may be no more than a checkpoint's target."""
    found = misfits(plan, masks)
    if plan.rule.ignores_level and plan.rule.start == "from_zeros":
        has_zeros = jnp.array([any_of(~masks[name]) for name in plan.names]).any()
        found["'from_zeros' found no zeros, so the model would train dense"] = ~has_zeros
    return found
