"""`compact`: an optimizer that keeps state for the kept weights only."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxsparse._core.alarm import require_none_when
from jaxsparse._core.layouts import Shape
from jaxsparse._core.options import OptionError
from jaxsparse._core.shape_loops import map_alike
from jaxsparse._core.sharding import with_automatic_axes
from jaxsparse._core.trees import Arrays, PyTree, arrays, named, put
from jaxsparse._masks.kept_counts import check_count_is_fixed, kept_counts, planned_counts
from jaxsparse._masks.layers import Inputs
from jaxsparse._masks.plan import Plans
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.packing import PackedUpdate, Packing
from jaxsparse._numerics.sharded_packing import ShardedPacking, axes_of, first_packing, sharded_as
from jaxsparse._stages import check, resuming, stored
from jaxsparse._stages.compact_state import CompactState, sharding_node
from jaxsparse._stages.elementwise import check_optimizer, sums_over_weights
from jaxsparse._stages.mask_updates import step_masks
from jaxsparse._stages.optimizer_arrays import OptimizerArrays
from jaxsparse._stages.sparsity import Sparsifier, Sparsity
from jaxsparse._stages.stage import weights_of

_NOT_PRUNED_YET = (
    "{}. The optimizer takes norms of the weights, which the plain chain's first step would take "
    "over those too. Call jaxsparse.apply_masks(params, opt_state) before the first step."
)
_DAMAGED = (
    "{}, as Orbax's strict=False leaves them. Restore opt_state again without that, with "
    "jax.tree.map(lambda x: np.zeros((), x.dtype), tx.init(params)) as its target."
)


def compact(
    sparsifier: Sparsifier, optimizer: optax.GradientTransformation, *, shardings: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """`optax.chain(sparsifier, optimizer)`, with optimizer state for the kept weights only.

    It gives the weights of the plain chain, and refuses where it could not.

    Args:
      sparsifier: one that keeps a fixed number of weights, such as `static`, `set`, `rigl` or
        `dynamic` at a constant level, or a group of those.
      optimizer: one that treats each entry alone, such as Adam, SGD or Lion. Clipping by the
        global norm may be part of it.
      shardings: a tree like the parameters, with the `NamedSharding` of each. By default `init`
        reads them from the parameters, but under `jit` or `eval_shape` it sees explicit axes alone.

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
    if not hasattr(optimizer, "init"):
        raise OptionError("optimizer", f"got {optimizer!r}. Give one such as optax.adam(1e-3).")
    for rule in sparsifier.rules:
        check_count_is_fixed(rule)
    stage = _Compact(sparsifier, optax.with_extra_args_support(optimizer), shardings)
    return optax.GradientTransformationExtraArgs(stage.init, stage.update)


class _Compact:
    def __init__(self, sparsifier: Sparsifier, optimizer: Any, shardings: PyTree) -> None:
        self.first_masks, self.optimizer = sparsifier.init, optimizer
        self.shardings = None if shardings is None else named(shardings)
        self.sparsity: Sparsity = sparsifier.stage
        self.advance = jax.jit(self._advance_on_any_mesh, static_argnums=0)

    def init(self, params: PyTree) -> CompactState:
        state: Any = self.first_masks(params)
        weights, bits = arrays(params), state.taken()
        counts: dict[str, int] = {}
        for plan in self.sparsity.plans(state, weights).values() if bits else ():
            counts |= kept_counts(plan, weights, bits)

        masked = {name: weights[name] for name in bits}
        placed = {name: self._placed(name, weight) for name, weight in masked.items()}
        packings = {name: first_packing(weight) for name, weight in placed.items()}
        indices, packed, bits = _first_slots(packings, masked, bits, counts)
        if bits:
            check_optimizer(self.optimizer, params, packed, state.changes_masks)
        split = tuple((name, axes) for name in sorted(bits) if (axes := axes_of(placed[name])))
        node = type(sharding_node(split))
        shapes = stored.write_settings({name: masked[name].shape for name in bits}, node)
        return CompactState(
            shapes if weights else params,  # see `unless_placeholder`
            state._replace(codes=stored.shaped_like(params, bits)),
            stored.shaped_like(params, indices),
            self.optimizer.init(put(params, packed)),
        )

    def _placed(self, name: str, weight: jax.Array) -> Any:
        """The weight, or a stand-in for it that has the given sharding."""
        if self.shardings is None:
            return weight
        sharding = self.shardings.get(name, "nothing")
        if not isinstance(sharding, jax.sharding.Sharding):
            raise OptionError(
                "shardings",
                f"has {sharding} for {name!r}. Give a tree like params with a NamedSharding for "
                "each, such as jax.tree.map(lambda x: x.sharding, params).",
            )
        return jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=sharding)

    def update(self, updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        weights, grads, indices = weights_of(params), arrays(updates), arrays(state.indices)
        stored.check_fit(state.dense_shapes(), weights)
        updates, inner_state = self.optimizer.update(
            put(updates, _pack(grads, state)),
            state.inner_state,
            put(params, _pack(weights, state)),
            **extra,
        )
        steps = {name: step for name, step in arrays(updates).items() if name in indices}
        state = state._replace(inner_state=inner_state)
        state, steps = self.advance(jax.tree.structure(params), state, steps, weights, grads)
        return put(updates, {name: PackedUpdate(step) for name, step in steps.items()}), state

    def _advance_on_any_mesh(self, structure: Any, state: Any, steps: Arrays, *others: Any) -> Any:
        advance = functools.partial(self._advance, structure)
        return with_automatic_axes(advance, state, steps, *others, like=(state, steps))

    def _advance(
        self, structure: Any, state: Any, steps: Arrays, weights: Arrays, grads: Arrays
    ) -> tuple[CompactState, Arrays]:
        """Counts the step. On an update step, moves the moments and updates to new slots."""
        plans = self.sparsity.plans(state.sparsity, weights)
        packings = state.packings()
        for plan in plans.values():
            for name, count in planned_counts(plan).items():
                if not packings[name].holds(count, steps[name].shape):
                    bound = "up to " if isinstance(packings[name], ShardedPacking) else ""
                    kept = f"{bound}{steps[name].size}"
                    raise stored.mismatch(f"it keeps {kept} of {name!r}, not {count}")
        ok: Any = resuming.verify(plans, state) & _require_whole(plans, state) if plans else None
        params = structure.unflatten([0] * structure.num_leaves)
        if plans and sums_over_weights(self.optimizer, params, weights):
            first, faults = state.sparsity.step == 0, functools.partial(state.faults, weights)
            ok &= require_none_when(first, faults, _NOT_PRUNED_YET, state.is_enforced)

        def read(carry: tuple[Any, Arrays]) -> Arrays:
            return carry[0].bits()

        def write(carry: tuple[Any, Arrays], bits: Arrays) -> tuple[Any, Arrays]:
            return _repack(*carry, bits, weights)

        inputs, carry = Inputs(weights, grads), (state, steps)
        sparsity, (state, steps) = step_masks(plans, state.sparsity, inputs, ok, carry, read, write)
        state = state._replace(sparsity=sparsity._replace(codes=state.sparsity.codes))
        return state, check.poisoned(steps, ok)


def _require_whole(plans: Plans, state: CompactState) -> jax.Array:
    """Looks now and then, and ahead of each mask update, which would hide the damage."""
    step = state.sparsity.step
    updates = [plan.rule.updates.due(optax.safe_increment(step)) for plan in plans.values()]
    due = jnp.array([step % resuming.PERIOD == 0, *updates]).any()
    return require_none_when(due, state.damage, _DAMAGED, state.is_enforced)


def _first_slots(
    packings: dict[str, Packing], weights: Arrays, bits: Arrays, counts: dict[str, int]
) -> tuple[Arrays, ...]:
    """The indices, the weights and the mask bits of the kept entries."""
    slots = {name: packings[name].slots(count) for name, count in counts.items()}

    def find(static: tuple[Packing, Shape], bits: jax.Array) -> jax.Array:
        packing, shape = static
        return packing.indices_of(mask_bits.kept(bits), shape)

    def pack(weights: Arrays, bits: Arrays) -> tuple[Arrays, ...]:
        indices = map_alike(find, {n: ((packings[n], slots[n]), bits[n]) for n in slots})
        return indices, _gather(packings, weights, indices), _gather(packings, bits, indices)

    like = {n: sharded_as(packings[n].spec, slots[n], weights[n]) for n in slots}
    return jax.jit(functools.partial(with_automatic_axes, pack, like=(like,) * 3))(weights, bits)


def _gather(packings: dict[str, Packing], values: Arrays, indices: Arrays) -> Arrays:
    return {name: packings[name].gather(values[name], own) for name, own in indices.items()}


@jax.jit
def _pack(values: Arrays, state: CompactState) -> Arrays:
    gather, indices = functools.partial(_gather, state.packings()), arrays(state.indices)
    return with_automatic_axes(gather, values, indices, like=indices)


class _Slots(NamedTuple):
    """One parameter's packed entries after a mask update."""

    indices: jax.Array
    bits: jax.Array
    sources: jax.Array  # each entry's old slot

    def move(self, packing: Packing, values: jax.Array) -> jax.Array:
        """Packed values in their new slots, with zeros for the newly grown and in spare slots."""
        stays = mask_bits.kept_throughout(self.bits, True)
        return jnp.where(stays, packing.reorder(values, self.sources), 0)


def _new_slots(packing: Packing, job: tuple[jax.Array, jax.Array]) -> _Slots:
    bits, old = job
    new = packing.indices_of(mask_bits.kept(bits), old.shape)
    old_slots = packing.unpack(old, jnp.arange(old.size, dtype=jnp.int32).reshape(old.shape))
    return _Slots(new, packing.gather(bits, new), packing.gather(old_slots, new))


def _repack(state: Any, steps: Arrays, bits: Arrays, weights: Arrays) -> tuple[Any, Arrays]:
    old, packings = arrays(state.indices), state.packings()
    slots = map_alike(_new_slots, {name: (packings[name], (bits[name], old[name])) for name in old})

    def move(name: str, values: jax.Array) -> jax.Array:
        return slots[name].move(packings[name], values)

    inner = OptimizerArrays(state.inner_state, weights)
    moments = {i: slot for i, slot in inner.others() if slot.is_entrywise(old)}
    moved = {i: move(str(slot.name), slot.value) for i, slot in moments.items()}
    codes = put(state.sparsity.codes, {name: own.bits for name, own in slots.items()})
    indices = put(state.indices, {name: own.indices for name, own in slots.items()})
    state = CompactState(
        state.shapes, state.sparsity._replace(codes=codes), indices, inner.rebuilt(moved)
    )
    return state, {name: move(name, step) for name, step in steps.items()}
