"""The second half of a step: holding the weights, and the optimizer's moments, to the states."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse import _codes
from jaxsparse._devices import anywhere, opaquely, with_automatic_axes
from jaxsparse._mx import Codec, quantise
from jaxsparse._names import Arrays, PyTree, arrays, listing, put
from jaxsparse._packing import PackedUpdate, unpack
from jaxsparse._states import (
    CompactState,
    CompressionState,
    SelectiveGradState,
    SparsityState,
    check_fit,
    codecs_of,
    read_settings,
)
from jaxsparse._survey import (
    NOT_MOMENTS,
    WEIGHT_COPIES,
    Survey,
    claimed,
    dense_codes,
    map_settled,
    sparsity_of,
    states_in,
)


class _Hold(NamedTuple):
    """What the states ask of one parameter."""

    trainable: jax.Array | None = None
    codes: jax.Array | None = None
    updated: Any = None
    pruned: jax.Array | None = None  # the residual of `ste`
    codec: Codec | None = None
    rounded_off: jax.Array | None = None  # the residual of `compress`

    def residuals(self) -> list[jax.Array]:
        """What earlier steps left over."""
        return [r for r in (self.pruned, self.rounded_off) if r is not None]

    def keep(self) -> jax.Array:
        """Where the weight may be non-zero."""
        assert self.codes is not None
        if self.pruned is not None:
            return _codes.kept(self.codes)
        return _codes.kept_throughout(self.codes, self.updated)


def _holds(states: list[Any], weights: Arrays) -> dict[str, _Hold]:
    asked: dict[str, dict[str, Any]] = {}
    for state in states:
        if isinstance(state, SelectiveGradState):
            fields = {"trainable": claimed(state)}
            check_fit(fields["trainable"], weights)
        elif isinstance(state, CompressionState):
            fields = {"codec": codecs_of(state, weights), "rounded_off": claimed(state)}  # type: ignore[dict-item]
        else:
            codes, sparsity = dense_codes(state), sparsity_of(state)
            check_fit(codes, weights)
            updated = dict.fromkeys(codes, sparsity.updated)
            fields = {"codes": codes, "updated": updated, "pruned": arrays(sparsity.residual)}
        for field, values in fields.items():
            for name, value in values.items():
                asked.setdefault(name, {})[field] = value
    return {name: _Hold(**fields) for name, fields in asked.items()}


def _apply(
    weight: jax.Array, update: Any, hold: _Hold, one: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The new weight, an update that leads to it, and the total before pruning and rounding."""
    if isinstance(update, PackedUpdate):
        update = unpack(weight.shape, *update)
    if update is None:  # arithmetic would flush subnormal weights to zero
        carried = sum(hold.residuals(), jnp.zeros_like(weight))
        total, update = jnp.where(carried == 0, weight, weight + carried), jnp.zeros_like(weight)
    else:
        if hold.trainable is not None:
            update = jnp.where(hold.trainable, update, -0.0)  # adding -0.0 changes no bit
        total = sum(hold.residuals(), weight) + update
        if hold.residuals():
            total = total / one  # XLA computes a quotient once, where it would repeat a sum
    kept = total if hold.codes is None else jnp.where(hold.keep(), total, 0)
    new = (kept if hold.codec is None else quantise(kept, hold.codec)).astype(weight.dtype)
    if hold.residuals():  # a narrower difference would leave the grid
        update = new.astype(total.dtype) - weight
    elif hold.codes is not None:
        update = jnp.where(hold.keep(), update, -weight)
    return new, update, total


def _split_residuals(holds: dict[str, _Hold], totals: Arrays, weights: Arrays) -> None:
    """Carries over what the new weights do not hold of the totals."""
    totals = {name: total for name, total in totals.items() if holds[name].residuals()}

    def left(name: str, total: jax.Array) -> jax.Array:
        hold = holds[name]
        if hold.codes is not None and hold.pruned is None:
            total = jnp.where(hold.keep(), total, 0)
        return total - weights[name]

    rest = opaquely(lambda totals: {n: left(n, total) for n, total in totals.items()}, totals)
    for name, value in rest.items():
        hold = holds[name]
        if hold.pruned is None:
            holds[name] = hold._replace(rounded_off=value)
        elif hold.rounded_off is None:
            holds[name] = hold._replace(pruned=value)
        else:
            holds[name] = hold._replace(
                pruned=jnp.where(hold.keep(), 0, value),
                rounded_off=jnp.where(hold.keep(), value, 0),
            )


def _apply_packed(state: CompactState, weights: Arrays, updates: dict[str, Any]) -> Arrays:
    """Touches only the kept weights, except on the first step and on update steps."""
    moved = {name: update.add_to(weights[name]) for name, update in updates.items()}

    def prune(moved: Arrays) -> Arrays:
        codes, updated = dense_codes(state), state.sparsity.updated
        return {
            n: jnp.where(_codes.kept_throughout(codes[n], updated), w, 0) for n, w in moved.items()
        }

    return jax.lax.cond(_may_be_stale([state.sparsity]), prune, lambda moved: moved, moved)


def _may_be_stale(states: list[SparsityState]) -> jax.Array:
    """Whether a pruned position may hold something: masks are new, or have just changed."""
    return anywhere(functools.reduce(jnp.logical_or, (s.updated | (s.step <= 1) for s in states)))


def _clear_moments(survey: Survey, holds: dict[str, _Hold], weights: Arrays) -> None:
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

    for i, cleared in jax.lax.cond(_may_be_stale(states), clear, lambda m: m, moments).items():
        survey.nodes[i] = put(survey.nodes[i], cleared)


def _hold_weight_copies(survey: Survey, holds: dict[str, _Hold], weights: Arrays) -> None:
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


def _check_order(survey: Survey) -> None:
    for place, state in survey.states():
        if not isinstance(state, SparsityState | CompactState):
            continue
        rules, masked = read_settings(sparsity_of(state).settings)["rules"], claimed(state)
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
            changing = any(rule["algorithm"] not in ("static", "dense") for rule in rules)
            if survey.chained(place, i) and survey.field(i) == "acc_grads" and changing:
                raise ValueError(
                    "sparsify is outside MultiSteps, so it would count and rank micro-batches. "
                    "Put it inside: optax.MultiSteps(optax.chain(sparsify(...), optimizer), k)."
                )


def _settled(state: Any, holds: dict[str, _Hold]) -> Any:
    if isinstance(state, CompactState):
        return state
    state = state._replace(settled=jnp.bool(True))
    if isinstance(state, SelectiveGradState):
        return state._replace(checksum=jnp.uint32(0))
    field = "pruned" if isinstance(state, SparsityState) else "rounded_off"
    residuals = {name: getattr(holds[name], field) for name in arrays(state.residual)}
    return state._replace(residual=put(state.residual, residuals))


def _settle(
    weights: Arrays, updates: dict[str, Any], opt_state: PyTree, fold: bool
) -> tuple[Arrays, PyTree]:
    survey, states = Survey(opt_state, weights), states_in(opt_state)
    _check_order(survey)
    holds, results, moved = _holds(states, weights), {}, dict(weights)

    for state in states:
        if isinstance(state, CompactState) and not fold:
            alone = (n for n in claimed(state) if holds[n].trainable is None and not holds[n].codec)
            packed = {n: updates[n] for n in alone if isinstance(updates.get(n), PackedUpdate)}
            results.update(_apply_packed(state, weights, packed))
    totals, one = {}, jax.lax.optimization_barrier(jnp.float32(1))
    for name in sorted(holds.keys() - results.keys()):
        weight, update, totals[name] = _apply(weights[name], updates.get(name), holds[name], one)
        results[name] = update if fold else weight
        # The very sum that the caller will compute, so that the compiler merges the two.
        moved[name] = (weights[name] + update).astype(weight.dtype) if fold else weight

    _split_residuals(holds, totals, moved)
    _clear_moments(survey, holds, moved)
    _hold_weight_copies(survey, holds, moved)
    for i, state in survey.states():
        survey.nodes[i] = _settled(state, holds)
    return results, survey.rebuild()


@jax.jit(static_argnames="fold")
def settle(
    weights: Arrays, updates: dict[str, Any], opt_state: PyTree, fold: bool
) -> tuple[Arrays, PyTree]:
    """The new value of each held weight, or with `fold` its update, and the new state."""
    states = states_in(opt_state)
    held = {name: weights.get(name, 0) for state in states for name in claimed(state)}
    like = held, map_settled(opt_state, True)
    function = functools.partial(_settle, fold=fold)
    return with_automatic_axes(function, weights, updates, opt_state, like=like)
