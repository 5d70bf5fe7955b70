"""Turning scores into masks, for any pattern and distribution."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._core.shape_loops import map_alike
from jaxsparse._masks.plan import Plan
from jaxsparse._numerics.counts import remaining
from jaxsparse._numerics.patterns import UNSTRUCTURED, Grid
from jaxsparse._numerics.topk import count, order_keys, top

Many = Sequence[jax.Array]

_OUT = 0  # the key of a unit that is out of the running


def is_pair(choice: Any) -> bool:
    """Whether an algorithm returned (drop scores, grow scores)."""
    return isinstance(choice, tuple) and len(choice) == 2


def is_mask(choice: Any) -> bool:
    """Whether an algorithm returned a ready mask."""
    return getattr(choice, "dtype", None) == np.bool_


class Ranking:
    """Parameters that are ranked together: one, or all of a rule's under `global`."""

    def __init__(
        self,
        plan: Plan,
        grids: Sequence[Grid],
        active: Many,
        target: Any,
        level: Scalar,
        last_level: Scalar | None,
    ) -> None:
        self.plan, self.rule, self.grids, self.level = plan, plan.rule, grids, level
        self.active, self.target = self._units(active), target
        self.together = self.rule.distribution == "global"
        self.groups = [tuple(range(len(g.split))) if self.together else g.ranked for g in grids]
        is_scheduled = self.rule.sparsity.constant is None
        self.level_is_binding = is_scheduled or last_level is None or level > last_level
        if is_scheduled and self.rule.start_is_given and last_level is not None:
            # A ramp that starts below the given masks leaves them be until it passes them.
            no_growth = jnp.minimum(target, count(self.active, self.groups))
            self.target = jnp.where(level >= last_level, no_growth, target)

    def masks(self, choices: Sequence[Any], newborn: Many, drop: Scalar | None) -> list[jax.Array]:
        """Reads what an algorithm returned: masks, scores, or (drop scores, grow scores)."""
        if is_mask(choices[0]):
            return self._ready_masks(choices)
        if is_pair(choices[0]) and drop is not None:
            dropping, growing = (self._keys(scores) for scores in zip(*choices))
            kept = self._drop_and_grow(self._units(newborn), dropping, growing, drop)
        else:
            keys = self._keys(choices)
            if self.rule.algorithm.prefers_kept:
                keys = _among(self.active, keys)
            kept = top(self._with_every_layer_connected(keys), self.groups, self.target)
        return [grid.spread(units) for grid, units in zip(self.grids, kept)]

    def _drop_and_grow(self, newborn: Many, dropping: Many, growing: Many, drop: Scalar) -> Many:
        """Keeps the best `1 - drop` of the active units, then grows up to the target."""
        order = _first(newborn, _among(self.active, dropping))  # safe until its first gradient
        order = self._with_every_layer_connected(order)
        # Dropping within each small group would round most drop fractions to nothing or to half.
        small_groups = self.rule.pattern.ranks_within_outputs
        groups = [grid.layer_axes for grid in self.grids] if small_groups else self.groups
        survivors = remaining(count(self.active, groups), drop)
        survivors = jnp.maximum(survivors, count(newborn, groups))
        if small_groups:
            allowed = top(order, self.groups, self.target)
            kept = list(map(jnp.logical_and, top(order, groups, survivors), allowed))
            survivors = count(kept, self.groups)
        else:
            # A late start at a constant level thins out by `drop` alone, as Cerebras's does.
            capped = jnp.minimum(survivors, self.target)
            survivors = jnp.where(self.level_is_binding, capped, survivors)
            kept = top(order, groups, survivors)

        vacancies = jnp.maximum(self.target - survivors, 0)
        grown = top(_among([~units for units in kept], growing), self.groups, vacancies)
        return list(map(jnp.logical_or, kept, grown))

    def _with_every_layer_connected(self, keys: Many) -> Many:
        """Puts each layer's best units first, since one ranking over all layers may empty one.

        They are as many weights as the layer's wider side, or half its even share if that is less.
        """
        if not self.together:
            return keys
        jobs = {}
        for (name, layout), grid, key in zip(self.plan.layouts.items(), self.grids, keys):
            wider_side = max(layout.size("iew"), layout.size("o"))
            most = -(-wider_side // grid.unit_size)
            least = jnp.clip(remaining(grid.layer_units, self.level) // 2, 1, most)
            jobs[name] = grid.layer_axes, (key, least)
        best = map_alike(lambda axes, job: top([job[0]], [axes], job[1])[0], jobs)
        return _first([units & (key != _OUT) for units, key in zip(best.values(), keys)], keys)

    def _units(self, values: Many) -> Many:
        return [grid.pool(value) for grid, value in zip(self.grids, values)]

    def _keys(self, scores: Many) -> Many:
        self._check_shapes(scores)
        common = jnp.promote_types(jnp.result_type(*scores), jnp.int8)
        keys = map(order_keys, self._units([score.astype(common) for score in scores]))
        return [jnp.maximum(key, _OUT + 1) for key in keys]

    def _ready_masks(self, masks: Many) -> list[jax.Array]:
        self._check_shapes(masks)
        if self.rule.pattern != UNSTRUCTURED or self.rule.distribution == "global":
            raise OptionError(
                "",
                f"Your function returned a boolean mask, which cannot be held to pattern "
                f"{self.rule.pattern.text!r} with distribution {self.rule.distribution!r}. "
                "Return scores instead.",
            )
        return list(masks)

    def _check_shapes(self, results: Many) -> None:
        for grid, result in zip(self.grids, results):
            shape = getattr(result, "shape", type(result).__name__)
            if shape != grid.shape:
                raise OptionError(
                    "",
                    f"Your update_mask, score or init_method function returned {shape} for a "
                    f"parameter of shape {grid.shape}. Return an array of that shape.",
                )


def _among(chosen: Many, keys: Many) -> Many:
    """`keys`, with only the `chosen` units in the running."""
    return [jnp.where(units, key, _OUT) for units, key in zip(chosen, keys)]


def _first(chosen: Many, keys: Many) -> Many:
    """`keys`, with the `chosen` units ahead of all others."""
    highest = keys[0].dtype.type(np.iinfo(keys[0].dtype).max)
    return [jnp.where(units, highest, key) for units, key in zip(chosen, keys)]
