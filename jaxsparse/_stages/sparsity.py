"""The sparsity stage: a list of rules, run as one link of an Optax chain."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree, arrays, put
from jaxsparse._core.xla import after, zero_unless
from jaxsparse._masks import scores
from jaxsparse._masks.first_masks import first_bits
from jaxsparse._masks.layers import Inputs
from jaxsparse._masks.plan import Plans, assign, plans_of
from jaxsparse._masks.rule import Rule
from jaxsparse._masks.traits import traits_of
from jaxsparse._masks.validation import check_plan, misfits
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.hashing import seed_word
from jaxsparse._stages import resuming, stored
from jaxsparse._stages.mask_updates import step_masks
from jaxsparse._stages.sparsity_state import (
    ChangesMasks,
    ReadsGradients,
    SparsityState,
    TrackingState,
)
from jaxsparse._stages.stage import Advanced, Stage, weights_of, zeros_beside


class Sparsifier(optax.GradientTransformationExtraArgs):
    """A sparsity transformation, whose rules `group`, `compact` and `prune` can read."""

    @property
    def stage(self) -> "Sparsity":
        """The stage whose `update` this is."""
        update: Any = self.update
        return update.__self__

    @property
    def rules(self) -> tuple[Rule, ...]:
        """Its rules, in order."""
        return self.stage.rules


def sparsifier(rules: Sequence[Rule]) -> Sparsifier:
    """The transformation that gives each parameter to the first rule that matches it."""
    return Sparsifier(*Sparsity(rules).transformation())


class Sparsity(Stage):
    """Masks the gradients, and moves the masks on."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        super().__init__()
        self.rules = tuple(rules)

    def init(self, params: PyTree, grads: PyTree = None) -> Any:
        """Checks the rules against `params`, and makes the first masks."""
        weights = weights_of(params)
        plans = plans_of(self.rules, assign(self.rules, weights), weights)
        for plan in plans.values():
            check_plan(plan, weights)
        masked = {name: weights[name] for plan in plans.values() for name in plan.names}
        scalars, trees = self._first_arrays(plans, masked, arrays(grads))
        _check_given_masks(plans, trees["codes"])

        fields = scalars | {key: stored.shaped_like(params, tree) for key, tree in trees.items()}
        settings = stored.write_settings(self._settings(plans, weights), _marker(plans, weights))
        kind: Any = TrackingState if "tracked" in fields else SparsityState
        return kind(settings=stored.unless_placeholder(params, settings), **fields)

    def update(self, updates: PyTree, state: Any, params: PyTree = None, **_: Any) -> Any:
        """Outside `jit`, a state from another config is refused at once."""
        if state.taken() and not isinstance(state.step, jax.core.Tracer):
            flags = resuming.changed_scalars(self.plans(state, weights_of(params)), state)
            _raise_first(flags, stored.MISMATCH)
        return super().update(updates, state, params)

    def plans(self, state: Any, weights: Arrays) -> Plans:
        """The plan of each rule that masks something. Refuses a state from another config."""
        filters = [(rule.param_filter, rule.layout) for rule in self.rules]
        dense = [rule.is_dense for rule in self.rules]
        taken = stored.taken_at_init(filters, state.codes, weights, dense)
        plans = plans_of(self.rules, taken, weights)
        stored.check_settings(state.settings, stored.write_settings(self._settings(plans, weights)))
        tracked = {name for p in plans.values() if p.rule.algorithm.track for name in p.names}
        if tracked != set(arrays(state.tracked)):
            raise stored.mismatch("they differ on which rules have track")
        return plans

    def advance(self, grads: Arrays, state: Any, weights: Arrays, ok: Any) -> Advanced:
        """Passes on the gradient under the old masks, and makes new ones if that is due."""
        bits, hidden = state.bits(), state.hidden()
        stored.check_fit(bits, weights)
        plans = self.plans(state, weights)
        ok = ok & resuming.verify(plans, state) if plans else None
        if state.is_enforced:
            weights = weights | state.settled.weights
        inputs = Inputs(weights, grads, hidden=hidden)
        state, bits = step_masks(plans, state, inputs, ok, bits, lambda b: b, lambda _, new: new)

        passed = {}
        for plan in plans.values():
            for name in plan.names:
                active = mask_bits.kept_on_entry(bits[name], state.updated)
                if name not in hidden:
                    passed[name] = zero_unless(active, grads[name])
                elif isinstance(plan.rule.decay, float) and plan.rule.decay == 0:
                    passed[name] = after(bits[name], grads[name])  # ranking reads the residual
                else:
                    decay = plan.rule.decay * jnp.where(active, 0, weights[name] + hidden[name])
                    passed[name] = grads[name] + decay.astype(grads[name].dtype)
        return passed, state._replace(codes=put(state.codes, bits)), ok

    def _settings(self, plans: Plans, weights: Arrays) -> dict[str, Any]:
        described = []
        for i, rule in enumerate(self.rules):
            # Format 1 notes this for the two built-in functions alone.
            noted = rule.algorithm.update_mask in (scores.smallest_out_steepest_in, scores.saliency)
            settings = stored.without_defaults(
                algorithm=rule.algorithm.name,
                pattern=rule.pattern.text,
                distribution=rule.distribution,
                ranks_gradients=noted,
                ignores_level=rule.ignores_level,
                **rule.layout.stored(plans[i].names if i in plans else [], weights),
            )
            described.append(settings)
        return {"rules": described}

    def _first_arrays(self, plans: Plans, masked: Arrays, grads: Arrays) -> tuple[Any, Any]:
        """The fields of the first state: the small ones, and those shaped like the parameters."""
        algorithms = {name: plan.rule.algorithm for plan in plans.values() for name in plan.names}
        like = {"codes": masked}
        like["residual"] = {n: w for n, w in masked.items() if algorithms[n].straight_through}
        if any(rule.algorithm.track for rule in self.rules):
            like["tracked"] = {n: w for n, w in masked.items() if algorithms[n].track}

        def build(masked: Arrays, grads: Arrays) -> tuple[Any, Any]:
            trees = {key: {n: zeros_beside(masked[n]) for n in tree} for key, tree in like.items()}
            zero, seeds = jnp.int32(0), [seed_word(rule.seed) for rule in self.rules]
            targets = [rule.level(zero, zero) for rule in self.rules]
            inputs = Inputs(masked, grads, tracked=trees.get("tracked", {}))
            bits = first_bits(plans, seeds, inputs)
            trees["codes"] = {name: after(masked[name], own) for name, own in bits.items()}
            for i, plan in plans.items():
                if not plan.rule.level_given:
                    pruned = sum(mask_bits.tally(~mask_bits.kept(bits[n])) for n in plan.names)
                    targets[i] = pruned / float(sum(bits[name].size for name in plan.names))
            scalars = {
                "settled": jnp.bool(True),
                "checksum": jnp.uint32(0),
                "step": zero,
                "updated": jnp.bool(False),
                "seeds": _vector(seeds, jnp.uint32),
                "rounds": _vector([0] * len(self.rules), jnp.int32),
                "targets": _vector(targets, jnp.float32),
                "owners": _vector(resuming.owners_of(plans), jnp.int32),
            }
            return scalars, trees

        on_any_mesh = jax.jit(lambda *inputs: with_automatic_axes(build, *inputs, like=(0, like)))
        return on_any_mesh(masked, grads)


def _vector(values: Sequence[Any], dtype: Any) -> jax.Array:
    return jnp.array(values or [0], dtype)  # Orbax refuses an empty array


def _marker(plans: Plans, weights: Arrays) -> type:
    traits = [traits_of(plan, weights) for plan in plans.values()]
    if any(own.ranks_gradients or own.tracks_gradients for own in traits):
        return ReadsGradients
    changing = any(plan.rule.changes_masks for plan in plans.values())
    return ChangesMasks if changing else optax.MaskedNode


def _check_given_masks(plans: Plans, bits: Arrays) -> None:
    """Refuses at once what the first step would, in parameters that have been pruned."""

    @jax.jit
    def inspect(bits: Arrays) -> Arrays:
        masks = {name: mask_bits.kept(own) for name, own in bits.items()}
        found: Arrays = {}
        for plan in given:
            is_pruned = jnp.array(
                [mask_bits.tally(masks[n]) < 0.99 * masks[n].size for n in plan.names]
            ).all()
            found |= {words: flag & is_pruned for words, flag in misfits(plan, masks).items()}
        return found

    given = [plan for plan in plans.values() if plan.rule.start_is_given]
    if given:
        _raise_first(with_automatic_axes(inspect, bits, like=0), resuming.FIRST_MASKS)


def _raise_first(faults: Arrays, message: str) -> None:
    for words, flag in faults.items():
        if not isinstance(flag, jax.core.Tracer) and flag:
            raise ValueError(message.format(words))
