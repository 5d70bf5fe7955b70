"""What the states ask of each weight, and the arithmetic that holds it to that."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse._core.sharding import opaquely
from jaxsparse._core.trees import Arrays, arrays
from jaxsparse._numerics import mask_bits
from jaxsparse._numerics.mx import Codec, quantise
from jaxsparse._stages.opt_state import (
    claimed,
    dense_codes,
    sparsity_of,
)
from jaxsparse._stages.states import (
    CompressionState,
    SelectiveGradState,
    check_fit,
    codecs_of,
)


class Hold(NamedTuple):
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
            return mask_bits.kept(self.codes)
        return mask_bits.kept_throughout(self.codes, self.updated)


def holds_of(states: list[Any], weights: Arrays) -> dict[str, Hold]:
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
    return {name: Hold(**fields) for name, fields in asked.items()}


def apply_hold(
    weight: jax.Array, update: Any, hold: Hold, one: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The new weight, an update that leads to it, and the total before pruning and rounding."""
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


def carry_residuals(holds: dict[str, Hold], totals: Arrays, weights: Arrays) -> None:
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
