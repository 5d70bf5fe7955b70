"""Rules that keep the same number of weights for good, and that number."""

import jax
import numpy as np

from jaxsparse._core.options import OptionError
from jaxsparse._core.trees import Arrays
from jaxsparse._masks.plan import Plan
from jaxsparse._masks.rule import Rule
from jaxsparse._masks.traits import traits_of
from jaxsparse._numerics import mask_bits


def _refusal(problem: str) -> OptionError:
    return OptionError(
        "sparsifier",
        f"compact needs a fixed number of kept weights, but {problem}. "
        "Use optax.chain(sparsifier, optimizer).",
    )


def check_count_is_fixed(rule: Rule) -> None:
    """Refuses a rule whose number of kept weights may change."""
    name = rule.algorithm.name
    if rule.algorithm.straight_through:
        raise _refusal(f"{name} trains the pruned weights too")
    if not isinstance(rule.sparsity.constant, float):
        raise _refusal("the level is a schedule or is traced")
    if not rule.starts_sparse():
        raise _refusal("step 0 is no update step, so the model starts dense")
    if rule.changes_masks and not _follows_from_level(rule):
        raise _refusal(f"{name} needs init_method 'random' or 'topk', and no 'global' ranking")


def _follows_from_level(rule: Rule) -> bool:
    return rule.start in ("random", "topk") and rule.distribution != "global"


def planned_counts(plan: Plan) -> dict[str, int]:
    """The number of kept weights in each parameter, where the level alone gives it."""
    if not _follows_from_level(plan.rule):
        return {}
    counts = {}
    for name, units in plan.counts(plan.rule.level(np.int32(0), np.int32(0))).items():
        grid = plan.grids[name]
        counts[name] = int(np.broadcast_to(units, grid.groups).sum()) * grid.unit_size
    return counts


def kept_counts(plan: Plan, weights: Arrays, bits: Arrays) -> dict[str, int]:
    """The number of kept weights in each parameter, given the first masks."""
    if traits_of(plan, weights).builds_masks:
        raise _refusal("update_mask returns masks, not scores")
    for name in plan.names:
        if weights[name].size >= 2**31:
            raise _refusal(f"{name!r} has too many for 32-bit indices")
    if counts := planned_counts(plan):
        return counts
    if isinstance(bits[plan.names[0]], jax.core.Tracer):
        raise OptionError(
            "sparsifier",
            f"the number of kept weights in {plan.names[0]!r} depends on its values. "
            "Call init outside jit and eval_shape.",
        )
    return {name: int(mask_bits.kept(bits[name]).sum()) for name in plan.names}
