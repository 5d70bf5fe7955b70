"""`compact`: an optimizer that keeps state for the kept weights only."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsparse._core.options import OptionError
from jaxsparse._core.shape_loops import map_alike
from jaxsparse._core.sharding import anywhere, with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree, arrays, put
from jaxsparse._masks.distributions import Plan
from jaxsparse._masks.rule import Rule
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.packing import PackedUpdate, gather, indices_of, unpack
from jaxsparse._stages import stage as _stage
from jaxsparse._stages import states as _states
from jaxsparse._stages.elementwise import PLAIN, check_optimizer
from jaxsparse._stages.opt_state import Survey, dense_codes
from jaxsparse._stages.sparsity import Sparsifier, plans_for, rewire, tick
from jaxsparse._stages.states import CompactState


def compact(
    sparsifier: Sparsifier, optimizer: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """`optax.chain(sparsifier, optimizer)`, with optimizer state for the kept weights only.

    It gives the weights of the plain chain, and refuses where it could not.

    Args:
      sparsifier: `static`, `set` or `rigl` at a constant level, or a group of those.
      optimizer: one that treats each entry alone, such as Adam, SGD or Lion. Clipping by the
        global norm may be part of it.

    Returns:
      An Optax transformation. Its updates are packed, for `apply_updates` or `enforce` alone.

    Example:
      >>> import jaxsparse
      >>> tx = compact(jaxsparse.sparsify(0.9), optax.adam(1e-3))
      >>> optax.tree.get(tx.init({"kernel": jnp.ones((10, 10))}), "mu")["kernel"].size
      10
    """
    if not isinstance(sparsifier, Sparsifier):
        raise OptionError("sparsifier", f"got {type(sparsifier).__name__}. Give sparsify(...).")
    for rule in sparsifier.rules:
        _check_rule(rule)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> CompactState:
        state, weights = sparsifier.init(params), arrays(params)
        codes, plans = arrays(state.codes), plans_for(sparsifier.rules, state, weights)
        counts = {n: k for plan in plans.values() for n, k in _counts(plan, codes).items()}

        def pack(weights: Arrays, codes: Arrays) -> tuple[Arrays, Arrays, Arrays]:
            jobs = {name: (counts[name], codes[name]) for name in counts}
            indices = map_alike(lambda count, own: indices_of(mask_bits.kept(own), count), jobs)
            return indices, _gather(weights, indices), _gather(codes, indices)

        like = (dict.fromkeys(codes, 0),) * 3
        on_any_mesh = jax.jit(functools.partial(with_automatic_axes, pack, like=like))
        indices, packed, codes = on_any_mesh({name: weights[name] for name in codes}, codes)
        if codes:
            changing = any(rule.update_mask for rule in sparsifier.rules)
            check_optimizer(inner, params, packed, changing)
        # With no leaves this mirrors `params`, so that `optax.tree_map_params` passes over it.
        shapes = _states.write_settings({n: weights[n].shape for n in codes}) if weights else params
        return CompactState(
            shapes,
            state._replace(codes=_states.mirror(params, codes)),
            _states.mirror(params, indices),
            inner.init(put(params, packed)),
        )

    @jax.jit
    def pack(values: Arrays, indices: Arrays) -> Arrays:
        return with_automatic_axes(_gather, values, indices, like=indices)

    @jax.jit
    def advance(state: CompactState, steps: Arrays, weights: Arrays, grads: Arrays) -> Any:
        function = functools.partial(_advance, sparsifier.rules)
        return with_automatic_axes(function, state, steps, weights, grads, like=(state, steps))

    def update(updates: PyTree, state: CompactState, params: PyTree = None, **extra: Any) -> Any:
        weights, grads, indices = _stage.weights_of(params), arrays(updates), arrays(state.indices)
        for name in indices:
            shape = tuple(_states.read_settings(state.shapes)[name])
            _states.check_fit({name: jax.ShapeDtypeStruct(shape, bool)}, weights)
        updates, inner_state = inner.update(
            put(updates, pack(grads, indices)),
            state.inner_state,
            put(params, pack(weights, indices)),
            **extra,
        )
        steps = {name: step for name, step in arrays(updates).items() if name in indices}
        state, steps = advance(state._replace(inner_state=inner_state), steps, weights, grads)
        packed = {name: PackedUpdate(step) for name, step in steps.items()}
        return put(updates, packed), state

    return optax.GradientTransformationExtraArgs(init, update)


def _gather(values: Arrays, indices: Arrays) -> Arrays:
    return {name: gather(values[name], where) for name, where in indices.items()}


class _Slots(NamedTuple):
    """One parameter's packed entries after a mask update."""

    indices: jax.Array
    codes: jax.Array
    sources: jax.Array  # each entry's old slot

    def move(self, values: jax.Array) -> jax.Array:
        """Packed values in their new slots, with zeros for the newly grown."""
        return jnp.where(mask_bits.changed(self.codes), 0, values.ravel()[self.sources])


def _new_slots(codes: jax.Array, old: jax.Array) -> _Slots:
    new = indices_of(mask_bits.kept(codes), old.size)
    old_slots = unpack(codes.shape, old, jnp.arange(old.size, dtype=jnp.int32))
    return _Slots(new, gather(codes, new), gather(old_slots, new))


def _advance(
    rules: tuple[Rule, ...], state: CompactState, steps: Arrays, weights: Arrays, grads: Arrays
) -> tuple[CompactState, Arrays]:
    """Counts the step. On an update step, moves the moments and updates to new slots."""
    plans = plans_for(rules, state.sparsity, weights)
    clocks, sparsity = tick(plans, state.sparsity)

    def repack(state: CompactState, steps: Arrays) -> tuple[CompactState, Arrays]:
        old = arrays(state.indices)
        codes = rewire(plans, clocks, weights, {}, grads, dense_codes(state))
        slots = map_alike(
            lambda _, job: _new_slots(*job), {n: (None, (codes[n], old[n])) for n in old}
        )

        def move(values: Arrays) -> Arrays:
            return {n: slots[n].move(value) for n, value in values.items() if n in old}

        survey = Survey(state.inner_state, weights)
        for i in survey.mirrors:
            survey.nodes[i] = put(survey.nodes[i], move(survey.copies(i, weights | old)))
        codes = put(state.sparsity.codes, {n: slots[n].codes for n in old})
        indices = put(state.indices, {n: slots[n].indices for n in old})
        sparsity = state.sparsity._replace(codes=codes)
        return CompactState(state.shapes, sparsity, indices, survey.rebuild()), move(steps)

    state = state._replace(sparsity=sparsity)
    if not clocks:
        return state, steps
    return jax.lax.cond(anywhere(sparsity.updated), repack, lambda *same: same, state, steps)


def _check_rule(rule: Rule) -> None:
    if rule.algorithm not in ("dense", "static", "set", "rigl"):
        problem = f"the algorithm is {rule.algorithm}, not static, set or rigl"
    elif not isinstance(rule.sparsity.constant, float):
        problem = "the level is a schedule or is traced"
    elif not rule.starts_sparse():
        problem = "step 0 is no update step, so the model starts dense"
    elif rule.update_mask and not _count_is_known(rule):
        problem = f"{rule.algorithm} needs init_method 'random' or 'topk', and no 'global' ranking"
    else:
        return
    raise OptionError(
        "sparsifier", f"compact needs a fixed number of kept weights, but {problem}. {PLAIN}"
    )


def _count_is_known(rule: Rule) -> bool:
    return rule.start in ("random", "topk") and rule.distribution != "global"


def _counts(plan: Plan, codes: Arrays) -> dict[str, int]:
    """The number of kept weights in each parameter, which sets the shapes of the state."""
    counts = {}
    for name, units in plan.counts(plan.rule.sparsity.at(jnp.int32(0), jnp.int32(0))).items():
        grid = plan.grids[name]
        if math.prod(grid.shape) >= 2**31:
            raise OptionError("sparsifier", f"{name!r} is too large for 32-bit indices. {PLAIN}")
        if _count_is_known(plan.rule):
            counts[name] = int(np.broadcast_to(units, grid.groups).sum()) * grid.unit_size
        elif isinstance(codes[name], jax.core.Tracer):
            raise OptionError(
                "sparsifier",
                f"the number of kept weights in {name!r} depends on its values. "
                "Call init outside jit and eval_shape.",
            )
        else:
            counts[name] = int(mask_bits.kept(codes[name]).sum())
    return counts
