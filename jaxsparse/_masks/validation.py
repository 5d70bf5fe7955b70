"""Mistakes in a rule that only the parameters reveal."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.filters import require_floating
from jaxsparse._core.options import OptionError
from jaxsparse._core.reductions import any_of
from jaxsparse._core.trees import Arrays, listing
from jaxsparse._masks.plan import Plan
from jaxsparse._masks.traits import traits_of
from jaxsparse._numerics.mask_bits import tally
from jaxsparse._numerics.patterns import FAN_IN

_UPDATES_FORESEEN = 10_000


def check_plan(plan: Plan, weights: Arrays) -> None:
    """Runs at `init`, ahead of the first masks."""
    rule = plan.rule
    require_floating(plan.names, weights)
    rule.layout.check(plan.layouts, weights)
    if rule.algorithm.scores is not None:
        _check_given("score", "scores", rule.algorithm.scores, plan.names, weights)
    if isinstance(rule.start, dict):
        _check_given("init_method", "mask", rule.start, sorted({*rule.start, *plan.names}), weights)
        for name, mask in rule.start.items():
            if mask.dtype != bool and not _is_binary(mask):
                problem = f"the mask for {name!r} has values other than 0 and 1. Pass booleans."
                raise OptionError("init_method", problem)
    elif rule.sparsity.peak is not None and not rule.ignores_level:
        counts = plan.counts(rule.sparsity.peak)
        if emptied := [name for name, count in counts.items() if not np.all(count)]:
            raise OptionError(
                "sparsity",
                f"{rule.sparsity.peak:g} keeps no weight at all of {listing(emptied)}. Lower the "
                "level, or leave these out with param_filter.",
            )
    starts_dense = not (rule.starts_sparse() or rule.start_is_given)
    if starts_dense and traits_of(plan, weights).drops_and_grows:
        _check_target_is_reachable(plan)


def _check_given(key: str, what: str, given: Arrays, names: list[str], weights: Arrays) -> None:
    for name in names:
        if name not in weights:
            problem = f"has a {what} for {name!r}, but the parameters are {listing(weights)}."
        elif name not in given:
            problem = f"has no {what} for {name!r}. Add that, or narrow param_filter."
        elif given[name].shape != weights[name].shape:
            shapes = f"{given[name].shape}, but the parameter's is {weights[name].shape}"
            problem = f"the entry for {name!r} has shape {shapes}. Make them equal."
        else:
            continue
        raise OptionError(key, problem)


def _is_binary(mask: jax.Array) -> bool:
    return not isinstance(mask, jax.core.Tracer) and bool(np.isin(mask, (0, 1)).all())


def misfits(plan: Plan, masks: Arrays) -> Arrays:
    """Flags first masks that were given or read from zeros, and do not have the rule's pattern."""
    rule, found = plan.rule, {}
    for name, grid in plan.grids.items():
        mask, units = masks[name], grid.pool(masks[name])
        problem = f"the zeros of {name!r} do not have pattern {rule.pattern.text!r}"
        if rule.pattern.n_of_m and rule.sparsity.constant is not None:
            found[problem] = any_of(units.sum(grid.ranked) > rule.pattern.n_of_m[0])
        elif rule.pattern == FAN_IN:  # rounding may have left some outputs a few less
            kept = units.sum(grid.ranked)
            found[problem] = 2 * tally(kept == kept.max()) < kept.size
        elif grid.pooled:  # rounding may have left a few zeros inside the kept units
            whole = grid.spread(units)
            strays = tally(whole & ~mask)
            found[problem] = strays > jnp.minimum(tally(mask), tally(~whole))
    return found


def _check_target_is_reachable(plan: Plan) -> None:
    """From a dense start, each update removes no more than `drop_fraction` of the weights."""
    rule, level = plan.rule, plan.rule.sparsity.constant
    if rule.updates.steps is None or rule.drop_fraction is None or not isinstance(level, float):
        return
    if rule.pattern.ranks_within_outputs:
        return
    steps = list(rule.updates.steps[:_UPDATES_FORESEEN])
    with jax.ensure_compile_time_eval():
        drops = jax.vmap(rule.drop_fraction.at)(jnp.array(steps), jnp.arange(len(steps)))
    if isinstance(drops, jax.core.Tracer):
        return
    targets = np.array([np.min(count) for count in plan.counts(level).values()])
    together = rule.distribution == "global"
    active = np.array([plan.largest_count if together else g.size for g in plan.grids.values()])
    for drop in np.asarray(drops, float).round(7):
        active = np.round((1 - drop) * active)
    if stuck := [name for name, over in zip(plan.names, active > targets) if over]:
        raise OptionError(
            "update",
            f"{rule.algorithm.name} starts dense, since step 0 is no update step, and its "
            f"{len(steps)} updates cannot reach sparsity {level:g} in {listing(stuck)}. "
            "Start at step 0, update for longer, or raise drop_fraction.",
        )
