"""Turning scores into masks, for any pattern and distribution."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse._core.options import OptionError
from jaxsparse._core.schedules import Scalar
from jaxsparse._masks.rule import Layer, Rule
from jaxsparse._numerics.counts import remaining
from jaxsparse._numerics.patterns import UNSTRUCTURED, Grid
from jaxsparse._numerics.topk import count, order_keys, top

Many = Sequence[jax.Array]


class Ranking:
    """Parameters that are ranked together: one, or all of a rule's under `global`."""

    def __init__(self, rule: Rule, grids: Sequence[Grid], target: Any) -> None:
        self.rule, self.grids, self.target = rule, grids, target
        together = rule.distribution == "global"
        self.groups = [tuple(range(len(g.split))) if together else g.ranked for g in grids]
        # Dropping within each N:M group would round most drop fractions to nothing or to half.
        whole_layers = [tuple(range(g.stacked, len(g.split))) for g in grids]
        self.drop_groups = whole_layers if rule.pattern.n_of_m else self.groups

    def masks(
        self, choices: Sequence[Any], layers: Sequence[Layer], newborn: Many, drop: Scalar | None
    ) -> list[jax.Array]:
        """Reads what an algorithm returned: masks, scores, or (drop scores, grow scores)."""
        active = self._units([layer.mask for layer in layers])
        if isinstance(choices[0], tuple) and len(choices[0]) == 2 and drop is not None:
            dropping, growing = (self._keys(scores) for scores in zip(*choices))
            kept = self._drop_and_grow(active, self._units(newborn), dropping, growing, drop)
        elif getattr(choices[0], "dtype", None) == np.bool_:
            return self._ready_masks(choices)
        else:
            keys = self._keys(choices)
            if self.rule.kept_first:
                keys = [jnp.where(a, key, 0) for a, key in zip(active, keys)]
            kept = top(keys, self.groups, self.target)
        return [grid.spread(units) for grid, units in zip(self.grids, kept)]

    def _drop_and_grow(
        self, active: Many, newborn: Many, dropping: Many, growing: Many, drop: Scalar
    ) -> Many:
        """Keeps the best `1 - drop` of the active units, then grows up to the target."""
        safe = dropping[0].dtype.type(np.iinfo(dropping[0].dtype).max)  # until its first gradient
        order = [
            jnp.where(n, safe, jnp.where(a, key, 0)) for a, n, key in zip(active, newborn, dropping)
        ]
        survivors = remaining(count(active, self.drop_groups), drop)
        survivors = jnp.maximum(survivors, count(newborn, self.drop_groups))
        kept = top(order, self.drop_groups, survivors)
        if self.rule.pattern.n_of_m:
            kept = [k & allowed for k, allowed in zip(kept, top(order, self.groups, self.target))]
            survivors = count(kept, self.groups)

        vacancies = jnp.maximum(self.target - survivors, 0)
        grown = top([jnp.where(k, 0, key) for k, key in zip(kept, growing)], self.groups, vacancies)
        return [k | g for k, g in zip(kept, grown)]

    def _units(self, values: Many) -> Many:
        return [grid.pool(value) for grid, value in zip(self.grids, values)]

    def _keys(self, scores: Many) -> Many:
        self._check_shapes(scores)
        common = jnp.promote_types(jnp.result_type(*scores), jnp.int8)
        keys = [order_keys(units) for units in self._units([s.astype(common) for s in scores])]
        return [jnp.maximum(key, 1) for key in keys]  # 0 is for units that are out of the running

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
