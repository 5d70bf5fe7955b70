"""The sparsity transformation: a list of rules, run as one stage of an Optax chain."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core.filters import FilterSpec, parse_filter, select
from jaxsparse._core.options import OptionError, is_mapping
from jaxsparse._core.sharding import anywhere, with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree, arrays, put
from jaxsparse._masks.choose import Clock, first_codes, next_codes
from jaxsparse._masks.distributions import Plan
from jaxsparse._masks.rule import Rule
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.hashing import seed_word
from jaxsparse._stages import check as _check
from jaxsparse._stages import stage as _stage
from jaxsparse._stages import states as _states
from jaxsparse._stages.states import SparsityState


class Sparsifier(optax.GradientTransformationExtraArgs):
    """A sparsity transformation. It carries its rules, for `group` and `compact` to read."""

    rules: tuple[Rule, ...]


def sparsifier(rules: Sequence[Rule]) -> Sparsifier:
    """The transformation that gives each parameter to the first rule that matches it."""
    update = _stage.optax_update(functools.partial(_update, rules), lambda state: state.codes)
    result = Sparsifier(lambda params: initial_state(rules, params, {}), update)
    result.rules = tuple(rules)
    return result


def group(
    *rules: Sparsifier
    | Mapping[Any, Sparsifier | None]
    | Iterable[Sparsifier | tuple[FilterSpec, Sparsifier | None]],
) -> Sparsifier:
    """Applies different algorithms to different parameters. The first match wins.

    Args:
      *rules: `{filter: algorithm}` dicts, lists of `(filter, algorithm)` pairs, algorithms and
        other groups, merged in order. A filter given here replaces the algorithm's own. None as
        the algorithm keeps a parameter dense.

    Returns:
      An Optax transformation.

    Example:
      >>> import jaxsparse
      >>> tx = group({"head.*": None, "*.kernel": jaxsparse.static(0.5)})
      >>> params = {"body": {"kernel": jnp.ones((4, 4))}, "head": {"kernel": jnp.ones((4, 2))}}
      >>> list(jaxsparse.masks(tx.init(params)))
      ['body.kernel']
    """
    merged = [rule for argument in rules for rule in _rules_in(argument)]
    if not merged and not any(isinstance(argument, Sparsifier) for argument in rules):
        raise OptionError(
            "group", "has no rules. Give {filter: algorithm}, or use sparsify(None) for dense."
        )
    return sparsifier(merged)


def _rules_in(argument: Any) -> Sequence[Rule]:
    match argument:
        case Sparsifier():
            return argument.rules
        case (chosen, None) if not isinstance(chosen, Sparsifier):
            return [Rule(parse_filter(chosen))]
        case (chosen, Sparsifier() as algorithm) if _is_filter(chosen):
            if len(algorithm.rules) > 1:
                raise OptionError(
                    "group",
                    f"{chosen!r} maps to a group, whose rules need their own filters. "
                    "Pass that group as a further argument.",
                )
            rule = algorithm.rules[0] if algorithm.rules else Rule()
            return [dataclasses.replace(rule, param_filter=parse_filter(chosen))]
        case list() | tuple() if not any(map(_is_filter, argument)):
            return [rule for entry in argument for rule in _rules_in(entry)]
    if is_mapping(argument):
        return _rules_in(list(argument.items()))
    raise OptionError(
        "group", f"got {argument!r}. Map each filter to an algorithm, such as static(0.9), or None."
    )


def _is_filter(value: Any) -> bool:
    globs = isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value)
    return bool(globs) or isinstance(value, str) or callable(value)


def _settings(rules: Sequence[Rule]) -> _states.Settings:
    described = [
        _states.without_defaults(
            algorithm=rule.algorithm,
            pattern=rule.pattern.text,
            distribution=rule.distribution,
            axis=rule.axis,
            stacked_axes=rule.stacked_axes,
            ranks_gradients=rule.ranks_gradients,
            ignores_level=rule.start_is_given and rule.update_mask is None,
        )
        for rule in rules
    ]
    return _states.write_settings({"rules": described})


def _plans(rules: Sequence[Rule], taken: list[list[str]], weights: Arrays) -> dict[int, Plan]:
    return {
        i: Plan(rule, names, weights)
        for i, (rule, names) in enumerate(zip(rules, taken))
        if names and rule.algorithm != "dense"
    }


def _vector(values: Sequence[Any], dtype: Any) -> jax.Array:
    return jnp.array(values or [0], dtype)  # Orbax refuses an empty array


def initial_state(rules: Sequence[Rule], params: PyTree, grads: Arrays) -> SparsityState:
    """Checks the rules against `params`, and makes the first masks."""
    weights = _stage.weights_of(params)
    filters, dense = [r.param_filter for r in rules], [r.algorithm == "dense" for r in rules]
    plans = _plans(rules, select(filters, weights, dense), weights)
    for plan in plans.values():
        plan.check(weights)
    owners = {name: i for i, plan in plans.items() for name in plan.names}
    masked = {name: weights[name] for name in sorted(owners)}
    hidden = {name: w for name, w in masked.items() if rules[owners[name]].decay is not None}

    def build(masked: Arrays, grads: Arrays) -> SparsityState:
        zero, seeds = jnp.int32(0), [seed_word(rule.seed) for rule in rules]
        targets, codes = [rule.level(zero, zero) for rule in rules], {}
        for i, plan in plans.items():
            codes.update(first_codes(plan, seeds[i], masked, grads))
            if not plan.rule.level_given:
                pruned = sum(mask_bits.tally(~mask_bits.kept(codes[n])) for n in plan.names)
                targets[i] = pruned / float(sum(codes[n].size for n in plan.names))
        return SparsityState(
            settings=_settings(rules),
            settled=jnp.bool(True),
            checksum=jnp.uint32(0),
            step=zero,
            updated=jnp.bool(False),
            seeds=_vector(seeds, jnp.uint32),
            rounds=_vector([0] * len(rules), jnp.int32),
            targets=_vector(targets, jnp.float32),
            owners=_vector([owners[name] for name in masked], jnp.int32),
            codes=codes,
            residual={n: _stage.zero_residual(masked[n]) for n in hidden},
        )

    def on_any_mesh(masked: Arrays, grads: Arrays) -> SparsityState:
        like = SparsityState(_settings(rules), *[0] * 8, masked, {n: masked[n] for n in hidden})  # type: ignore[arg-type, call-arg]
        return with_automatic_axes(build, masked, grads, like=like)

    state = jax.jit(on_any_mesh)(masked, grads)
    for plan in plans.values():
        plan.check_first_masks(state.codes)
    return state._replace(
        codes=_states.mirror(params, state.codes), residual=_states.mirror(params, state.residual)
    )


def plans_for(rules: Sequence[Rule], state: SparsityState, weights: Arrays) -> dict[int, Plan]:
    """The plan of each rule that masks something. Refuses a state from another config."""
    _states.check_settings(state.settings, _settings(rules))
    filters, dense = [r.param_filter for r in rules], [r.algorithm == "dense" for r in rules]
    return _plans(rules, _stage.take_again(filters, state.codes, weights, dense), weights)


def tick(plans: dict[int, Plan], state: SparsityState) -> tuple[dict[int, Clock], SparsityState]:
    """Counts one step. Returns the clock of each rule that may change its masks."""
    step, clocks = optax.safe_increment(state.step), {}
    rounds, targets, updated = state.rounds, state.targets, jnp.zeros_like(state.updated)
    for i, plan in plans.items():
        rule = plan.rule
        if rule.update_mask is None:
            continue
        due = rule.updates.due(step)
        level = rule.level(step, rounds[i] + rule.starts_sparse())
        drop = None if rule.drop_fraction is None else rule.drop_fraction.at(step, rounds[i])
        clocks[i] = Clock(step, state.seeds[i], level, drop, due, state.updated)
        mine = due & (jnp.arange(len(rounds)) == i)
        rounds, targets, updated = rounds + mine, jnp.where(mine, level, targets), updated | due
    return clocks, state._replace(step=step, updated=updated, rounds=rounds, targets=targets)


def rewire(
    plans: dict[int, Plan],
    clocks: dict[int, Clock],
    weights: Arrays,
    residuals: Arrays,
    grads: Arrays,
    codes: Arrays,
) -> Arrays:
    """The codes after a step on which at least one rule is due."""

    def unchanged(names: list[str]) -> Arrays:
        return {
            n: mask_bits.encode(mask_bits.kept(codes[n]), mask_bits.kept(codes[n])) for n in names
        }

    result = dict(codes)
    for i, clock in clocks.items():
        change = functools.partial(next_codes, plans[i], clock, weights, residuals, grads, codes)
        keep = functools.partial(unchanged, plans[i].names)
        result.update(
            change() if len(clocks) == 1 else jax.lax.cond(anywhere(clock.due), change, keep)
        )
    return result


@jax.jit
def _revived(weight: jax.Array, codes: jax.Array) -> jax.Array:
    return jnp.any((weight != 0) & ~mask_bits.kept(codes))


def _update(
    rules: Sequence[Rule], grads: Arrays, state: SparsityState, weights: Arrays
) -> tuple[Arrays, SparsityState]:
    codes, residuals = arrays(state.codes), arrays(state.residual)
    _states.check_fit(codes, weights)
    plans = plans_for(rules, state, weights)
    if not plans:
        return grads, tick(plans, state)[1]

    def revived() -> Arrays:
        return {name: _revived(weights[name], codes[name]) for name in codes}

    what = "pruned weights are not zero" + (", or ste has lost their values" if residuals else "")
    ok, state = _check.check(state, revived, lambda: {n: weights[n] for n in residuals}, what)
    clocks, state = tick(plans, state)
    if clocks:
        # Waiting for the check lets XLA change the codes in place.
        codes = jax.lax.cond(
            anywhere(state.updated if ok is None else state.updated & ok),
            lambda codes: rewire(plans, clocks, weights, residuals, grads, codes),
            lambda codes: codes,
            codes,
        )

    passed = {}
    for plan in plans.values():
        for name in plan.names:
            grad, active = grads[name], mask_bits.kept_on_entry(codes[name], state.updated)
            if plan.rule.decay is None:
                passed[name] = jnp.where(active, grad, 0)
            elif isinstance(plan.rule.decay, float) and plan.rule.decay == 0:
                # Always true. Reading the new codes lets XLA change the residual in place.
                passed[name] = jnp.where(codes[name] <= mask_bits.BEFORE + mask_bits.NOW, grad, 0)
            else:
                pruned = jnp.where(active, 0, weights[name] + residuals[name])
                passed[name] = grad + (plan.rule.decay * pruned).astype(grad.dtype)
    state = state._replace(codes=put(state.codes, codes))
    return _check.poisoned(passed, ok), state
